"""Decides which uploads go through the worker's disk. Only a module's weights stay there."""

import contextlib
import functools
import hashlib
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor, nn

from ..ops.operators import Operator
from ..ops.planning import Planner
from ..protocol.tensors import has_parts, is_wrapper, meta_of
from ..tensors import targets
from ..tensors.storage import owner_of, session_of, tensor_over
from . import origins, progress
from .hub_files import Clue

T = TypeVar("T")
_LEAST_BYTES = 1 << 12
_VERSIONS_PER_MODULE = 2  # As it was made, and as it was loaded.
_UPLOAD_AND_KEEP, _UPLOAD_FROM_DISK = (
    Planner(Operator(name, written=(0,), overwrites=True, predictor=lambda *_: ()))
    for name in ("upload_and_keep", "upload_from_disk")
)
_KEEP = Planner(Operator("keep_on_disk", predictor=lambda *_: ()))


class _Architecture:
    """The modules whose weights have the same shapes."""

    def __init__(self) -> None:
        self.modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.versions_kept = 0


_architectures: dict[int, _Architecture] = {}


class Load:
    """Uploads that are likely to come again. These may use the cache, and add nothing to it."""

    keeps = False
    holds_sources = False  # Whether the weights are sure to come back.
    gradients: frozenset[int] = frozenset()  # Their addresses.

    def __init__(self) -> None:
        self._thread = threading.current_thread()

    def includes(self, thread: threading.Thread) -> bool:
        return thread is self._thread


class PretrainedLoad(Load):
    """It uploads from a pool of its own."""

    keeps = True

    def __init__(self) -> None:
        self._others = set(threading.enumerate()) - {threading.current_thread()}

    def includes(self, thread: threading.Thread) -> bool:
        return thread not in self._others


class WeightsLoad(Load):
    """A library moves weights without `Module.to`."""

    keeps = True

    def __init__(self, *, holds_sources: bool = False) -> None:
        super().__init__()
        self.holds_sources = holds_sources


class ModuleLoad(Load):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module = module

    @functools.cached_property
    def keeps(self) -> bool:  # type: ignore[override]
        """It is asked at the first miss. Weights that keep changing would only fill the disk."""
        tensors = (*self._module.parameters(), *self._module.buffers())
        shapes = tuple(() if nn.parameter.is_lazy(each) else each.shape for each in tensors)
        known = _architectures.setdefault(hash(shapes), _Architecture())
        known.modules[id(self._module)] = self._module
        has_room = known.versions_kept < _VERSIONS_PER_MODULE * len(known.modules)
        known.versions_kept += has_room
        return has_room

    @functools.cached_property
    def gradients(self) -> frozenset[int]:  # type: ignore[override]
        found = (each.grad for each in self._module.parameters() if each.is_leaf)
        return frozenset(
            _memory_of(x) for x in found if x is not None and not (is_wrapper(x) or has_parts(x))
        )


_loads: list[Load] = []  # Outermost first.


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _current() -> Load | None:
    return next((load for load in _loads[:] if load.includes(threading.current_thread())), None)


def during(load: Load, action: Callable[[], T], total: Callable[[], Any] = lambda: None) -> T:
    """An enclosing load takes precedence."""
    if _current():
        return action()
    try:
        _loads.append(load)
        return progress.transfer(total, action)
    finally:
        with contextlib.suppress(ValueError):  # Ctrl-C may have come first.
            _loads.remove(load)
        for session in targets.open_sessions():
            if session.pending_chunks:
                session.pending_chunks.close_group()


def _submit(planner: Planner, chunk: Tensor, dtype: Any, key: str, *blob: bytearray) -> None:
    plan, values = planner.command(chunk, dtype, str, *map(type, blob))
    plan.session.submit((*values, key), *blob)


def upload(
    chunk: Tensor, source: Tensor, dtype: Any, data: bytearray, whole: Tensor, start: int
) -> bool:
    """False if the caller should send the bytes itself. `source` is `whole` from `start` on."""
    load = _current() if _loads and len(data) >= _LEAST_BYTES else None
    if not (load and (pending_chunks := owner_of(chunk).session.pending_chunks)):
        return False
    key, clue = hashlib.sha256(data).hexdigest(), Clue.of(whole, start, dtype, data)
    is_gradient = _memory_of(source) in load.gradients
    is_held = not is_gradient and (load.holds_sources or origins.is_offloaded(source))
    origins.note(chunk, origins.Origin(key, clue, source.detach() if is_held else None))
    from_disk = functools.partial(_submit, _UPLOAD_FROM_DISK, chunk, dtype, key)
    if pending_chunks.offer(key, data, clue, from_disk):
        return True
    if is_gradient or not (origins.came_back_unchanged(source) or load.keeps):
        place = chunk.storage_offset(), meta_of(chunk)
        vars(chunk.untyped_storage()).setdefault("not_kept", {})[place] = dtype, key
        return False
    _submit(_UPLOAD_AND_KEEP, chunk, dtype, key, data)
    pending_chunks.note_kept(key)
    return True


def note_download(destination: Tensor, *, unchanged: bool) -> None:
    """Weights that a move has brought back are likely to go and come back again."""
    if _loads and _current() and destination.nbytes >= _LEAST_BYTES:
        origins.mark_offloaded(destination, unchanged=unchanged)


def keep_loaded(load: Load, tensors: Iterable[Any]) -> None:
    """These came from a file, and have turned out to be weights."""
    for tensor in tensors:
        if not isinstance(tensor, Tensor) or is_wrapper(tensor):  # A wrapper may refuse questions.
            continue
        if nn.parameter.is_lazy(tensor) or has_parts(tensor):
            continue
        if (session := session_of(tensor)) and session.pending_chunks and not session.ended:
            storage = tensor.untyped_storage()
            for place, (dtype, key) in vars(storage).pop("not_kept", {}).items():
                if (_current() or load).keeps:
                    _submit(_KEEP, tensor_over(owner_of(tensor), storage, *place), dtype, key)
                    session.pending_chunks.note_kept(key)
