"""Marks optimizer steps in the stream, so that one with a failed gradient is skipped whole."""

import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any
from weakref import ref

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..protocol.commands import WINDOW_COMMANDS
from ..protocol.tensors import HANDLE_MASK, dense_parts
from ..session.session import Session
from .prediction import tensors_in
from .storage import address_of, session_of
from .targets import TYPE


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # By optimizer and worker: the parameters that a step updates, and those with no state.
        self.open: dict[int, dict[Session, tuple[list[Any], list[Any]]]] = {}


_thread = _ThreadState()
_next_step = itertools.count().__next__
# Steps that a worker may yet report as skipped: the optimizer, and its parameters' ids.
_recent: OrderedDict[int, tuple[ref[Optimizer], frozenset[int]]] = OrderedDict()


def _handles(tensors: list[torch.Tensor]) -> list[int]:
    remote = (tensor for tensor in tensors if not tensor.is_cpu)
    return [address_of(part) & HANDLE_MASK for tensor in remote for part in dense_parts(tensor)]


def _begin(optimizer: Optimizer) -> None:
    by_worker: dict[Session, tuple[list[Any], list[Any]]] = {}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.is_cpu or parameter.grad is None or not (session := session_of(parameter)):
                continue
            updated, stateless = by_worker.setdefault(session, ([], []))
            updated.append(parameter)
            if not optimizer.state.get(parameter):
                stateless.append(parameter)
    for session, (updated, _) in by_worker.items():
        session.note("begin_step", _handles([parameter.grad for parameter in updated]))
    if by_worker:
        _thread.open[id(optimizer)] = by_worker


def _end(optimizer: Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling():
        return
    for session, (updated, stateless) in _thread.open.pop(id(optimizer), {}).items():
        state = [list(optimizer.state.get(parameter, {}).values()) for parameter in stateless]
        step, ids = _next_step(), frozenset(map(id, updated))
        latest = _recent.get(step - 1)
        _recent[step] = latest if latest == (ref(optimizer), ids) else (ref(optimizer), ids)
        if len(_recent) > WINDOW_COMMANDS // 2:
            _recent.popitem(last=False)
        session.note("end_step", step, _handles(tensors_in(state)))


def _before_step(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling():
        return None
    closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
    if not callable(closure):
        return _begin(optimizer)
    if all(p.device.type != TYPE for group in optimizer.param_groups for p in group["params"]):
        return None
    marked = _marking(optimizer, closure)
    return (
        (args, kwargs | {"closure": marked})
        if "closure" in kwargs
        else ((args[0], marked, *args[2:]), kwargs)
    )


def _marking(optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
    """The closure makes the gradients, so the update starts when it returns."""

    def marked() -> Any:
        _end(optimizer)
        loss = closure()
        _begin(optimizer)
        return loss

    return marked


def _uncount(step: int) -> None:
    """Optimizers count steps on the client's CPU, and have counted this skipped one."""
    reference, ids = _recent.pop(step, (lambda: None, frozenset()))
    optimizer = reference()
    for parameter, state in optimizer.state.items() if optimizer else ():
        count = state.get("step") if id(parameter) in ids else None
        if isinstance(count, int) or (isinstance(count, torch.Tensor) and count.is_cpu):
            state["step"] -= 1


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_end)
    Session.on_skipped_step = staticmethod(_uncount)
