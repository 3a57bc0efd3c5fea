"""Whether a late error has spoiled a sharded model's forward or backward pass."""

import weakref

import torch

from .. import internals
from ..native.base import TYPE
from ..recovery import journal
from ..tensors import targets


class Record:
    def __init__(self) -> None:
        self.has_failed = False
        self.is_accumulating = False  # Whether a pass since `zero_grad` left gradients unreduced.

    def watch(self, device: torch.device, *, accumulates: bool = False) -> None:
        """The model's state now depends on all that has been queued."""
        if device.type == TYPE.name:
            self.is_accumulating |= accumulates
            journal.add(targets.resolve(device).session, journal.Notice(self._fail))

    def _fail(self) -> None:
        self.has_failed = True

    def restart(self) -> None:
        self.has_failed = self.is_accumulating  # It raises until the program has given them up.
        if self.is_accumulating:
            raise RuntimeError(
                "an error interrupted FSDP's gradient accumulation, and the gradients that were "
                "not yet reduced are lost. Call zero_grad(), and start from the first micro-batch."
            )


_records: weakref.WeakKeyDictionary[object, Record] = weakref.WeakKeyDictionary()


def of(shared: object) -> Record:
    """`shared` is an object that all parts of one model have in common."""
    return _records.get(shared) or _records.setdefault(shared, Record())


def is_next_forward(device: torch.device) -> bool:
    """Activation checkpointing runs forward inside backward too."""
    return device.type == TYPE.name and internals.backward_pass() == -1


def end_accumulation() -> None:
    for record in list(_records.values()):
        record.is_accumulating = False


def cannot_go_on() -> RuntimeError:
    return RuntimeError(
        "an error was raised in the middle of this FSDP model's backward pass, and FSDP cannot go "
        "on from there. Make the model again and load a checkpoint, or use fully_shard on a "
        "version of torch that has FSDPModule.reset_iter_state."
    )
