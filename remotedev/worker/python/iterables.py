"""The worker's half of `dev.iterate`."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from ...protocol.internals import pytree_nodes, tree_map
from ...protocol.tensors import has_parts
from ..uploads import copy_from_host


class Held:
    """Keeps an iterable on the worker, even one that is plain data."""

    def __init__(self, factory: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self._iterable: Collection[Any] = factory(*args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._iterable)

    def __len__(self) -> int:
        return len(self._iterable)


def advance(iterator: Iterator[Any], device: torch.device) -> list[Any]:
    """The next item with its tensors on `device`, in a list that is empty at the end."""

    def placed(value: Any) -> Any:
        if isinstance(value, Mapping) and type(value) not in pytree_nodes:  # A tokenizer's batch.
            return tree_map(placed, dict(value))
        if not isinstance(value, torch.Tensor):
            return value
        if has_parts(value) or not value.is_cpu:
            return value.detach().to(device, copy=True)
        # Always a copy: the iterable may reuse its buffer, while we run ahead.
        copy = torch.empty_like(value, device=device)
        copy_from_host(copy, value.detach())
        return copy

    try:
        item = next(iterator)
    except StopIteration:
        return []
    return [tree_map(placed, item)]
