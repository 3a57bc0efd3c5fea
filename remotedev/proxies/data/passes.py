"""One pass over a loader that has moved. It draws from samplers and generators when torch would."""

import contextlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import data

from ...protocol import generators
from ...protocol.loaders import next_batch, rebuilt
from ...session.interrupts import uninterrupted
from .. import calls
from ..iterating import MOST_AHEAD, Pass
from . import batches, sources
from .packing import CannotMove
from .sources import Source

_OPTIONS = """batch_size drop_last num_workers pin_memory timeout prefetch_factor persistent_workers
    in_order""".split()
_LOCAL = "dataset", "collate_fn", "worker_init_fn", "multiprocessing_context"
_FIRST_CHECKS = 3  # Most data sets that change at all do so at every batch.


def arguments_of(loader: data.DataLoader[Any]) -> dict[str, Any]:
    found = {name: getattr(loader, name) for name in (*_OPTIONS, *_LOCAL)}
    if not isinstance(loader.dataset, data.IterableDataset):  # It only says whether to batch.
        found["batch_size"] = None if loader.batch_sampler is None else 1
    return found


class _Replay:
    """A sampler that gives what it is told to."""

    indices: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.indices


class Batches:
    """If its first batch cannot be made on the worker, it goes on here as if it had never left."""

    def __init__(
        self,
        loader: data.DataLoader[Any],
        source: Source,
        on_return: Callable[[str], None],
        place: Callable[[Any], Any],
    ) -> None:
        """`on_return` gets the reason, and `place` each batch that is made here."""
        self._source, self._on_return, self._place = source, on_return, place
        self._arguments = arguments_of(loader)
        self._is_iterable = isinstance(loader.dataset, data.IterableDataset)
        self._sampler: Any = (
            loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        )
        self._indices = self._new_indices()
        generator = loader.generator or torch.default_generator
        self._seed = generators.state_of(generator)
        torch.empty((), dtype=torch.int64).random_(generator=generator)
        self._is_first = True
        self._drawn: list[Any] = []  # What a local loader would have to begin with.
        self._replay = _Replay()
        self.local_loader: data.DataLoader[Any] | None = None
        self._copy = source.far  # Another pass may replace it.
        self._far = calls.finish(self._call(source.far, "begin", self._seed, self._options()))

    def _new_indices(self) -> Iterator[Any]:
        return itertools.repeat(None) if self._is_iterable else iter(self._sampler)

    def _options(self) -> dict[str, Any]:
        return {name: self._arguments[name] for name in _OPTIONS}

    def _call(self, far: Any, *args: Any, draws: bool = False) -> calls.Started:
        return sources.start(self._source.target, "method", far, *args, draws=draws)

    def __iter__(self) -> "Batches":
        return self

    def __len__(self) -> int:
        return len(self._sampler)

    def __next__(self) -> Any:
        if self.local_loader is not None:
            return self._place(next(self._local))
        self._draw()
        try:
            batch = self._fetch()
        except StopIteration:
            raise
        except Exception as error:
            self._source.target.session.check()
            is_first, self._is_first = self._is_first, False
            if not (is_first or self._can_return(error)):
                raise
            return self._place(self._return(error))
        self._is_first = False
        return batch

    def _return(self, error: Exception) -> Any:
        self._replay.indices = itertools.chain(self._drawn[:], self._indices)
        self._rewind()
        loader = rebuilt(self._arguments, self._replay, self._seed)
        self._local, self.local_loader = local_iterator(loader), loader
        try:
            return next_batch(self._local, loader.num_workers > 0)
        except Exception as own:
            if type(own) is type(error):  # A bad sample, which is no fault of the worker's.
                self.local_loader, self._local = None, iter(())
            raise
        finally:
            if self.local_loader is not None:
                failure = f"it failed on the worker with {sources.summary(error)}"
                self._on_return(str(error) if isinstance(error, CannotMove) else failure)

    def _can_return(self, error: Exception) -> bool:
        return False

    def _rewind(self) -> None:
        """Undo what the last fetch did to this process."""

    def _draw(self) -> None:
        raise NotImplementedError

    def _fetch(self) -> Any:
        raise NotImplementedError


# Torch's own, which `--data` replaces.
local_iterator: Callable[[Any], Iterator[Any]] = data.DataLoader.__iter__


class InStep(Batches):
    """With no processes, loading shares the program's random streams and its data set.

    So nothing is loaded ahead, and both copies of the data set are watched for changes.
    """

    _count = 0

    def _draw(self) -> None:
        try:
            self._drawn = [next(self._indices)]
        except StopIteration:
            if not (
                self._source.is_verified or self._source.is_current(self._copy, self._arguments)
            ):
                raise sources.changed_late("the program") from None
            self._source.verify()
            raise
        self._streams = [(each, generators.state_of(each)) for each in _streams()]

    def _fetch(self) -> Any:
        source, count = self._source, self._count
        self._count, self._was_verified = count + 1, source.is_verified
        if threading.current_thread() is not threading.main_thread():
            raise self._refusal("a thread may have", "a thread loads it, with num_workers=0")
        checks = count < _FIRST_CHECKS or count % source.check_interval == 0
        if checks and count and not source.is_current(self._copy, self._arguments):
            raise self._refusal("the program", "the loop changes its data set, with num_workers=0")
        indices = source.packed([] if self._is_iterable else self._drawn).parts
        state = [self._streams[0][1]]
        source.is_verified = False
        try:
            started = self._call(self._far, "advance_in_step", indices, state, checks, draws=True)
            described, is_unchanged = calls.finish(started)
        finally:
            generators.set_state(torch.default_generator, state[0])
        if not is_unchanged:
            raise self._refusal("loading", "loading changes its data set, with num_workers=0")
        source.is_verified = checks
        if not described:
            source.verify()
            raise StopIteration
        return batches.rebuild(described[0])

    def _refusal(self, who: str, reason: str) -> Exception:
        is_exact = self._is_first or (self._was_verified and not self._is_iterable)
        self._source.forget()
        return CannotMove(reason) if is_exact else sources.changed_late(who)

    def _can_return(self, error: Exception) -> bool:
        return isinstance(error, CannotMove)

    def _rewind(self) -> None:
        self._source.is_verified = True
        for generator, state in self._streams:
            generators.set_state(generator, state)


def _streams() -> list[Any]:
    names = [name for name in generators.GLOBAL_STREAMS if name.partition(".")[0] in sys.modules]
    return [torch.default_generator, *map(generators.global_generator, names)]


class _Requests(Pass):
    """For each batch, the worker's loader takes one more index, which must be there by then."""

    allowed: float = 0

    def _may_ask(self) -> bool:
        return self.received + len(self._due) < self.allowed

    def allow(self, count: float) -> None:
        self.allowed = count
        self._fill()

    def use_up(self, count: int) -> None:
        while self.received + len(self._due) < count:
            uninterrupted(self._ask)


class Ahead(Batches):
    """With processes. Torch keeps them a fixed number of indices ahead of the loop."""

    _requests: _Requests
    _count = 0  # Of the indices drawn in this pass.

    def _options(self) -> dict[str, Any]:
        options = super()._options()
        processes, factor = options["num_workers"], options["prefetch_factor"]
        self._lead = processes * factor
        # Persistent processes would carry the draws of an unused batch into the next pass.
        self._early = 0 if options["persistent_workers"] else self._count_early()
        if not self._early:  # Half of the lead is spent on the link.
            factor = options["prefetch_factor"] = max(1, factor // 2)
        self._far_lead = processes * factor
        return options

    def _count_early(self) -> int:
        """How many indices may be drawn before torch would, with no effect on anything else."""
        if self._is_iterable:
            return sys.maxsize
        return max(0, len(self._sampler) - 1) if _is_settled(self._sampler) else 0

    def restart(self) -> "Ahead":
        """Start a pass. With persistent processes there may be many."""
        self._indices = self._new_indices()
        if self.local_loader is not None:
            self._replay.indices = self._indices
            self._local = local_iterator(self.local_loader)
            return self
        if self._count:  # Local processes would load all that they were given.
            self._requests.use_up(self._count - self._far_lead)
            self._call(self._far, "restart")
        self._requests = _Requests(self._source.target, self._far, reads_ahead=True)
        self._drawn, self._count, self._has_ended = [], 0, False
        self._unsent: list[Any] = []
        self._draw_until(self._lead)
        with contextlib.suppress(CannotMove):  # The first batch will meet it again.
            self._send()
        return self

    def _draw(self) -> None:
        self._draw_until(self._requests.received + self._lead + 1)

    def _draw_until(self, count: int) -> None:
        if self._count < count + MOST_AHEAD // 2:  # Several at a time are cheaper to send.
            count = max(count, min(count + MOST_AHEAD, self._early))
        while self._count < count and not self._has_ended:
            try:
                index = next(self._indices)
            except StopIteration:
                self._has_ended = True
            else:
                self._count += 1
                self._unsent += [index] * (not self._is_iterable)
                self._drawn += [index] * self._is_first

    def _send(self) -> None:
        def feed(parts: Any) -> None:
            self._call(self._far, "feed", parts)
            self._unsent = []

        if self._unsent:
            uninterrupted(feed, self._source.packed(self._unsent).parts)
        self._requests.allow(float("inf") if self._has_ended else self._count - self._far_lead)

    def _fetch(self) -> Any:
        self._send()
        return batches.rebuild(next(self._requests))


def _is_settled(sampler: Any) -> bool:
    """Whether its first index settles all the others. A subclass might do anything."""
    if type(sampler) is data.BatchSampler:
        return _is_settled(sampler.sampler)
    if type(sampler) is data.RandomSampler and sampler.generator is not None:
        return not sampler.replacement and sampler.num_samples <= len(sampler.data_source)
    kinds = data.SequentialSampler, data.DistributedSampler, data.WeightedRandomSampler
    return type(sampler) in (*kinds, data.RandomSampler, range)
