"""Runs a collective. A rank that has failed still takes part, to tell the others."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...protocol import internals
from ...protocol.tensors import HANDLE_MASK
from ...wire.messages import Collective, ErrorReport
from ..failures import Effects, Failures
from ..runner import covers
from ..store import Store
from .member import Member, Refused, as_bytes


class Collectives:
    def __init__(
        self,
        store: Store,
        failures: Failures,
        fail: Callable[[Exception, str, Effects | None], ErrorReport],
    ) -> None:
        self._store, self._failures, self._fail = store, failures, fail

    def run(self, command: Collective) -> None:
        failures, member = self._failures, self._store.table[command.group]
        effects, tensors = self._effects(command), None
        failures.blame(effects.reads)
        if not failures.pending:  # Any error counts: it will undo this rank's optimizer steps.
            try:
                tensors = _Tensors(self._store, command, member)
            except Exception as problem:
                self._fail(problem, command.name, None)
        error = failures.pending.error if failures.pending else None
        try:
            _exchange(member, command, tensors, error)
        except Refused as refusal:
            failures.record(refusal.error)
        except Exception as problem:
            self._fail(problem, command.name, None)
        if failures.pending:
            failures.skip(effects, failures.pending)
            for handle in effects.writes if command.is_fresh else ():
                failures.invalidate(handle)
        else:
            failures.succeeded(effects)

    def _effects(self, command: Collective) -> Effects:
        reads = [command.source[0] & HANDLE_MASK] if command.source else []
        writes = [command.result[0] & HANDLE_MASK] if command.result else []
        is_whole = command.result and covers(self._store, writes[0], command.result[1])
        replaces = writes if is_whole else []
        return Effects(reads + writes * (not is_whole), writes, replaces, [], torch.device("cpu"))


class _Tensors:
    """A command's tensors as an engine wants them: contiguous, and on the CPU for Gloo."""

    def __init__(self, store: Store, command: Collective, member: Member) -> None:
        device = member.device if member.nccl else torch.device("cpu")

        def ready(tensor: Tensor) -> Tensor:
            return tensor.resolve_conj().resolve_neg().to(device).contiguous()

        self.source: Any = command.source and ready(store.values(*command.source))
        self._home: Any = None
        self.result: Any = None
        if command.result:
            self._home = store.view(*command.result)
            self.result = self.source if command.result == command.source else ready(self._home)

    def deliver(self, result: Tensor | None = None) -> None:
        result = self.result if result is None else result
        if result is not self._home:
            self._home.copy_(result.view(self._home.shape))


def _exchange(member: Member, command: Collective, tensors: Any, error: ErrorReport | None) -> None:
    name, details = command.name, command.details
    if name == "flush":
        return member.flush()
    if name == "send":
        return member.send(tensors and tensors.source, error, **details)
    if name == "recv":
        data = member.receive(**details)
        if tensors and len(data) != tensors.result.nbytes:
            raise RuntimeError(
                f"rank {details['peer']} sent {len(data)} bytes, and the tensor given to recv "
                f"holds {tensors.result.nbytes}. Use the same shape and dtype on both."
            )
        if tensors and len(data):
            tensors.deliver(data.view(tensors.result.dtype))
        return None
    member.vote(error, _description(command))
    if name == "all_to_all":
        _check_splits(member, **details)
    if name != "barrier":
        _compute(member, name, tensors, **details)
        if command.result:
            tensors.deliver()
    return None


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
) -> None:
    engine, source = member.nccl or member.gloo, tensors.source
    finish = member.finish_on_gpu if member.nccl else member.finish
    divides = op == "AVG" and not member.nccl
    op = "SUM" if divides else op
    options = internals.collective_options(name, op, root)
    result = tensors.result
    match name:
        case "all_reduce":
            finish(lambda: engine.allreduce([result], options))
        case "reduce":  # Gloo uses the other ranks' tensors as scratch space.
            result = source.clone() if result is None else result
            finish(lambda: engine.reduce([result], options))
        case "broadcast":
            finish(
                lambda: engine.broadcast([as_bytes(source if result is None else result)], options)
            )
        case "all_gather":
            finish(
                lambda: internals.all_gather(engine)(as_bytes(result), as_bytes(source), options)
            )
        case "reduce_scatter" if not member.nccl:  # Gloo's own does this, and cannot be left.
            whole = source.clone()
            finish(
                lambda: engine.allreduce([whole], internals.collective_options("all_reduce", op))
            )
            result.view(-1).copy_(whole.view(member.size, result.numel())[member.rank])
        case "reduce_scatter":
            finish(
                lambda: internals.reduce_scatter(engine)(result.view(-1), source.view(-1), options)
            )
        case "all_to_all":
            sizes = ([n * source.itemsize for n in splits[side]] for side in ("received", "sent"))
            finish(
                lambda: engine.alltoall_base(as_bytes(result), as_bytes(source), *sizes, options)
            )
    if divides:
        result.div_(member.size, rounding_mode=None if result.is_floating_point() else "trunc")
