"""Queues a copy from one worker to another. The client does not wait for it."""

import itertools
import threading

import torch
from torch import Tensor

from ..protocol.tensors import meta_of
from ..session.interrupts import uninterrupted
from ..tensors.storage import address_of, owner_of
from ..tensors.targets import Target
from ..wire.messages import Receive, Send

next_copy = itertools.count().__next__
# Every worker sees its halves of all copies in the same order, so they cannot deadlock.
order = threading.RLock()


def copy(destination: Tensor, source: Tensor, *, fresh: bool, spreads_errors: bool = False) -> None:
    """`source` has the shape of `destination`. `fresh` says that was made just for this."""
    sender, receiver = owner_of(source).session, owner_of(destination).session
    sender.check()
    receiver.check()
    sender.refuse_in_capture("a copy between workers")
    sender.introduce(receiver)
    here = address_of(source), meta_of(source)
    there = address_of(destination), meta_of(destination)

    def submit_both() -> None:
        with order:
            # A worker lost from now on is reported to its partner.
            sender.check()
            receiver.check()
            number = next_copy()
            sender.submit(Send(number, receiver.route, *here, spreads_errors))
            receiver.submit(Receive(number, sender.route, *there, source.dtype, fresh))

    uninterrupted(submit_both)
    # The receiver may be idle, so this half should not sit in the queue.
    sender.flush()
    sender.throttle()
    receiver.throttle()


def spread_errors(workers: list[Target]) -> None:
    """A late error that this thread has on one of these reaches them all. Nothing waits for it."""
    if len(workers) > 1:
        hub, *others = (torch.empty(0, device=target.local) for target in workers)
        for pair in [(hub, other) for other in others] + [(other, hub) for other in others]:
            copy(*pair, fresh=False, spreads_errors=True)
