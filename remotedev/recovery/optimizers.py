"""Journals the steps of optimizers, schedulers, gradient scalers and averaged models."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .. import internals
from ..protocol.internals import own_buffers
from ..session.session import Session
from ..tensors import targets
from ..tensors.targets import TYPE, Target
from . import journal
from .journal import Change, Step
from .undo import Undo


def _parameters(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _workers(devices: Iterable[torch.device]) -> dict[Session, Target]:
    """One device of each."""
    found = (targets.table.get(each.index) for each in set(devices) if each.type == TYPE.name)
    return {target.session: target for target in found if target and target.is_open}


class _OptimizerStep(Step):
    """Of an optimizer, or of one of its schedulers."""

    def to_revert(self, undo: Undo) -> list[Change]:
        if (optimizer := self.owner()) is None:
            return []
        parameters = _parameters(optimizer)
        if not any(undo.is_older(each) or undo.has_failed(each) for each in parameters):
            return []  # Its weights are newer than the failure, so the worker has updated them.
        if undo.position < self.start:
            return self.changes
        # It failed on the way, so it goes back only for the parameters that it did not reach.
        missed = [each for each in parameters if self._has_missed(each, optimizer, undo)]
        states = journal.reachable([optimizer.state.get(each, {}) for each in missed])
        theirs = {id(each) for group in (missed, *states) for each in group}
        return [
            (place, key, old, new)
            for place, key, old, new in self.changes
            if (id(place) in theirs or id(key) in theirs) and undo.is_older(old)
        ]

    def _has_missed(self, parameter: Tensor, optimizer: Any, undo: Undo) -> bool:
        state = optimizer.state.get(parameter, {})
        values = [undo.value_at(state, key) for key in state]
        handles = [handle for value in values for handle in undo.handles(value)]
        return any(map(undo.has_failed, values)) or all(
            handle not in undo.older or undo.unwritten.get(handle, self.end) < self.end
            for handle in handles or undo.handles(parameter)
        )


def guarded_step(step: Callable[..., Any], spread_errors: Callable[[list[Target]], None]) -> Any:
    @functools.wraps(step)
    def guarded(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return step(optimizer, *args, **kwargs)
        if not (workers := _workers([each.device for each in _parameters(optimizer)])):
            return step(optimizer, *args, **kwargs)
        for session in workers:
            _check_before_step(session, optimizer)
        roots = [optimizer.param_groups, optimizer.state, vars(optimizer)]
        steps: list[Step] = [_OptimizerStep(session, optimizer, roots) for session in workers]
        closure: Any = kwargs.get("closure", args[0] if args else None)
        has_begun = False

        def begin() -> None:
            """All that fails before this costs the whole step, on every worker."""
            nonlocal has_begun
            if not has_begun:
                has_begun = True
                spread_errors(list(workers.values()))
                for each in steps:
                    each.start = each.session.position()

        def evaluate(*given: Any, **named: Any) -> Any:
            for each in () if has_begun else steps:
                each.split()
            loss = closure(*given, **named)
            begin()
            return loss

        if not callable(closure):
            begin()
        elif "closure" in kwargs:
            kwargs["closure"] = evaluate
        else:
            args = evaluate, *args[1:]
        return journal.run(steps, functools.partial(step, optimizer, *args, **kwargs))

    return guarded


def _check_before_step(session: Session, optimizer: Optimizer) -> None:
    thread = session.thread()
    if thread.is_capturing and not all(g.get("capturable", True) for g in optimizer.param_groups):
        raise RuntimeError(
            f"Attempting graph capture of step() for an instance of {type(optimizer).__name__} "
            "whose count of steps is on the CPU. Make it with capturable=True."
        )
    session.raise_owed_error()


def guard_steps(spread_errors: Callable[[list[Target]], None], hook_step: Any) -> Any:
    """Torch wraps the `step` of each class at its first use. Some may have been used already."""
    for kind in internals.subclasses_of(Optimizer):
        if getattr(vars(kind).get("step"), "hooked", False):
            kind.step = guarded_step(kind.step, spread_errors)
    return staticmethod(lambda step: guarded_step(hook_step(step), spread_errors))


def _guard_scheduler(kind: Any) -> None:
    if not callable(step := vars(kind).get("step")):
        return

    @functools.wraps(step)
    def guarded(scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        optimizer = vars(scheduler).get("optimizer")
        if torch.compiler.is_compiling() or not optimizer or internals.is_being_built(scheduler):
            return step(scheduler, *args, **kwargs)
        roots = [optimizer.param_groups, *map(vars, internals.schedulers_in(scheduler))]
        workers = _workers([each.device for each in _parameters(optimizer)])
        steps: list[Step] = [_OptimizerStep(session, optimizer, roots) for session in workers]
        return journal.run(steps, functools.partial(step, scheduler, *args, **kwargs))

    kind.step = guarded


def guard_schedulers(_: Any) -> Any:
    """Takes the place of `LRScheduler.__init_subclass__`."""
    for kind in internals.subclasses_of(LRScheduler):
        _guard_scheduler(kind)

    def __init_subclass__(cls: Any, /, **options: Any) -> None:
        super(LRScheduler, cls).__init_subclass__(**options)
        _guard_scheduler(cls)

    return classmethod(__init_subclass__)


def guard_scaler(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return method(scaler, *args, **kwargs)
        scale = internals.scale_of(scaler)  # Until it has one, it is told the device.
        devices = (
            [x for x in args if isinstance(x, torch.device)] if scale is None else [scale.device]
        )
        steps = [Step(session, scaler, [vars(scaler)]) for session in _workers(devices)]
        return journal.run(steps, functools.partial(method, scaler, *args, **kwargs))

    return guarded


def guard_average(update: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(update)
    def update_parameters(average: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return update(average, *args, **kwargs)
        workers = _workers([each.device for each in average.parameters()])
        steps = [Step(session, average, [own_buffers(average)]) for session in workers]
        return journal.run(steps, functools.partial(update, average, *args, **kwargs))

    return update_parameters
