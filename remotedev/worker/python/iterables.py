"""The worker's half of `dev.iterate`."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ...protocol.internals import pytree_nodes, tree_map
from ...protocol.tensors import has_parts
from ..transfer.uploads import copy_from_host


def hold(
    factory: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple["Held", bool, bool, bool]:
    """The iterable, and whether it is an iterator, starts each pass afresh, and runs ahead."""
    iterable = factory(*args, **kwargs)
    if isinstance(iterable, DataLoader):
        restarts = not isinstance(iterable.dataset, IterableDataset)
        return Held(iterable), False, restarts, bool(iterable.num_workers)
    restarts = isinstance(iterable, Collection) or not hasattr(iterable, "__iter__")
    return (
        Held(iterable),
        isinstance(iterable, Iterator) and not _rewinds(iterable),
        restarts,
        False,
    )


def _rewinds(iterator: Any) -> bool:
    """Whether its `__iter__` may do more than return it."""
    code = getattr(type(iterator).__iter__, "__code__", None)
    return bool(code and code.co_names)


class Held:
    """Keeps an iterable on the worker, even one that is plain data."""

    def __init__(self, iterable: Any) -> None:
        self._iterable = iterable

    def begin(self) -> "Cursor":
        return Cursor(iter(self._iterable))

    def __len__(self) -> int:
        return len(self._iterable)


class Cursor:
    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator
        self._taken: list[Any] = []  # An item waits here, in case Ctrl-C stops its copy.

    def advance(self, device: torch.device) -> list[Any]:
        """The next item with its tensors on `device`, in a list that is empty at the end."""
        if not self._taken:
            try:
                self._taken.append(next(self._iterator))
            except StopIteration:
                return []
        try:
            items = [tree_map(partial(placed, device), item) for item in self._taken]
        except Exception:
            self._taken.clear()
            raise
        self._taken.clear()
        return items


def placed(device: torch.device, value: Any, is_fresh: bool = False) -> Any:
    """`is_fresh` says that nothing will write to `value` again."""
    if isinstance(value, Mapping) and type(value) not in pytree_nodes:  # A tokenizer's batch.
        return tree_map(partial(placed, device), dict(value))
    if not isinstance(value, torch.Tensor):
        return value
    if has_parts(value) or not value.is_cpu:
        return value.detach().to(device, copy=True)
    if is_fresh and device.type == "cuda" and value.is_pinned():
        return value.detach().to(device, non_blocking=True)
    # Always a copy: the iterable may reuse its buffer, while we run ahead.
    copy = torch.empty_like(value, device=device)
    copy_from_host(copy, value.detach())
    return copy
