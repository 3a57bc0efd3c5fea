"""Moves a module: up through the cache of weights, or down with one wait."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import Tensor

from . import weight_cache
from .downloads import expecting

T = TypeVar("T")


def moving_module(module: Any, action: Callable[[], T]) -> T:
    def own_tensors(node: Any) -> Iterator[Tensor | None]:
        """In the order in which torch moves them."""
        for child in node.children():
            yield from own_tensors(child)
        for parameter in node.parameters(recurse=False):
            yield from (parameter, parameter.grad) if parameter.is_leaf else (parameter,)
        yield from node.buffers(recurse=False)

    def total() -> int:
        return sum(t.numel() * t.itemsize for t in (*module.parameters(), *module.buffers()))

    load = weight_cache.ModuleLoad(module)
    return expecting(own_tensors(module), lambda: weight_cache.during(load, action, total))
