"""Journals assignments to `.grad` and `.data`, and backward passes, which assign `.grad` in C++."""

import functools
import gc
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import internals
from ..protocol.internals import own_buffers
from ..session.session import Session
from ..tensors import targets
from ..tensors.storage import session_of
from . import journal
from .undo import Saved, Undo, saved, saved_dense

T = TypeVar("T")
_ATTRIBUTES = {"data": "data", "grad": "grad", "_grad": "grad"}
# It moves data and gradients in step with its own state, which no late error takes back.
_FSDP = "torch.distributed.fsdp."


class _Tracked:
    """The one weak reference to a tensor, since `swap_tensors` refuses a tensor that has any."""

    __slots__ = ("get",)
    get: Callable[[], Tensor | None]


_tracked: dict[int, _Tracked] = {}  # By id.


class _ThreadState(threading.local):
    is_moving = False  # Whether it is inside `Module.to` or the like.


_thread = _ThreadState()


def _track(tensor: Tensor) -> _Tracked:
    if (found := _tracked.get(key := id(tensor))) is None:
        found = _tracked[key] = _Tracked()
        found.get = weakref.ref(tensor, functools.partial(_tracked.pop, key))
    return found


class Assignment(journal.Entry):
    """`place` is a tracked tensor, or a module's dict of buffers."""

    __slots__ = ("is_move", "name", "old", "place")

    def __init__(self, place: Any, name: str, old: Any) -> None:
        self.place, self.name, self.old, self.is_move = place, name, old, _thread.is_moving

    def current(self) -> Any:
        if isinstance(self.place, dict):
            return self.place.get(self.name)
        tensor = self.place.get()
        return tensor if tensor is None or self.name == "data" else tensor.grad

    def put_back(self, undo: Undo) -> None:
        old, is_buffer = self.old, isinstance(self.place, dict)
        tensor = None if is_buffer else self.place.get()
        if self.name == "grad" and not is_buffer:
            if tensor is not None and (undo.is_older(tensor) or undo.has_failed(tensor.grad)):
                tensor.grad = undo.restored(old) if undo.is_older(old) else None
        # What came to this worker after the failure may stay, if it has its value.
        elif undo.is_older(old) if type(old) is Saved else undo.has_failed(self.current()):
            if is_buffer:
                self.place[self.name] = undo.restored(old)
            elif tensor is not None:
                undo.lost_good_writes |= not (self.is_move or undo.has_failed(tensor))
                tensor.data = undo.restored(old)


class Backward(journal.Entry):
    __slots__ = ()


def _note(place: Any, name: str, old: Tensor | None, new: Any) -> None:
    session: Any
    if new is None and (kept := saved_dense(old)):  # As `zero_grad` does for each parameter.
        session = kept.target.session
    elif session := (isinstance(new, Tensor) and session_of(new)) or (
        old is not None and session_of(old)
    ):
        kept = saved(old, session)
    if session and not session.ended:
        place = place if isinstance(place, dict) else _track(place)
        journal.add(session, Assignment(place, name, kept))


def _is_leaf(tensor: Tensor) -> bool:
    try:
        return tensor.is_leaf
    except RuntimeError:  # Autograd refuses some views whose base has been written since.
        return False


def _note_attribute(tensor: Tensor, name: str, value: Any) -> None:
    assigner = sys._getframe(1).f_back
    if assigner and str(assigner.f_globals.get("__name__")).startswith(_FSDP):
        return
    with internals.NoTorchFunction():
        if name == "data" or _is_leaf(tensor):
            _note(tensor, name, tensor.data if name == "data" else tensor.grad, value)


def watch_setattr(original: Any) -> Any:
    def __setattr__(tensor: Tensor, name: str, value: Any) -> None:
        if name in _ATTRIBUTES and not torch.compiler.is_compiling():
            _note_attribute(tensor, _ATTRIBUTES[name], value)
        original(tensor, name, value)

    internals.hide_from_dynamo(__setattr__)
    return __setattr__


def watch_delattr(original: Any) -> Any:
    def __delattr__(tensor: Tensor, name: str) -> None:
        if name == "grad":
            _note_attribute(tensor, name, None)
        original(tensor, name)

    return __delattr__


def moving(module: Any, action: Callable[[], T]) -> T:
    """For `Module._apply`, whose new tensors may turn out to have no value."""
    buffers, was_moving = own_buffers(module), _thread.is_moving
    before = dict(buffers)
    try:
        _thread.is_moving = True
        result = action()
        for name, old in before.items():
            if buffers.get(name) is not old:
                _note(buffers, name, old, buffers.get(name))
        return result
    finally:
        _thread.is_moving = was_moving


def during_backward(sessions: list[Session], action: Callable[[], T]) -> T:
    threads = [session.thread() for session in sessions]
    entry = Backward()
    try:
        for thread in threads:
            thread.unfinished.append(entry)
        return action()
    finally:
        for session, thread in zip(sessions, threads, strict=True):
            if entry in thread.unfinished:
                thread.unfinished.remove(entry)
            if thread.journal and type(thread.journal[-1]) is Backward:
                thread.journal[-1].end = session.position()
            else:
                journal.add(session, Backward())


def _unfrozen_tensors() -> Iterator[Tensor]:
    objects, kinds = gc.get_objects(), set(internals.subclasses_of(Tensor))
    return itertools.compress(objects, map(kinds.__contains__, map(type, objects)))


def _inner_tensors(tensor: Any) -> list[Any]:
    """A wrapper, such as a DTensor, has no storage of its own."""
    if hasattr(tensor, "__tensor_flatten__"):
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [tensor]


def drop_new_gradients(undo: Undo) -> None:
    """A local program would never have got as far as making them."""
    # Nothing leads from a gradient to its parameter, so all objects are searched.
    for tensor in (*_unfrozen_tensors(), *(each.get() for each in _tracked.copy().values())):
        if tensor is None or not _is_leaf(tensor):
            continue
        for part in _inner_tensors(tensor.grad):
            is_new = undo.made.intersection(undo.handles(part))
            if is_new and (undo.is_older(tensor) or undo.has_failed(part)):
                tensor.grad = None


def watch_freeze(original: Callable[[], None]) -> Callable[[], None]:
    @functools.wraps(original)
    def freeze() -> None:
        with internals.NoTorchFunction():
            for tensor in _unfrozen_tensors():
                if _is_leaf(tensor) and tensor.device.type == targets.TYPE.name:
                    _track(tensor)
        original()

    return freeze


def untrack_swapped(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def swap_tensors(t1: Tensor, t2: Tensor) -> None:
        found = [(tensor, each) for tensor in (t1, t2) if (each := _tracked.pop(id(tensor), None))]
        for _, each in found:
            each.get = lambda: None
        original(t1, t2)

    return swap_tensors
