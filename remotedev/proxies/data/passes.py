"""One pass over a loader that has moved. It draws from samplers and generators when torch would."""

import contextlib
import itertools
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import data

from ...errors import RemoteError
from ...protocol import generators, library_settings
from ...protocol.loaders import next_batch, rebuilt
from ...session.interrupts import uninterrupted
from .. import calls
from ..iterating import MOST_AHEAD, Pass
from . import batches, moved, sources
from .packing import CannotMove
from .sources import Source

_OPTIONS = """batch_size drop_last num_workers pin_memory timeout prefetch_factor persistent_workers
    """.split()
_LOCAL = "dataset", "collate_fn", "worker_init_fn", "multiprocessing_context"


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


def _same(batch: Any) -> Any:
    return batch


class Batches:
    """From a batch that the worker cannot make as we would, it goes on here."""

    _local: Iterator[Any]

    def __init__(
        self,
        loader: data.DataLoader[Any],
        source: Source,
        on_return: Callable[[str], None],
        place: Callable[[Any], Any] | None,
    ) -> None:
        """`on_return` gets the reason, and `place` each batch that is made here.

        With no `place`, the program takes its batches to be on the CPU.
        """
        self._source, self._on_return = source, on_return
        self._place: Callable[[Any], Any] = place or _same
        self._mark: Callable[[Any], Any] = _same if place else moved.marked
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
        self._refusal: CannotMove | None = None
        try:  # Torch forks now, and those draws may have changed what the data set holds.
            if source.holds_generator or not _is_settled(self._sampler):
                source.send(self._arguments, *source.examine(self._arguments))
        except CannotMove as error:
            self._refusal = error
        self._package, self._sent = source.package, source.sent  # Another pass may replace them.
        self._checker, self._settings = source.checker(), library_settings.current()
        options = self._options()
        if not self._refusal:
            begun = self._call(source.far, "begin", self._seed, options, self._settings)
            self._far = calls.finish(begun)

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
        is_first, self._is_first = self._is_first, False
        try:
            if self._refusal:
                raise self._refusal
            return self._fetch()
        except StopIteration:
            raise
        except Exception as error:
            self._source.target.session.check()
            if not (is_first or self._can_return(error)):
                raise
            return self._place(self._return(error))

    def _return(self, error: Exception) -> Any:
        is_refusal = isinstance(error, CannotMove)
        if is_refusal:  # Catching up may take long, so the reason comes first.
            self._on_return(str(error))
        loader = self._catch_up()
        self.local_loader = loader
        try:
            return next_batch(self._local, loader.num_workers > 0)
        except Exception as own:
            if type(own) is type(error):  # A bad sample, which is no fault of the worker's.
                self.local_loader, self._local = None, iter(())
            raise
        finally:
            if self.local_loader is not None and not is_refusal:
                self._on_return(f"it failed on the worker with {sources.summary(error)}")

    def _skip(self, loader: data.DataLoader[Any]) -> None:
        """Load a batch that the program has had, or whose error it has had."""
        with contextlib.suppress(Exception):
            next_batch(self._local, loader.num_workers > 0)

    def _is_current(self) -> bool:
        return self._source.fingerprint(self._arguments) == self._sent

    def _can_return(self, error: Exception) -> bool:
        return isinstance(error, CannotMove)

    def _catch_up(self) -> data.DataLoader[Any]:
        """A loader here. Its iterator, `_local`, stands before the batch that failed."""
        raise NotImplementedError

    def _draw(self) -> None:
        raise NotImplementedError

    def _fetch(self) -> Any:
        raise NotImplementedError


# Torch's own, which `--data` replaces.
local_iterator: Callable[[Any], Iterator[Any]] = data.DataLoader.__iter__


class InStep(Batches):
    """With no processes, loading shares the program's random streams and its data set.

    So nothing is loaded ahead, and both copies of the data set are compared at each batch.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # For each batch of an iterable, the random streams if the program had drawn from them.
        self._earlier: list[bytes | None] = []
        self._left = b""

    def _draw(self) -> None:
        self._drawn = [next(self._indices)]
        self._states = _states()

    def _fetch(self) -> Any:
        if threading.current_thread() is not threading.main_thread():
            raise self._interference("a thread loads it, with num_workers=0")
        if not self._is_current():
            raise self._interference("the loop changes its data set, with num_workers=0")
        indices = self._source.packed([] if self._is_iterable else self._drawn).parts
        state, settings = [generators.state_of(torch.default_generator)], library_settings.current()
        try:
            given = indices, state, settings
            started = self._call(self._far, "advance_in_step", *given, draws=True)
            described, notes, is_unchanged = calls.finish(started)
        except BaseException:
            self._source.forget()
            raise
        finally:
            generators.set_state(torch.default_generator, state[0])
        if not is_unchanged:
            self._source.forget()
            raise CannotMove("loading changes its data set, with num_workers=0")
        self._checker.check(notes)
        if not described:
            raise StopIteration
        batch = batches.rebuild(described[0], self._mark)
        if self._is_iterable:
            self._earlier.append(None if self._states == self._left else self._states)
            self._left = _states()
        return batch

    def _interference(self, reason: str) -> Exception:
        """An iterable's earlier batches cannot be loaded again from a data set that has changed."""
        if not self._earlier:
            return CannotMove(reason)
        return RemoteError(
            f"a pass over an IterableDataset on the worker cannot go on, because {reason}. Give "
            "the loader num_workers=1, or run it without --data or dev.iterate."
        )

    def _can_return(self, error: Exception) -> bool:
        """One batch is cheap to load again, and a bad sample may leave a mark in the data set."""
        return not self._earlier or type(error) is not RemoteError

    def _catch_up(self) -> data.DataLoader[Any]:
        self._replay.indices = itertools.chain(self._drawn, self._indices)
        loader = rebuilt(self._arguments, self._replay, self._seed)
        self._local = local_iterator(loader)
        for states in self._earlier:
            if states:
                _restore(states)
            self._skip(loader)
        _restore(self._states)
        return loader


def _states() -> bytes:
    return pickle.dumps([generators.state_of(each) for each in _streams()])


def _restore(states: bytes) -> None:
    for generator, state in zip(_streams(), pickle.loads(states), strict=False):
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

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._passes: list[tuple[Callable[[], Any], int]] = []  # Their indices, and batches taken.
        self._taken = 0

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
        if self._count:
            try:  # Packed, they take a fraction of the memory.
                indices = self._source.packed(self._drawn).load
            except CannotMove as error:
                self._refusal, indices = error, self._drawn.copy
            self._passes.append((indices, self._taken))
        if (
            self._count and not self._refusal
        ):  # Local processes would load all that they were given.
            self._checker = self._source.checker()
            self._requests.use_up(self._count - self._far_lead)
            self._call(self._far, "restart")
        far = None if self._refusal else self._far
        self._requests = _Requests(self._source.target, far, reads_ahead=True)
        self._drawn, self._count, self._taken, self._has_ended = [], 0, 0, False
        self._unsent: list[Any] = []
        self._draw_until(self._lead)
        with contextlib.suppress(CannotMove):  # The first batch will meet it again.
            if not self._refusal:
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
                self._drawn += [index] * (not self._is_iterable)

    def _send(self) -> None:
        def feed(parts: Any) -> None:
            self._call(self._far, "feed", parts)
            self._unsent = []

        if self._unsent:
            uninterrupted(feed, self._source.packed(self._unsent).parts)
        self._requests.allow(float("inf") if self._has_ended else self._count - self._far_lead)

    def _fetch(self) -> Any:
        self._send()
        self._taken = self._requests.received
        try:
            notes, described = next(self._requests)
        except Exception as error:
            if self._is_iterable or not isinstance(error, StopIteration):
                self._checker.check(calls.finish(self._call(self._far, "unsent_notes")))
            self._taken = self._requests.received
            raise
        self._checker.check(notes)
        batch = batches.rebuild(described, self._mark)
        self._taken = self._requests.received
        return batch

    def _return(self, error: Exception) -> Any:
        if not isinstance(error, CannotMove):
            self._taken = 0  # Only the first batch is tried again after an error.
        try:
            return super()._return(error)
        finally:
            self._taken += 1

    def _catch_up(self) -> data.DataLoader[Any]:
        """A process has random streams and a data set of its own, so it must load all it had."""
        arguments = self._arguments
        if not (self._refusal or self._is_current()):
            arguments = arguments | self._package.load()
            # Its classes have no names by which a fresh process could find them.
            arguments["multiprocessing_context"] = "fork"
        loader = rebuilt(arguments, self._replay, self._seed)
        earlier = ((iter(indices()), taken) for indices, taken in self._passes)
        rest = itertools.chain(self._drawn, self._indices), self._taken
        for self._replay.indices, taken in itertools.chain(earlier, [rest]):
            with library_settings.applied(self._settings):
                self._local = local_iterator(loader)
            for _ in range(taken):
                self._skip(loader)
        return loader


def _is_settled(sampler: Any) -> bool:
    """Whether its first index settles all the others. A subclass might do anything."""
    if type(sampler) is data.BatchSampler:
        return _is_settled(sampler.sampler)
    if type(sampler) is data.RandomSampler and sampler.generator is not None:
        return not sampler.replacement and sampler.num_samples <= len(sampler.data_source)
    kinds = data.SequentialSampler, data.DistributedSampler, data.WeightedRandomSampler
    return type(sampler) in (*kinds, data.RandomSampler, range)
