"""Runs a client's `DataLoader` here, on the indices that the client's sampler draws."""

import contextlib
import hashlib
import io
import multiprocessing
import os
import signal
import sys
import types
import warnings
import weakref
import zlib
from collections import deque
from collections.abc import Iterator
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle
import torch

from ...protocol import library_settings
from ...protocol.generators import set_state, state_of, stream_of
from ...protocol.library_settings import Settings
from ...protocol.loaders import Layout, Note, next_batch, rebuilt
from ...protocol.tensors import to_bytes
from ..python.unpickling import Unpickler
from . import interposing
from .batches import Describer
from .watching import Watcher

Packed = tuple[bytes, bytes, list[Any]]  # A pickle, one of its arrays, and its code objects.


class _Unpickler(Unpickler):
    def __init__(self, packed: Packed) -> None:
        super().__init__(packed[0], packed[2])
        self._arrays: Any = packed[1] and torch.load(io.BytesIO(packed[1]), weights_only=False)

    def persistent_load(self, key: int) -> Any:
        return self._arrays[key]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        interposing.notice_imports()
        return interposing.watched(found)


class _Feed:
    """Not a generator, since it may have more after it has run dry."""

    def __init__(self) -> None:
        self.indices: deque[Any] = deque()

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> Any:
        if not self.indices:
            raise StopIteration
        return self.indices.popleft()


class Source:
    """A data set with its collate function. It may serve many passes."""

    def __init__(
        self, packed: Packed, layout: tuple[Any, ...], settings: Settings, device: torch.device
    ) -> None:
        self.device, self.describer, self.layout = device, Describer(device), Layout(*layout)
        with self.surroundings(watcher := Watcher(self.layout), settings), watcher.tracing():
            self.arguments: dict[str, Any] = (unpickler := _Unpickler(packed)).load()
        self.notes = watcher.take()  # It may keep those files open.
        loaded: dict[int, Any] = unpickler.memo.copy()
        self.classes = [each for each in loaded.values() if isinstance(each, type)]
        self._fingerprint = b""

    @contextlib.contextmanager
    def surroundings(self, watcher: Watcher, settings: Settings) -> Iterator[None]:
        """Paths and settings mean what they do on the client, whose CPU has no autocast."""
        earlier, handler = os.getcwd(), signal.getsignal(signal.SIGCHLD)
        try:
            os.chdir(self.layout.view + self.layout.working)
            with (
                torch.autocast("cpu", enabled=False),
                library_settings.applied(settings),
                interposing.interposed(watcher),
            ):
                yield
        finally:
            os.chdir(earlier)
            # Torch's would raise inside any op if a process died. The loader notices it anyway.
            signal.signal(signal.SIGCHLD, handler)

    def is_unchanged(self) -> bool:
        """Since this was first asked."""
        try:
            for _ in range(
                1 if self._fingerprint else 2
            ):  # Pickling first leaves notes in classes.
                _Fingerprinter(buffer := io.BytesIO()).dump(self.arguments)
        except Exception:  # It has opened a file, for instance.
            return False
        fingerprint = hashlib.sha256(buffer.getbuffer()).digest()
        self._fingerprint = self._fingerprint or fingerprint
        return fingerprint == self._fingerprint

    def begin(self, seed: bytes, options: dict[str, Any], settings: Settings) -> "Loader":
        return Loader(self, seed, options, settings)


class _Fingerprinter(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.FunctionType and interposing.original_of(value) is not value:
            return str, (value.__name__,)
        if stream_of(value) or value is torch.default_generator or _is_mapped(value):
            return str, ()
        if type(value) is torch.Tensor and value.layout is torch.strided:
            return tuple, ((value.shape, zlib.crc32(to_bytes(value.detach()))),)
        return super().reducer_override(value)


def _is_mapped(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    while numpy and isinstance(value, numpy.ndarray):
        if isinstance(value, numpy.memmap) and value.mode == "r":
            return True
        value = value.base
    return False


class Loader:
    def __init__(
        self, source: Source, seed: bytes, options: dict[str, Any], settings: Settings
    ) -> None:
        self._source, self._feed, self._settings = source, _Feed(), settings
        self._watcher = Watcher(source.layout)
        self._unsent: list[Note] = []  # Those that came with an error or the end.
        arguments = source.arguments | options
        arguments["pin_memory"] &= source.device.type == "cuda"
        if arguments["num_workers"]:
            # What came by value has no name by which a fresh process could find it.
            arguments["multiprocessing_context"] = multiprocessing.get_context("fork")
            arguments["worker_init_fn"] = partial(
                _start_process, self._watcher, arguments["worker_init_fn"]
            )
            _classes.update({id(kind): kind for kind in source.classes})
        self._loader = rebuilt(arguments, self._feed, seed)
        self._batches: Iterator[Any] | None = None
        self._packed: deque[Packed] = deque()
        self._taken: list[Any] = []  # A batch waits here, in case Ctrl-C stops its copy.

    def feed(self, indices: Packed) -> None:
        """Nobody waits for this, so it must not fail."""
        self._packed.append(indices)

    def restart(self) -> None:
        self._packed.clear()
        self._feed.indices.clear()
        self._batches, self._taken = None, []

    def unsent_notes(self) -> list[Note]:
        return self._unsent

    def advance(self, device: torch.device) -> list[Any]:
        """Notes and the next batch, in a list that is empty at the end.

        The notes cover that batch, and may cover later ones.
        """
        described, first = [], self._source.notes * (self._batches is None)
        try:
            described = self._describe_next()
        finally:
            notes = first + self._watcher.take()
            self._unsent += notes * (not described)
        return [(notes, each) for each in described]

    def _describe_next(self) -> list[Any]:
        is_traced = self._batches is None and not self._loader.num_workers
        with (
            self._source.surroundings(self._watcher, self._settings),
            self._watcher.tracing() if is_traced else contextlib.nullcontext(),
        ):
            while self._packed:
                self._feed.indices += _Unpickler(self._packed[0]).load()
                self._packed.popleft()
            if self._batches is None:
                self._batches = iter(self._loader)
            if not self._taken:
                with contextlib.suppress(StopIteration):
                    self._taken.append(next_batch(self._batches, self._loader.num_workers > 0))
        try:
            described = list(map(self._source.describer.describe, self._taken))
        except Exception:
            self._taken.clear()
            raise
        self._taken.clear()
        return described

    def advance_in_step(
        self, indices: Packed, state: list[bytes], settings: Settings
    ) -> tuple[list[Any], list[Note], bool]:
        """For a loader with no processes, which draws from the client's generator.

        `state` holds that. The last result is False if the data set has changed itself.
        """
        own = torch.get_rng_state()
        self._feed.indices.clear()  # As on the client, Ctrl-C costs the batch that it stops.
        self._packed, self._taken = deque([indices]), []
        self._settings = settings
        if self._batches is None:
            self._source.is_unchanged()
        try:
            set_state(torch.default_generator, state[0])
            batch = self._describe_next()
        finally:
            if (after := state_of(torch.default_generator)) != state[0]:
                state[0] = after
            torch.set_rng_state(own)
        return batch, self._source.notes + self._watcher.take(), self._source.is_unchanged()


_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def _class_with_id(number: int) -> type:
    return _classes[number]


def _start_process(watcher: Watcher, users: Any, number: int) -> None:
    """A batch or an error that cannot be pickled would leave the loader waiting for ever."""

    def reduce(_: object, value: Any) -> Any:
        is_sent = isinstance(value, type) and id(value) in _classes
        return (_class_with_id, (id(value),)) if is_sent else NotImplemented

    def show(message: Any, category: Any, filename: str, line: int, *_: object) -> None:
        sys.stderr.write(warnings.formatwarning(message, category, filename, line))

    ForkingPickler.reducer_override = reduce  # type: ignore[method-assign]
    warnings.showwarning = show  # type: ignore[assignment]  # Only the worker may use the link.
    watcher.adopt_process()
    if users:
        users(number)
