"""Joins a graph that the worker keeps to the client's autograd graph, as one node."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import internals
from ..ops.dispatch import kernel_for
from ..ops.meta import shape_rules
from ..ops.operators import ALL_GROUPS, Operator
from ..protocol.internals import version_of
from ..protocol.tensors import has_parts, meta_of, packed


def _predict_gradients(args: Sequence[Any], _: Any) -> Any:
    expected = args[3]
    return [meta and shape_rules.blank(meta[1], meta[0], meta[2]) for meta in expected]


_backward = kernel_for(
    Operator("backward", predictor=_predict_gradients, is_large=True, setting_groups=ALL_GROUPS)
)
_backward_of_op = kernel_for(
    Operator("backward", predictor=_predict_gradients, learnable=True, setting_groups=ALL_GROUPS)
)
_ask_backward = kernel_for(Operator("backward", always_waits=True, setting_groups=ALL_GROUPS))


@dataclass
class RemoteGraph:
    token: Tensor  # Its storage owns the worker's graph.
    inputs: list[Tensor]  # In the order of the graph's leaves.
    outputs: Sequence[Tensor | None]  # In the order of its edges. They get a grad_fn in place.
    # For each output, the inputs that it depends on, as bits. None: only the worker can tell.
    masks: list[int] | None
    rewritten: Sequence[Tensor] = ()  # Outputs that are arguments, changed in place.
    op: str | None = None  # The op that made it, if it is just one.
    saved: list[Tensor] | None = None  # What its backward pass reads, if it was compiled.
    frozen: Sequence[Tensor] = ()  # Parameters that it may read, though they get no gradient.


def offloads_saved_tensors() -> bool:
    hooks = internals.saved_tensor_hooks(False)
    return bool(hooks) and getattr(hooks[0], "__module__", "") != "torch.utils.checkpoint"


def _place(x: Tensor) -> tuple[Any, ...]:
    if x.is_cpu or has_parts(x):
        return ()
    return x.data_ptr(), x.stride(), x.shape, x.dtype, x.device


def _new_data(saved: list[Tensor], earlier: list[Any]) -> list[Tensor | None]:
    """For each, the `.data` that it has been given since, if that fits. Empty if none has any."""
    if not earlier or (places := list(map(_place, saved))) == earlier:
        return []
    each = zip(saved, earlier, places, strict=True)
    return [x.detach() if old != new and old[2:] == new[2:] else None for x, old, new in each]


class RemoteAutogradNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, remote_graph: RemoteGraph, *given: Tensor) -> tuple[Tensor | None, ...]:
        # Saving the inputs makes an edit before backward an error, and saving the token lets
        # checkpointing free the graph. A hook that copies the token would lose it, though.
        saved = remote_graph.inputs if remote_graph.saved is None else remote_graph.saved
        ctx.save_for_backward(remote_graph.token, *saved)
        ctx.compiled = remote_graph.saved is not None and list(map(meta_of, remote_graph.inputs))
        ctx.frozen = remote_graph.frozen
        # A hook packs the data that a tensor has now.
        is_packed = internals.saved_tensor_hooks(False)
        ctx.places = [] if is_packed else list(map(_place, (*saved, *ctx.frozen)))
        ctx.token = remote_graph.token if offloads_saved_tensors() else None
        # Torch does not check what a hook has packed, and the worker leaves the check to us.
        is_offloaded = ctx.token is not None
        unchanged = (t for t in saved if all(t is not r for r in remote_graph.rewritten))
        ctx.versions = [(weakref.ref(t), version_of(t)) for t in unchanged] if is_offloaded else []
        ctx.mark_dirty(*remote_graph.rewritten)
        ctx.set_materialize_grads(False)
        ctx.masks = None if any(map(has_parts, remote_graph.inputs)) else remote_graph.masks
        ctx.op = remote_graph.op
        ctx.untracked = len(given) - len(remote_graph.inputs)
        return tuple(remote_graph.outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        token, *inputs = ctx.saved_tensors
        if any((t := ref()) is not None and version_of(t) != then for ref, then in ctx.versions):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation. Edit a clone of it, or edit it after backward."
            )
        keep = internals.keeps_graph()
        if ctx.token is not None:
            token, ctx.token = ctx.token, ctx.token if keep else None
        given = [None if gradient is None else gradient.detach() for gradient in gradients]
        data = _new_data([*inputs, *ctx.frozen], ctx.places)
        ctx.frozen = ctx.frozen if keep else ()
        if ctx.compiled:
            layouts = tuple(map(packed, ctx.compiled))
            found = _backward(token, given, keep, layouts, None, "compiled", *data)
            if torch.is_grad_enabled():
                cut_off(found, "torch.compile does not currently support double backward")
        elif torch.is_grad_enabled():
            tracked = {i: g for i, g in enumerate(gradients) if g is not None and g.requires_grad}
            *found, token = _ask_backward(token, given, True, (), tuple(tracked), None, *data)
            found = attach(RemoteGraph(token, [*inputs, *tracked.values()], found, None))
        elif ctx.masks is None:
            found = _ask_backward(token, given, keep, (), None, None, *data)
        else:
            reached = 0
            for mask, gradient in zip(ctx.masks, gradients, strict=True):
                reached |= 0 if gradient is None else mask
            expected = tuple(
                packed(meta_of(tensor)) if reached >> index & 1 else None
                for index, tensor in enumerate(inputs)
            )
            kernel = _backward_of_op if ctx.op else _backward
            found = kernel(token, given, keep, expected, None, ctx.op, *data)
        return None, *found, *[None] * ctx.untracked


def attach(remote_graph: RemoteGraph) -> list[Any]:
    untracked = [t for t in remote_graph.rewritten if all(t is not i for i in remote_graph.inputs)]
    return list(RemoteAutogradNode.apply(remote_graph, *remote_graph.inputs, *untracked))  # type: ignore[no-untyped-call]


_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)
_UNREACHABLE = (
    "backward reached a tensor that was computed from parameters which only its worker "
    "has. Make their module a RemoteModule, run backward inside dev.run(), or detach it."
)


class CutOff(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensors: list[Tensor], reason: str, _: Tensor) -> tuple[Tensor, ...]:
        ctx.reason = reason
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(ctx.reason)


def cut_off(tensors: list[Tensor], reason: str = _UNREACHABLE) -> None:
    """Make backward through these an error, as a detached tensor would lose gradients quietly."""
    CutOff.apply(tensors, reason, _ANCHOR)  # type: ignore[no-untyped-call]
