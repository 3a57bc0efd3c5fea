"""Whether a late error has spoiled a distributed model's forward or backward pass.

A healthy rank hears of the error at a collective, when it has done a part of the pass already. No
undo takes that part back, so the pass is dropped on every rank.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .. import internals
from ..native.base import TYPE
from ..recovery import journal
from ..recovery.undo import Undo
from ..tensors import targets


class Record:
    def __init__(self) -> None:
        self.has_failed = False
        self.has_gradients = False  # Whether a backward pass has run since `zero_grad`.
        self.is_accumulating = False  # Whether a failure would cost more than its own pass.

    def fail(self, _: Undo) -> None:
        self.has_failed = True

    def restart(self) -> None:
        self.has_failed = self.is_accumulating  # It raises until the program has given them up.
        if self.is_accumulating:
            raise RuntimeError(
                "an error interrupted gradient accumulation, and the gradients of the earlier "
                "micro-batches are lost. Call zero_grad(), and start from the first micro-batch."
            )


_records: weakref.WeakKeyDictionary[object, Record] = weakref.WeakKeyDictionary()


def of(shared: object) -> Record:
    """`shared` is an object that all parts of one model have in common."""
    return _records.get(shared) or _records.setdefault(shared, Record())


def if_spoiled(device: torch.device, tell: Callable[[Undo], object]) -> None:
    """`tell` is called if anything that has been queued so far turns out to have failed."""
    if device.type == TYPE.name:
        journal.add(targets.resolve(device).session, journal.Notice(tell))


def is_next_forward(device: torch.device) -> bool:
    """Activation checkpointing runs forward inside backward too."""
    return device.type == TYPE.name and internals.backward_pass() == -1


def end_accumulation() -> None:
    for record in list(_records.values()):
        record.is_accumulating = record.has_gradients = False


def watch_replica(model: Any) -> None:
    """For DDP, whose ranks add their own gradients to `.grad` before they reduce them."""
    record, reference, last_pass = of(model), weakref.ref(model), -1

    def drop_gradients(undo: Undo) -> None:
        record.fail(undo)
        record.has_gradients = False
        for parameter in replica.parameters() if (replica := reference()) is not None else ():
            parameter.grad = None

    def on_gradient(parameter: torch.Tensor) -> None:
        nonlocal last_pass
        if last_pass == internals.backward_pass() or (replica := reference()) is None:
            return
        last_pass = internals.backward_pass()
        record.is_accumulating |= record.has_gradients
        record.has_gradients = True
        if replica.require_backward_grad_sync or replica.require_forward_param_sync:
            watch = functools.partial(if_spoiled, parameter.device, drop_gradients)
            # Twice, so that it comes after the waits that this pass has yet to ask for.
            internals.after_backward(functools.partial(internals.after_backward, watch))

    internals.hide_from_dynamo(on_gradient)
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.is_leaf:
            hook = parameter.register_post_accumulate_grad_hook(on_gradient)
            weakref.finalize(model, hook.remove)


def cannot_go_on(engine: str, remedy: str) -> RuntimeError:
    return RuntimeError(
        f"an error was raised in the middle of this model's backward pass, and {engine} cannot go "
        f"on from there. {remedy}."
    )
