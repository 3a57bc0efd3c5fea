"""Walks the nested lists and tuples that ops take and return. Torch's pytree is far slower."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .internals import tree_leaves


def leaves_of(tree: Any) -> list[Any]:
    if not isinstance(tree, (list, tuple)):
        return [tree]
    leaves = []
    for item in tree:
        if isinstance(item, (list, tuple)):
            leaves += leaves_of(item)
        else:
            leaves.append(item)
    return leaves


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """It also goes through a dict of keyword arguments."""
    if isinstance(tree, (list, tuple)):
        mapped = [map_leaves(function, item) for item in tree]
        return mapped if isinstance(tree, list) else tuple(mapped)
    if type(tree) is dict:
        return {name: map_leaves(function, item) for name, item in tree.items()}
    return function(tree)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, Tensor)]


def tensors_among(*values: Any) -> list[Tensor]:
    """Slower, but it looks into every container that torch knows."""
    return tensors_in(tree_leaves(values))


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)
