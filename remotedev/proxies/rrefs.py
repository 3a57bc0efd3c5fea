"""Hands tensors to and from hand-written RPC code, inside the peer that has them."""

from typing import Any

import torch
from torch import Tensor

from ..connecting.devices import target_of
from ..errors import RemoteError
from ..links.rpc import link as rpc
from ..links.rpc.link import OnPeer, RpcLink
from ..protocol.tensors import has_parts, meta_of
from ..session.connection import next_route
from ..session.interrupts import uninterrupted
from ..session.session import Session
from ..tensors.storage import address_of, owner_of
from ..tensors.targets import TYPE
from ..transfer import peer_copies
from ..wire.messages import Receive, Send


def _open_endpoint(session: Session) -> tuple[RpcLink, int]:
    link, route = session.link, next_route()
    session.check()
    if not isinstance(link, RpcLink):
        raise RemoteError(
            f"worker {session.name!r} ({link.description}) is not an RPC peer, so it cannot own an "
            "RRef. Move the tensor to a peer's device first."
        )
    opened = link.call(OnPeer("relay_rrefs:open_endpoint"), link.key, route)
    rpc.wait(opened, float("inf"), session.check)
    return link, route


def to_rref(x: Tensor) -> Any:
    """An RRef, owned by the tensor's RPC peer, to a copy of its present value."""
    if not isinstance(x, Tensor) or x.device.type != TYPE.name or has_parts(x):
        raise TypeError(
            f"to_rref takes a dense tensor on a remote device, not {type(x).__name__} {x!r:.60}"
        )
    target = owner_of(x)
    session, copy = target.session, peer_copies.next_copy()
    session.synchronize()  # A tensor with no value raises here, not in someone else's code.
    link, route = _open_endpoint(session)
    collect = OnPeer("relay_rrefs:collect", returns_future=True)

    def start_both_halves() -> Any:
        rref = link.make_rref(collect, link.key, route, copy, x.shape, x.dtype, str(target.device))
        session.submit(Send(copy, route, address_of(x), meta_of(x)))
        return rref

    rref = uninterrupted(start_both_halves)
    session.flush()
    return rref


def from_rref(rref: Any) -> Tensor:
    """A tensor on the owner's device, holding a copy of the tensor that `rref` refers to."""
    if not hasattr(rref, "owner_name"):
        raise TypeError(f"from_rref takes an RRef, not a {type(rref).__name__}")
    peer = rref.owner_name()
    session = target_of(peer).session
    link, route = _open_endpoint(session)
    asked = link.call(OnPeer("relay_rrefs:describe"), rref)
    described = rpc.wait(asked, float("inf"), session.check)
    if isinstance(described, str):
        raise TypeError(f"from_rref takes an RRef to a dense tensor, not to a {described}")
    shape, dtype, device = described
    tensor = torch.empty(shape, dtype=dtype, device=target_of(f"{peer}/{device}").local)
    copy, supply = peer_copies.next_copy(), OnPeer("relay_rrefs:supply", returns_future=True)

    def start_both_halves() -> Any:
        supplied = link.call(supply, link.key, route, copy, session.route, rref)
        session.submit(Receive(copy, route, address_of(tensor), meta_of(tensor), dtype, True))
        return supplied

    supplied = uninterrupted(start_both_halves)
    session.flush()
    rpc.wait(supplied, float("inf"), session.check)  # The owner may change it after this.
    return tensor
