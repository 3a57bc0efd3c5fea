"""The `torch.distributed` backend named "remote". Each rank is a client that drives one device."""

import atexit
import contextlib
import datetime
import sys
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from .. import internals
from ..errors import RemoteError
from ..native.base import TYPE
from ..protocol.tensors import has_parts
from ..tensors import targets
from ..tensors.targets import Target
from . import forming
from .rank import Rank
from .rendezvous import Rendezvous

_groups: weakref.WeakSet["RemoteGroup"] = weakref.WeakSet()
_REDUCTIONS = "SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"


def _reduction(options: Any) -> str:
    for name in _REDUCTIONS:
        if options is None or options.reduceOp == getattr(dist.ReduceOp, name):
            return name
    raise NotImplementedError("the remote backend has no PREMUL_SUM. Multiply, then use SUM.")


def _queued(results: Any) -> Any:
    """Later ops follow it in the queue, so there is nothing to wait for."""
    future: Any = torch.futures.Future()
    future.set_result(results)
    return internals.work_from_future(future)


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _spread(flat: Tensor, tensors: list[Tensor]) -> None:
    for tensor, part in zip(tensors, flat.split([x.numel() for x in tensors]), strict=True):
        tensor.detach().copy_(part.view(tensor.shape))


class _Receiving(dist.Work):
    """It joins the queue when it is waited for, so that it holds up no send that follows it."""

    def __init__(self, group: "RemoteGroup", tensor: Tensor, peer: int, tag: int) -> None:
        super().__init__()
        self._group, self.tensor, self.lane = group, tensor, {"peer": peer, "tag": tag}

    def wait(self, timeout: Any = None) -> bool:
        posted = self._group.posted
        while self in posted:
            posted.remove(first := next(each for each in posted if each.lane == self.lane))
            self._group.run("recv", None, first.tensor, **first.lane)
        return True

    is_completed = wait


_ProcessGroup: Any = dist.ProcessGroup  # Its stubs have overloads that torch itself never calls.


class RemoteGroup(_ProcessGroup):  # type: ignore[misc]
    def __init__(self, store: Any, rank: int, size: int, timeout: datetime.timedelta) -> None:
        super().__init__(rank, size)
        self.posted: list[_Receiving] = []
        self._timeout = timeout.total_seconds()
        self._rendezvous = Rendezvous(store, rank, size, self._timeout)
        self._member: Rank | None = None
        self._has_left = False
        self._names = {"name": "", "description": ""}
        _groups.add(self)

    # Which device

    def settle_on(self, device: Any) -> None:
        """Form the group now, if it is plain which device this rank drives."""
        named = [target for target in targets.known() if target.was_named]
        if device is not None or len(named) == 1 or self._driven():
            self._join(device)

    def _driven(self) -> Target | None:
        members = (group._member for group in _groups if not group._has_left)
        return next((member.target for member in members if member), None)

    def _join(self, device: Any) -> Rank:
        if self._member is None:
            if device is None and not targets.count():
                raise RemoteError(
                    'the "remote" backend needs a RemoteDevice. Make this rank\'s first.'
                )
            if device is None and TYPE.is_cuda and not targets.index_of():
                rank = dist.get_rank() if dist.is_initialized() else self.rank()
                device = next(iter(targets.table), rank % targets.count())  # As NCCL guesses.
            target = self._driven() or targets.resolve(device)
            (self._member,) = forming.form(
                {self.rank(): target}, self._rendezvous.exchange, self._timeout
            ).values()
        return self._member

    def run(self, name: str, source: Any = None, result: Any = None, **details: Any) -> None:
        given = [tensor for tensor in (source, result) if tensor is not None]
        if any(map(has_parts, given)):
            raise NotImplementedError(f"{name} takes dense tensors. Call to_dense() first.")
        places = [tensor.device for tensor in given if not tensor.is_cpu]
        member = self._join(places[0] if places else None)
        device = member.target.local
        if set(places) - {device}:
            warnings.warn(
                f"this rank drives {device}, so a tensor on {places[0]} is copied there and back. "
                "Choose the rank's device before its first collective.",
                stacklevel=4,
            )
        there = None if source is None else source.detach().to(device)
        if result is None or result is source:
            into = None if result is None else there
        else:
            into = result if result.device == device else torch.empty_like(result, device=device)
        member.run(name, there, into, **details)
        if result is not None and result.device != device:
            result.detach().copy_(into)

    # What torch calls

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Any:
        for tensor in tensors:
            if tensor.is_sparse:  # As for an embedding's gradient under DDP.
                self.run("all_reduce", dense := tensor.to_dense(), dense, op=_reduction(opts))
                tensor.detach().copy_(dense.to_sparse(tensor.sparse_dim()))
            else:
                self.run("all_reduce", tensor, tensor, op=_reduction(opts))
        return _queued(tensors)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: list[Tensor], opts: Any) -> Any:
        result = tensors[0] if opts.rootRank == self.rank() else None
        self.run("reduce", tensors[0], result, op=_reduction(opts), root=opts.rootRank)
        return _queued(tensors)

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Any:
        ends = (tensors[0], None) if opts.rootRank == self.rank() else (None, tensors[0])
        self.run("broadcast", *ends, root=opts.rootRank)
        return _queued(tensors)

    def _require_shares(self, name: str, whole: Tensor, share: Tensor) -> None:
        if (whole.numel(), whole.dtype) != (share.numel() * self.size(), share.dtype):
            raise ValueError(
                f"{name} needs a tensor of {self.size()} times {share.numel()} {share.dtype}, "
                f"and got one of {whole.numel()} {whole.dtype}"
            )

    def _allgather_base(self, result: Tensor, source: Tensor, opts: Any = None) -> Any:
        self._require_shares("all_gather", result, source)
        self.run("all_gather", source, result)
        return _queued([result])

    def _reduce_scatter_base(self, result: Tensor, source: Tensor, opts: Any = None) -> Any:
        self._require_shares("reduce_scatter", source, result)
        self.run("reduce_scatter", source, result, op=_reduction(opts))
        return _queued([result])

    def allgather_into_tensor_coalesced(self, results: Any, sources: Any, opts: Any = None) -> Any:
        for pair in zip(results, sources, strict=True):
            self._allgather_base(*pair)
        return _queued(results)

    def reduce_scatter_tensor_coalesced(self, results: Any, sources: Any, opts: Any = None) -> Any:
        for pair in zip(results, sources, strict=True):
            self._reduce_scatter_base(*pair, opts)
        return _queued(results)

    def allgather(self, results: Any, sources: Any, opts: Any = None) -> Any:
        if len({tensor.numel() for tensor in results[0]}) > 1:
            return self.alltoall(results[0], sources * self.size())
        self._allgather_base(
            flat := sources[0].new_empty(sum(map(Tensor.numel, results[0]))), sources[0]
        )
        _spread(flat, results[0])
        return _queued(results[0])

    def reduce_scatter(self, results: Any, sources: Any, opts: Any = None) -> Any:
        return self._reduce_scatter_base(results[0], _joined(sources[0]), opts)

    def alltoall_base(self, result: Tensor, source: Tensor, *splits: Any, opts: Any = None) -> Any:
        def elements(tensor: Tensor, rows: list[int]) -> list[int]:
            rows = rows or [len(tensor) // self.size()] * self.size()
            if len(rows) != self.size() or sum(rows) != len(tensor) or tensor.dtype != source.dtype:
                raise ValueError(
                    f"all_to_all cannot split {len(tensor)} rows of {tensor.dtype} into {rows} "
                    f"rows of {source.dtype}, for {self.size()} ranks"
                )
            return [count * tensor.shape[1:].numel() for count in rows]

        received, sent = elements(result, splits[0]), elements(source, splits[1])
        self.run("all_to_all", source, result, sent=sent, received=received)
        return _queued([result])

    def alltoall(self, results: list[Tensor], sources: list[Tensor], opts: Any = None) -> Any:
        received, sent = ([tensor.numel() for tensor in side] for side in (results, sources))
        self.alltoall_base(
            flat := sources[0].new_empty(sum(received)), _joined(sources), received, sent
        )
        _spread(flat, results)
        return _queued(results)

    def _only_for(self, root: int, tensor: Tensor) -> list[Tensor]:
        return [tensor if rank == root else tensor.new_empty(0) for rank in range(self.size())]

    def gather(self, results: Any, sources: list[Tensor], opts: Any) -> Any:
        slots = results[0] if results and results[0] else self._only_for(-1, sources[0])
        return self.alltoall(slots, self._only_for(opts.rootRank, sources[0]))

    def scatter(self, results: list[Tensor], sources: Any, opts: Any) -> Any:
        parts = sources[0] if sources and sources[0] else self._only_for(-1, results[0])
        return self.alltoall(self._only_for(opts.rootRank, results[0]), parts)

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        self.run("send", tensors[0], peer=peer, tag=tag)
        return _queued(tensors)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        self.posted.append(_Receiving(self, tensors[0], peer, tag))
        return self.posted[-1]

    def recv_anysource(self, *_: Any) -> Any:
        raise NotImplementedError("as with NCCL, recv on the remote backend needs src=")

    def barrier(self, opts: Any = None) -> Any:
        member = self._join(next(iter(opts.device_ids), None) if opts and TYPE.is_cuda else None)
        member.run("barrier")
        member.target.session.synchronize()
        return _queued([])

    def shutdown(self) -> None:
        """The other ranks may still need this one's queued work."""
        has_left, self._has_left = self._has_left, True
        member, self._member = self._member, None
        if not (has_left or member):
            self._rendezvous.decline()
        elif member and not member.target.session.ended:
            member.run("flush")
            member.target.session.drain()

    def abort(self) -> None:
        self._has_left, self._member = True, None

    # Torch keeps these in a backend object, which a group written in Python lacks.

    def getBackendName(self) -> str:
        return "remote"

    def getGroupName(self) -> str:
        return self._names["name"]

    def setGroupName(self, name: str) -> None:
        self._names["name"] = name

    def getGroupDesc(self) -> str:
        return self._names["description"]

    def setGroupDesc(self, description: str) -> None:
        self._names["description"] = description

    def _get_backend_name(self) -> str:
        return "remote"

    def _set_sequence_number_for_group(self) -> None:
        """Only NCCL's debugging reads it."""

    # Newer versions of torch call these by other names.
    all_gather_single = _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base


@atexit.register
def _finish_collectives() -> None:
    if not hasattr(
        sys, "last_value"
    ):  # After an uncaught error, the others should hear of it soon.
        for group in list(_groups):
            with contextlib.suppress(RuntimeError):
                group.shutdown()
