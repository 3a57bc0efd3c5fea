"""Graphs from `torch.compile` as plain data, which any version of Python can rebuild."""

import importlib
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch

from . import internals
from .names import OpName, find_op


def _target(name: str) -> Any:
    namespace, function, _ = OpName.of(name)
    if namespace == "higher_order":
        return getattr(internals.flex_operators(), function)
    if namespace in ("operator", "math", "torch"):
        return getattr(importlib.import_module(namespace), function)
    return find_op(name)


def build(
    nodes: list[tuple[Any, ...]], replaced: Mapping[str, Any] = MappingProxyType({})
) -> torch.fx.GraphModule:
    """Each node is (kind, target, args, kwargs), and `{"node": n}` refers to an earlier one.

    The target of a `get_attr` is the nodes of an inner graph.
    """
    graph, root = torch.fx.Graph(), torch.nn.Module()
    made: list[torch.fx.Node] = []

    def resolve(value: Any) -> Any:
        if isinstance(value, dict):
            return made[value["node"]] if "node" in value else dict(resolve(value["items"]))
        return type(value)(map(resolve, value)) if isinstance(value, (list, tuple)) else value

    for kind, name, args, kwargs in nodes:
        if kind == "get_attr":
            root.add_module(target := f"inner{len(made)}", build(name, replaced))
        elif kind == "call_function":
            target = replaced.get(name.removesuffix(".default")) or _target(name)
        else:
            target = name
        named = {key: resolve(value) for key, value in kwargs.items()}
        made.append(graph.create_node(kind, target, resolve(args), named))
    return torch.fx.GraphModule(root, graph)
