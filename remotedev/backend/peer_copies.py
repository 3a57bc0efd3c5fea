"""Queues a copy from one worker to another. The client does not wait for it."""

import itertools
import threading

from torch import Tensor

from ..links.rpc import OnPeer, RpcLink, wait
from ..protocol.tensors import layout_of
from ..session.interrupts import HeldInterrupts
from ..session.session import Session
from .storage import address_of, owner_of

next_copy = itertools.count().__next__
# Every worker sees its halves of all copies in the same order, so they cannot deadlock.
_order = threading.RLock()


def _introduce(one: Session, other: Session) -> None:
    direct = isinstance(one.link, RpcLink) and isinstance(other.link, RpcLink)
    for near, far in (one, other), (other, one):
        if isinstance(near.link, RpcLink) and isinstance(far.link, RpcLink):
            route = near.link.key, far.connection.route, far.link.peer, far.link.key
            added = near.link.call(OnPeer("relay:add_route"), *route)
            wait(added, float("inf"), near.connection.check)
        near.connection.peers[far.connection.route] = far.connection
        near.connection.relaying |= not direct
        near.connection.nudge.ring()
    one.partners.add(other)
    other.partners.add(one)


def copy(destination: Tensor, source: Tensor, *, fresh: bool) -> None:
    """`source` has the shape of `destination`. `fresh` says that was made just for this."""
    sender, receiver = owner_of(source).session, owner_of(destination).session
    sender.connection.check()
    receiver.connection.check()
    if receiver not in sender.partners:
        _introduce(sender, receiver)
    here = address_of(source), layout_of(source)
    there = address_of(destination), layout_of(destination)
    with HeldInterrupts(), _order:
        # A worker lost from now on is reported to its partner.
        sender.connection.check()
        receiver.connection.check()
        number = next_copy()
        sender.queue.append(("send", number, receiver.connection.route, *here))
        receiver.queue.append(
            ("receive", number, sender.connection.route, *there, source.dtype, fresh)
        )
    # The receiver may be idle, so this half should not sit in the queue.
    sender.flush()
    sender.spill()
    receiver.spill()
