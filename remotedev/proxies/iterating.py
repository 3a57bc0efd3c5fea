"""`dev.iterate`: the items of an iterable that lives on a worker, asked for ahead of their use."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from ..protocol.internals import tree_leaves
from ..protocol.tensors import tensors_in
from ..tensors.targets import Target
from ..wire.calls import CallAhead
from . import calls
from .modules import PROXIES
from .pickling import Packer

_MOST_AHEAD = 16
_MOST_BYTES_AHEAD = 256 << 20


class RemoteIterable:
    """Each loop over it is a new pass, as over a `DataLoader`. `next` works on it too."""

    def __init__(self, target: Target, factory: Any, args: Any, kwargs: Any) -> None:
        if not callable(factory):
            raise TypeError(
                f"iterate takes a function or class that builds the iterable, not {factory!r:.80}"
            )
        self._target = target
        self._source = calls.call(self._packer(), "hold", (factory, *args), kwargs, watch=False)
        self._begun: Iterator[Any] | None = None

    def _packer(self) -> Packer:
        return Packer(PROXIES, self._target, lambda _: None)

    def __len__(self) -> int:
        return len(self._source)

    def __next__(self) -> Any:
        self._begun = self._begun or self._items()
        return next(self._begun)

    def __iter__(self) -> Iterator[Any]:
        items, self._begun = self._begun or self._items(), None
        return items

    def _items(self) -> Iterator[Any]:
        return _items(self._target, iter(self._source))


def _items(target: Target, iterator: Any) -> Iterator[Any]:
    due: deque[calls.Started] = deque()
    ahead = 2  # It grows, so that the first step does not queue behind many loads.
    while True:
        while len(due) < ahead:
            packer = Packer(PROXIES, target, lambda _: None)
            arguments = iterator, target.local
            due.append(calls.start(packer, "advance", arguments, {}, watch=False, kind=CallAhead))
        started = due.popleft()
        found = calls.finish(started, counted=not target.session.has_replied(started.ticket))
        if not found:
            return
        nbytes = sum(x.numel() * x.itemsize for x in tensors_in(tree_leaves(found)))
        ahead = max(2, min(2 * ahead, _MOST_AHEAD, _MOST_BYTES_AHEAD // max(nbytes, 1)))
        del started
        yield found.pop()
