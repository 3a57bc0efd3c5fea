"""The `torch.distributed` backend named "remote". Each rank is a client that drives one device."""

import atexit
import contextlib
import datetime
import functools
import inspect
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from .. import internals
from ..errors import RemoteError
from ..native.base import TYPE
from ..native.choice import is_compiled
from ..protocol.tensors import has_parts
from ..protocol.trees import tensors_in
from ..runtime.device_module import devices
from ..tensors import targets
from ..tensors.storage import session_of
from ..tensors.targets import Target
from . import forming, sparse
from .rank import Rank
from .rendezvous import Rendezvous
from .works import Joining, Queued

_groups: weakref.WeakSet["RemoteGroup"] = weakref.WeakSet()
_REDUCTIONS = "SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"


def _reduction(options: Any, source: Tensor) -> tuple[str, Tensor]:
    """Its name, and what to reduce. Gloo has no scaled sum, so the scaling is an op."""
    for name in _REDUCTIONS:
        if options is None or options.reduceOp == getattr(dist.ReduceOp, name):
            return name, source
    factor = options.reduceOp.__getstate__()[1]
    factor = factor.reshape(()) if isinstance(factor, Tensor) else factor
    return "SUM", (source.detach() * factor).to(source.dtype)


def _is_on_side_stream(device: torch.device) -> bool:
    return is_compiled() and torch.accelerator.current_stream(device.index).stream_id != 0


def _require_dense(name: str, tensors: list[Tensor]) -> None:
    if any(has_parts(x) and not (x.is_sparse and name.startswith("allreduce")) for x in tensors):
        raise NotImplementedError(
            f"{name.strip('_')} takes dense tensors, and only all_reduce takes sparse COO ones "
            "too. Call to_dense() first, or pass the values() of a nested tensor."
        )


def _collective(method: Callable[..., Any]) -> Callable[..., Any]:
    """CPU tensors stay on the clients, if the group was asked for with Gloo."""

    @functools.wraps(method)
    def routed(group: "RemoteGroup", *args: Any, **kwargs: Any) -> Any:
        tensors = list(tensors_in([args, [*kwargs.values()]]))
        if group.host is not None and all(x.is_cpu for x in tensors):
            work = getattr(group.host, method.__name__)(*args, **kwargs)
        else:
            _require_dense(method.__name__, tensors)
            work = method(group, *args, **kwargs)
        if group.batch is not None:
            group.batch.append(work)
        return work

    return routed


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _spread(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    for tensor, part in zip(tensors, flat.split([x.numel() for x in tensors]), strict=True):
        tensor.detach().copy_(part.view(tensor.shape))


class _Receiving(dist.Work):
    """It joins the queue when it is waited for, so that it holds up no send that follows it."""

    def __init__(self, group: "RemoteGroup", tensor: Tensor, peer: int, tag: int) -> None:
        super().__init__()
        self._group, self.tensor = group, tensor.detach()  # Its memory of now is to be filled.
        session = session_of(tensor)
        self._posted_at = session.position() if session else None
        self.lane: dict[str, Any] = {"peer": peer, "tag": tag}

    def wait(self, timeout: Any = None) -> bool:
        posted = self._group.posted
        while self in posted:
            posted.remove(first := next(each for each in posted if each.lane == self.lane))
            self._group.received[first.lane["peer"], first.lane["tag"]] += 1
            self._group.run("recv", None, first.tensor, posted_at=first._posted_at, **first.lane)
        return True

    is_completed = wait


_ProcessGroup: Any = dist.ProcessGroup  # Its stubs have overloads that torch itself never calls.


class RemoteGroup(_ProcessGroup):  # type: ignore[misc]
    def __init__(self, store: Any, rank: int, size: int, timeout: datetime.timedelta) -> None:
        super().__init__(rank, size)
        self.posted: list[_Receiving] = []
        self.received: Counter[tuple[int, int]] = Counter()  # By peer and tag.
        self._sent: Counter[tuple[int, int]] = Counter()  # Since the last barrier.
        self.host: Any = None  # Torch's own group, for CPU tensors.
        self.is_gloo = False  # Whether only Gloo was asked for, so that no worker may be needed.
        self.batch: list[Any] | None = None  # The works of the calls that are being coalesced.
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

    def run(
        self,
        name: str,
        source: Any = None,
        result: Any = None,
        opts: Any = None,
        parts: Sequence[Tensor] = (),
        **details: Any,
    ) -> Queued:
        """`parts` are what a flat result is then split into."""
        given = [tensor for tensor in (source, result) if tensor is not None]
        places = [tensor.device for tensor in given if not tensor.is_cpu]
        member = self._join(places[0] if places else None)
        device = member.target.local
        if set(places) - {device}:
            warnings.warn(
                f"this rank drives {device}, so a tensor on {places[0]} is copied there and back. "
                "Choose the rank's device before its first collective.",
                stacklevel=5,
            )
        there = None if source is None else source.detach().to(device)
        if result is None or result is source:
            into = None if result is None else there
        else:
            into = result if result.device == device else torch.empty_like(result, device=device)
        is_there = all(x.device == device for x in (*parts, result) if x is not None)
        is_asynchronous = getattr(opts, "asyncOp", True)
        may_overlap = is_there and name not in ("send", "recv")
        overlaps = may_overlap and (is_asynchronous or _is_on_side_stream(device))
        # The program may use such a result after it has raised the error that left it unwritten.
        is_fresh = overlaps and name in ("all_gather", "reduce_scatter")
        options: Any = {
            "overlaps": overlaps,
            "is_fresh": is_fresh,
            "parts": parts if is_there else (),
        }
        number = member.run(name, there, into, **options, **details)
        if result is not None and result.device != device:
            result.detach().copy_(into)
        if parts and not is_there:
            _spread(result, parts)
        results = list(parts) or [source if result is None else result]
        joining = Joining(member.target.session, number)
        # Torch waits at once for any other call. As with CUDA, that holds up only the side stream.
        return Queued(results, [joining] * is_asynchronous, [there, into])

    # What torch calls

    @_collective
    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Any:
        works = []
        for tensor in tensors:
            if not tensor.is_sparse:
                op, source = _reduction(opts, tensor)
                works.append(self.run("all_reduce", source, tensor, opts, op=op))
            elif opts is None or opts.reduceOp == dist.ReduceOp.SUM:
                sparse.sum_in_place(tensor, self.size(), self._gather_now)
            else:
                raise ValueError("sparse all_reduce works only with ReduceOp.SUM. Call to_dense().")
        return Queued(tensors, works)

    def _gather_now(self, results: list[Tensor], source: Tensor) -> None:
        self.allgather([results], [source]).wait()

    @_collective
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Any:
        return self.allreduce(tensors, opts)

    @_collective
    def reduce(self, tensors: list[Tensor], opts: Any) -> Any:
        op, source = _reduction(opts, tensors[0])
        result = tensors[0] if opts.rootRank == self.rank() else None
        return self.run("reduce", source, result, opts, op=op, root=opts.rootRank)

    @_collective
    def broadcast(self, tensors: list[Tensor], opts: Any) -> Any:
        root = opts.rootRank
        source, result = (tensors[0], None) if root == self.rank() else (None, tensors[0])
        return self.run("broadcast", source, result, opts, root=root)

    def _require_shares(self, name: str, whole: Tensor, share: Tensor) -> None:
        if (whole.numel(), whole.dtype) != (share.numel() * self.size(), share.dtype):
            raise ValueError(
                f"{name} needs a tensor of {self.size()} times {share.numel()} {share.dtype}, "
                f"and got one of {whole.numel()} {whole.dtype}"
            )

    @_collective
    def _allgather_base(self, result: Tensor, source: Tensor, opts: Any = None) -> Any:
        self._require_shares("all_gather", result, source)
        return self.run("all_gather", source, result, opts)

    @_collective
    def _reduce_scatter_base(self, result: Tensor, source: Tensor, opts: Any = None) -> Any:
        self._require_shares("reduce_scatter", source, result)
        op, source = _reduction(opts, source)
        return self.run("reduce_scatter", source, result, opts, op=op)

    @_collective
    def allgather_into_tensor_coalesced(self, results: Any, sources: Any, opts: Any = None) -> Any:
        pairs = zip(results, sources, strict=True)
        return Queued(results, [self._allgather_base(*pair, opts) for pair in pairs])

    @_collective
    def reduce_scatter_tensor_coalesced(self, results: Any, sources: Any, opts: Any = None) -> Any:
        pairs = zip(results, sources, strict=True)
        return Queued(results, [self._reduce_scatter_base(*pair, opts) for pair in pairs])

    @_collective
    def allgather(self, results: Any, sources: Any, opts: Any = None) -> Any:
        if len({tensor.numel() for tensor in results[0]}) > 1:
            return self.alltoall(results[0], sources * self.size(), opts)
        flat = sources[0].new_empty(sum(map(Tensor.numel, results[0])))
        self._require_shares("all_gather", flat, sources[0])
        return self.run("all_gather", sources[0], flat, opts, results[0])

    @_collective
    def allgather_coalesced(self, results: Any, sources: Any, opts: Any = None) -> Any:
        """`results` has a list for each rank."""
        pairs = zip(zip(*results, strict=True), sources, strict=True)
        works = [self.allgather([list(slots)], [source], opts) for slots, source in pairs]
        return Queued([tensor for row in results for tensor in row], works)

    @_collective
    def reduce_scatter(self, results: Any, sources: Any, opts: Any = None) -> Any:
        if len({tensor.numel() for tensor in sources[0]}) == 1:
            return self._reduce_scatter_base(results[0], _joined(sources[0]), opts)
        works = []
        for root, part in enumerate(sources[0]):  # As NCCL's backend does it.
            op, source = _reduction(opts, part)
            result = results[0] if root == self.rank() else None
            works.append(self.run("reduce", source, result, opts, op=op, root=root))
        return Queued(results, works)

    @_collective
    def alltoall_base(self, result: Tensor, source: Tensor, *rest: Any, opts: Any = None) -> Any:
        return self._all_to_all(result, source, rest[:2], rest[2] if rest[2:] else opts)

    def _all_to_all(
        self, result: Tensor, source: Tensor, splits: Any, opts: Any, parts: Sequence[Tensor] = ()
    ) -> Any:
        def elements(tensor: Tensor, rows: list[int]) -> list[int]:
            rows = rows or [len(tensor) // self.size()] * self.size()
            if len(rows) != self.size() or sum(rows) != len(tensor) or tensor.dtype != source.dtype:
                raise ValueError(
                    f"all_to_all cannot split {len(tensor)} rows of {tensor.dtype} into {rows} "
                    f"rows of {source.dtype}, for {self.size()} ranks"
                )
            return [count * tensor.shape[1:].numel() for count in rows]

        received, sent = elements(result, splits[0]), elements(source, splits[1])
        return self.run("all_to_all", source, result, opts, parts, sent=sent, received=received)

    @_collective
    def alltoall(self, results: list[Tensor], sources: list[Tensor], opts: Any = None) -> Any:
        splits = [[tensor.numel() for tensor in side] for side in (results, sources)]
        flat = sources[0].new_empty(sum(splits[0]))
        return self._all_to_all(flat, _joined(sources), splits, opts, results)

    def _only_for(self, root: int, tensor: Tensor) -> list[Tensor]:
        return [tensor if rank == root else tensor.new_empty(0) for rank in range(self.size())]

    @_collective
    def gather(self, results: Any, sources: list[Tensor], opts: Any) -> Any:
        slots = results[0] if results and results[0] else self._only_for(-1, sources[0])
        return self.alltoall(slots, self._only_for(opts.rootRank, sources[0]), opts)

    @_collective
    def scatter(self, results: list[Tensor], sources: Any, opts: Any) -> Any:
        parts = sources[0] if sources and sources[0] else self._only_for(-1, results[0])
        return self.alltoall(self._only_for(opts.rootRank, results[0]), parts, opts)

    @_collective
    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        work = self.run("send", tensors[0], peer=peer, tag=tag)
        self._sent[peer, tag] += 1
        return work

    @_collective
    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        self.posted.append(_Receiving(self, tensors[0], peer, tag))
        return self.posted[-1]

    @_collective
    def recv_anysource(self, *_: Any) -> Any:
        raise NotImplementedError("as with NCCL, recv on the remote backend needs src=")

    def _start_coalescing(self, device: Any) -> None:
        self.batch = []

    def _end_coalescing(self, device: Any) -> Any:
        works, self.batch = self.batch or [], None
        return Queued([], works)

    def barrier(self, opts: Any = None) -> Any:
        while self._sent:
            self._rendezvous.note_sends(*self._sent.popitem())
        if self.is_gloo:
            work = self.host.barrier(*filter(None, [opts]))
            if self.posted:
                work.wait()
                self._receive_what_was_sent()
            return work
        member = self._join(next(iter(opts.device_ids), None) if opts and TYPE.is_cuda else None)
        member.run("barrier")
        member.target.session.synchronize()
        self._receive_what_was_sent()
        return Queued([], [])

    def _receive_what_was_sent(self) -> None:
        """Any other `irecv` stays out of the queue, as its send may depend on later work."""
        for each in self.posted[:]:
            peer, tag = each.lane["peer"], each.lane["tag"]
            if self.received[peer, tag] < self._rendezvous.sends_from(peer, tag):
                each.wait()

    def queue_receives(self, target: Target | None) -> None:
        """With NCCL, `synchronize()` and the group's end wait for an `irecv` too."""
        if TYPE.is_cuda and not (self.is_gloo or self._has_left):
            for each in self.posted[:]:
                if target is None or each.tensor.device == target.local:
                    each.wait()

    def shutdown(self) -> None:
        """The other ranks may still need this one's queued work."""
        self.queue_receives(None)
        has_left, self._has_left = self._has_left, True
        member, self._member = self._member, None
        if not (has_left or member or self.is_gloo):
            self._rendezvous.decline()
        elif member and not member.target.session.ended:
            member.run("leave")
            member.target.session.drain()

    def abort(self) -> None:
        self._has_left, self._member = True, None

    # Torch keeps these in a backend object, which a group written in Python lacks.

    @property
    def _device_types(self) -> list[torch.device]:
        """With an index, so that torch does not look for NCCL's backend object."""
        index = self._member.target.index if self._member else 0
        own = [torch.device(TYPE.name, index)] if targets.count() else []
        return [torch.device("cpu")] * (self.host is not None) + own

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


# C++ calls these while compiled code runs, as DDP's reducer does.
for _kind in RemoteGroup, _Receiving, Queued:
    for _method in filter(inspect.isfunction, vars(_kind).values()):
        internals.hide_from_dynamo(_method)


def _queue_receives(target: Target | None) -> None:
    for group in list(_groups):
        group.queue_receives(target)


devices.deferred_work.append(_queue_receives)


@atexit.register
def _finish_collectives() -> None:
    if not hasattr(
        sys, "last_value"
    ):  # After an uncaught error, the others should hear of it soon.
        for group in list(_groups):
            group.posted.clear()  # Nobody can read them now, and their sends may never come.
            with contextlib.suppress(RuntimeError):
                group.shutdown()
