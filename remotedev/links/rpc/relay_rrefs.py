"""Runs inside an RPC peer: copies between a tensor that it owns and its worker."""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import rpc

from ...protocol.exchange import Exchange
from ...protocol.tensors import CHUNK_BYTES, chunks
from ...protocol.values import describe_error
from ...wire.frames import Buffer, Frame
from ...wire.messages import Notice, parse
from .relay import relays


class _Endpoint:
    """The peer's own process as one end of a copy."""

    def __init__(self, key: str, route: int) -> None:
        self.relay = relays[key]
        self._frames: queue.Queue[Frame] = queue.Queue()
        self.exchange = Exchange(route, self._send, self._wait)
        self.relay.routes[route] = self._frames.put

    def _send(self, notice: Notice, blob: Buffer, _: int) -> None:
        self.relay.inject(notice.as_json(), blob)

    def _wait(self) -> None:
        while not self.relay.ended:
            with contextlib.suppress(queue.Empty):
                frame = self._frames.get(timeout=0.1)
                return self.exchange.accept(parse(Notice, frame.meta), frame.blob)
        raise RuntimeError(f"a remotedev worker did not finish a copy: {self.relay.ended}")


_endpoints: dict[tuple[str, int], _Endpoint] = {}


def open_endpoint(key: str, route: int) -> None:
    _endpoints[key, route] = _Endpoint(key, route)


def _in_background(job: Callable[[], Any]) -> Any:
    """A copy waits on the worker's queue, so it must not hold one of RPC's few threads."""
    future: Any = torch.futures.Future()

    def run() -> None:
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@rpc.functions.async_execution  # type: ignore[untyped-decorator]
def collect(key: str, route: int, copy: int, like: torch.Size, dtype: Any, device: str) -> Any:
    def job() -> torch.Tensor:
        endpoint = _endpoints.pop((key, route))
        tensor = torch.empty(like, dtype=dtype, device=device)
        targets = list(chunks(tensor, CHUNK_BYTES // tensor.itemsize))
        try:
            endpoint.exchange.receive(copy, 0, tensor, lambda n, piece: targets[n].copy_(piece))
        finally:
            del endpoint.relay.routes[route]
        return tensor

    return _in_background(job)


def describe(rref: Any) -> Any:
    value = rref.local_value()
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return type(value).__name__
    return tuple(value.shape), value.dtype, str(value.device)


@rpc.functions.async_execution  # type: ignore[untyped-decorator]
def supply(key: str, route: int, copy: int, worker: int, rref: Any) -> Any:
    def job() -> None:
        endpoint = _endpoints.pop((key, route))
        try:
            endpoint.exchange.send(copy, worker, rref.local_value())
            endpoint.exchange.wait_for_credits(worker)
        except Exception as error:
            endpoint.exchange.refuse(copy, worker, describe_error(error))
            raise
        finally:
            del endpoint.relay.routes[route]

    return _in_background(job)
