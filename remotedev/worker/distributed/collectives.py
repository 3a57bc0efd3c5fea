"""Runs a collective. A rank that has failed still takes part, to tell the others."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ...protocol import internals
from ...protocol.tensors import HANDLE_MASK
from ...wire.messages import Collective, ErrorReport
from ..failures import Effects, Failures
from ..runner import covers
from ..store import Store
from .flights import Fail, Flight, Flights
from .member import Member, Refused, as_bytes, submit
from .pairs import Outbox, receive


class Collectives:
    def __init__(self, store: Store, failures: Failures, flights: Flights, fail: Fail) -> None:
        self._store, self._failures, self._flights, self._fail = store, failures, flights, fail
        self._outboxes: WeakKeyDictionary[Member, Outbox] = WeakKeyDictionary()
        # NCCL may deadlock unless all of a GPU's groups launch in the program's order.
        self._nccl_lane = ThreadPoolExecutor(1)

    def run(self, command: Collective) -> None:
        failures, member = self._failures, self._store.table[command.group]
        effects, tensors = self._effects(command), None
        self._flights.join_for(effects)
        if command.name == "leave":
            self._flights.join_all()
        is_owed = failures.came_after(command.posted_at, effects.writes)
        if not is_owed:
            failures.blame(effects.reads)
        # Any error counts: it will undo this rank's optimizer steps.
        if is_owed or not failures.pending:
            try:
                tensors = _Tensors(self._store, command, member)
            except Exception as problem:
                self._fail(problem, command.name, None)
        error = failures.pending.error if failures.pending else None
        flight = Flight(command, effects, failures.thread, tensors.deliver if tensors else None)
        if command.name in ("send", "recv", "leave"):
            flight.run(partial(self._between_two, member, command, tensors, error))
        else:
            job = partial(_exchange, member, command, tensors, error, self._flights.earlier())
            if not (command.number or self._flights.flying):
                flight.run(job)
            elif member.nccl:
                flight.outcome = submit(self._nccl_lane, job)
            else:
                flight.outcome = member.aside("collectives", job)
        self._flights.add(flight, is_asynchronous=bool(command.number) and not error)

    def _between_two(
        self, member: Member, command: Collective, tensors: Any, error: ErrorReport | None
    ) -> Any:
        if command.name == "recv":
            return receive(member, tensors and tensors.result, **command.details)
        outbox = self._outboxes.setdefault(member, Outbox())
        if command.name == "send":
            return outbox.send(member, tensors and tensors.source, error, **command.details)
        outbox.flush(member)
        return member.leave()

    def _effects(self, command: Collective) -> Effects:
        reads = [command.source[0] & HANDLE_MASK] if command.source else []
        writes: list[int] = []
        replaces: list[int] = []
        for address, meta in filter(None, (command.result, *command.parts)):
            writes.append(handle := address & HANDLE_MASK)
            (replaces if covers(self._store, handle, meta) else reads).append(handle)
        return Effects(reads, writes, replaces, [], torch.device("cpu"))


class _Tensors:
    """A command's tensors as an engine wants them: contiguous, and on the CPU for Gloo.

    All memory is taken here. A rank that ran out after the vote would leave the rest waiting.
    """

    def __init__(self, store: Store, command: Collective, member: Member) -> None:
        self._nccl = member.nccl
        device = member.device if member.nccl else torch.device("cpu")

        def ready(tensor: Tensor) -> Tensor:
            return tensor.resolve_conj().resolve_neg().to(device).contiguous()

        source: Any = command.source and ready(store.values(*command.source))
        self.source: Any = source
        self._home: Any = None
        self.result: Any = None
        if command.result:
            self._home = store.view(*command.result)
            self.result = self.source if command.result == command.source else ready(self._home)
        self._parts = [store.view(*part) for part in command.parts]
        if command.name in ("all_reduce", "reduce"):
            # They work in place, and Gloo's reduce uses the other ranks' tensors as scratch space.
            is_spared = command.result == command.source or (member.nccl and not command.result)
            self.result = self.source = source if is_spared else source.clone()
        elif command.name == "send" or (command.name == "reduce_scatter" and not member.nccl):
            self.source = source.clone()
        self.ready = member.nccl and member.nccl.mark()

    def deliver(self, end: Any) -> None:
        """`end` is the event that ends NCCL's work."""
        if end:
            self._nccl.follow(end)
        if self._home is not None and self.result is not self._home:
            self._home.copy_(self.result.view(self._home.shape))
        if self._parts:
            pieces = self._home.split([part.numel() for part in self._parts])
            for part, piece in zip(self._parts, pieces, strict=True):
                part.copy_(piece.view(part.shape))


def _exchange(
    member: Member, command: Collective, tensors: Any, error: ErrorReport | None, earlier: list[Any]
) -> Any:
    # A refusal that is still to be raised counts, or this call could meet another step's.
    problems = (outcome.exception() for outcome in earlier if outcome.done())
    error = error or next((each.error for each in problems if isinstance(each, Refused)), None)
    member.vote(error, _description(command))
    if command.name == "all_to_all":
        _check_splits(member, **command.details)
    if command.name == "barrier":
        return None
    return _compute(member, command.name, tensors, **command.details)


def _description(command: Collective) -> str:
    """What all ranks must agree on. Gloo would abort the process over a wrong size."""
    place = command.source or command.result
    if place is None:
        return command.name
    dtype, shape = place[1][:2]
    if command.name == "all_to_all":
        return f"all_to_all of {dtype}"
    return f"{command.name} of {torch.Size(shape).numel()} {dtype}, {command.details}"


def _check_splits(member: Member, sent: list[int], received: list[int]) -> None:
    tables = [torch.zeros(2, member.size, dtype=torch.int64) for _ in sent]
    member.finish(lambda: member.gloo.allgather([tables], [torch.tensor([sent, received])]))
    sends, receives = torch.stack(tables, 1)
    if not torch.equal(sends, receives.T):
        raise RuntimeError(
            f"the ranks send {sends.tolist()} elements to each other, but expect "
            f"{receives.tolist()}. Make the sizes of their tensors agree."
        )


def _compute(
    member: Member, name: str, tensors: _Tensors, op: str = "SUM", root: int = 0, **splits: Any
) -> Any:
    source, result = tensors.source, tensors.result
    if member.nccl:
        return member.launch(_call(name, source, result, op, root, splits), tensors.ready)
    is_scattered = name == "reduce_scatter"  # Gloo's own does this, and cannot be left.
    done, into = ("all_reduce", source) if is_scattered else (name, result)
    call = _call(done, source, into, "SUM" if op == "AVG" else op, root, splits)
    member.finish(lambda: call(member.gloo))
    if is_scattered:
        result.view(-1).copy_(source.view(member.size, result.numel())[member.rank])
    if op == "AVG":
        is_whole = not (result.is_floating_point() or result.is_complex())
        result.div_(member.size, rounding_mode="trunc" if is_whole else None)
    return None


def _call(
    name: str, source: Any, result: Any, op: str, root: int, splits: dict[str, Any]
) -> Callable[[Any], Any]:
    """What starts it on an engine."""
    options = internals.collective_options(name, op, root)
    match name:
        case "all_reduce":
            return lambda engine: engine.allreduce([result], options)
        case "reduce":
            return lambda engine: engine.reduce([result], options)
        case "broadcast":
            data = as_bytes(source if result is None else result)
            return lambda engine: engine.broadcast([data], options)
        case "all_gather":
            ends = as_bytes(result), as_bytes(source)
            return lambda engine: internals.all_gather(engine)(*ends, options)
        case "reduce_scatter":
            ends = result.view(-1), source.view(-1)
            return lambda engine: internals.reduce_scatter(engine)(*ends, options)
    sizes = [[n * source.itemsize for n in splits[side]] for side in ("received", "sent")]
    return lambda engine: engine.alltoall_base(as_bytes(result), as_bytes(source), *sizes, options)
