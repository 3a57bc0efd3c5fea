"""The two halves of a copy to or from another worker. Each always releases the other."""

from collections.abc import Callable

import torch

from ...protocol.exchange import CopyFailed, Exchange
from ...protocol.tensors import CHUNK_BYTES, HANDLE_MASK, chunks
from ...wire.messages import ErrorReport, Receive, Send
from ..failures import Effects, Failures
from ..runner import covers
from ..store import Store
from .uploads import copy_from_host

_OP = "a copy between workers"


class Copies:
    def __init__(
        self,
        store: Store,
        failures: Failures,
        exchange: Exchange,
        fail: Callable[[Exception, str, Effects | None], ErrorReport],
    ) -> None:
        self._store = store
        self._failures = failures
        self._exchange = exchange
        self._fail = fail

    def send(self, command: Send) -> None:
        copy, peer, address, meta = command.copy, command.peer, command.address, command.meta
        failure = self._failures.blame([address & HANDLE_MASK])
        if failure := failure or (self._failures.pending if command.spreads_errors else None):
            return self._exchange.refuse(copy, peer, failure.error)
        try:
            self._exchange.send(copy, peer, self._store.values(address, meta))
        except Exception as error:
            self._exchange.refuse(copy, peer, self._fail(error, _OP, None))

    def receive(self, command: Receive) -> None:
        address, meta, dtype = command.address, command.meta, command.dtype
        handle, cpu = address & HANDLE_MASK, torch.device("cpu")
        if covers(self._store, handle, meta):
            effects = Effects([], [handle], [handle], [], cpu)
        else:
            effects = Effects([handle], [handle], [], [], cpu)
        good = self._failures.admit(effects)
        targets: list[torch.Tensor] = []

        def write(number: int, piece: torch.Tensor) -> None:
            nonlocal good
            try:
                if good and not targets:
                    whole = self._store.view(address, meta)
                    targets.extend(chunks(whole, CHUNK_BYTES // dtype.itemsize))
                if good:
                    copy_from_host(targets[number], piece)
            except Exception as error:
                good = False
                self._fail(error, _OP, effects)

        try:
            like = torch.empty(meta[1], dtype=dtype, device="meta")
            self._exchange.receive(command.copy, command.peer, like, write)
        except CopyFailed as failed:
            good = False
            self._failures.skip(effects, self._failures.record(failed.error))
        if good:
            self._failures.succeeded(effects)
        elif command.fresh or targets:  # It has no earlier value to go back to.
            self._failures.invalidate(handle)
