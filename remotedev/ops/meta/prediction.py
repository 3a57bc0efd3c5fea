"""Predicts the metadata of an op's results, so that the client need not wait for them.

In order of preference: a rule, a rehearsal, meta or fake tensors. What these cannot predict, and
what they think is a mistake, is put to the worker, so every error is the device's own.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ... import internals
from ...protocol.internals import tree_map
from ...protocol.tensors import TensorMeta, has_parts, meta_of, set_lazy_bits, tensors_in
from ...tensors.targets import TYPE, Target
from .. import tables
from ..operators import Operator
from . import indexed_writes, meta_thread, pointwise, shape_rules, structured


class AskWorker(Exception):
    def __init__(self, *, learn: bool) -> None:
        self.learn = learn


@dataclass(slots=True)
class Output:
    """Stands for a tensor among predicted results."""

    meta: TensorMeta


def map_leaves(function: Callable[[Any], Any], results: Any) -> Any:
    if isinstance(results, (list, tuple)):
        mapped = [map_leaves(function, item) for item in results]
        return mapped if isinstance(results, list) else tuple(mapped)
    return function(results)


def leaves_of(results: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, results)
    return leaves


def outputs_of(results: Any) -> Any:
    return map_leaves(lambda x: Output(meta_of(x)) if torch.is_tensor(x) else x, results)


def predict(
    operator: Operator, target: Target, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, bool]:
    """The results, and whether they are beyond doubt on this worker. Or raises AskWorker."""
    tensors = tensors_in([args, list(kwargs.values())])
    is_plain = operator.is_pointwise and not (
        kwargs or operator.autocast or any(map(has_parts, tensors))
    )
    if is_plain and (meta := pointwise.recall(operator, args)):
        return Output(meta), True
    if operator.always_waits or kwargs.get("layout") not in (None, torch.strided):
        raise AskWorker(learn=False)
    learn = operator.learnable and not _has_data_dependent_shape(operator, args, kwargs)
    if any(map(has_parts, tensors)) or _has_doubtful_dtypes(operator, tensors):
        raise AskWorker(learn=learn)
    if _has_data_dependent_shape(operator, args, kwargs):
        raise AskWorker(learn=False)
    if _may_resize(operator, args) or indexed_writes.is_doubtful(operator, args):
        raise AskWorker(learn=learn)
    try:
        result, is_faked = _outputs(operator, target, args, kwargs)
    except internals.DATA_DEPENDENT:
        raise AskWorker(learn=False) from None
    except Exception:
        raise AskWorker(learn=learn) from None
    if is_plain and not is_faked and type(result) is Output:
        pointwise.remember(operator, args, result.meta)
    if "backward" in operator.base and type(mask := args[-1]) is list and type(result) is tuple:
        if len(mask) == len(result) and all(type(wanted) is bool for wanted in mask):
            result = tuple(x if wanted else None for x, wanted in zip(result, mask, strict=True))
    return result, _is_certain(operator, target, tensors, is_faked)


def _is_certain(
    operator: Operator, target: Target, tensors: list[torch.Tensor], is_faked: bool
) -> bool:
    if not operator.learnable or operator.is_factory:
        return True
    if operator.returned is not None and None not in operator.returned:
        return True  # It makes nothing.
    if operator.autocast:
        return False
    if not is_faked and operator.op is not None and torch.Tag.pointwise in operator.op.tags:
        return True
    if target.device.type != "cpu" or not target.has_our_torch:
        return False
    unusual = [x for x in tensors if not x.is_contiguous()]
    if any("batch_norm" in operator.base or _is_channels_last(x) for x in unusual):
        return False  # Each kernel has its own idea of when to keep such a layout.
    return not is_faked or bool(tables.FAKED_WELL_ON_CPU.match(operator.base))


def _is_channels_last(tensor: torch.Tensor) -> bool:
    return tensor.dim() in (4, 5) and tensor.stride(1) == 1 < tensor.size(1)


def _may_resize(operator: Operator, args: Sequence[Any]) -> bool:
    """Torch's kernels give a size to state that is passed to them empty, as observers' is."""
    state = [key for key in operator.written if key not in (operator.returned or ())]
    given = [args[key] for key in state if isinstance(key, int) and key < len(args)]
    return operator.op is not None and any(torch.is_tensor(x) and not x.numel() for x in given)


def _has_data_dependent_shape(operator: Operator, args: Sequence[Any], kwargs: Any) -> bool:
    if operator.base == "index":
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    if operator.base == "repeat_interleave":
        return kwargs.get("output_size") is None
    return operator.base == "_ctc_loss" or (
        operator.base in ("linspace", "logspace") and bool(tensors_in(args))
    )


def _has_doubtful_dtypes(operator: Operator, tensors: list[torch.Tensor]) -> bool:
    if not tables.CHECKING_DTYPES.match(operator.base):
        return False
    dtypes = [tensor.dtype for tensor in tensors]
    if operator.base.startswith(("nll_loss", "multi_margin", "multilabel_margin")):
        if dtypes.pop(1) != torch.int64:
            return True
    return len(set(dtypes)) > 1 or not dtypes[0].is_floating_point


def _outputs(
    operator: Operator, target: Target, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, bool]:
    """Also says whether it took fake tensors."""
    run = meta_thread.run if operator.is_large else meta_thread.run_brief  # A graph takes fakes.
    try:
        return run(lambda: outputs_of(_without_fakes(operator, target, args, kwargs))), False
    except structured.NotStructured:
        if _suits_meta(operator, args):
            with contextlib.suppress(Exception):  # Fake tensors have the last word.
                return meta_thread.run(
                    lambda: outputs_of(_on_meta(operator.op, args, kwargs))
                ), True
        # Fake convolutions ask the client's own cuDNN, which it may not have.
        kind = "cpu" if operator.base.startswith("convolution") else target.device.type
        return meta_thread.run(
            lambda: outputs_of(with_fakes(operator.op, kind, args, kwargs))
        ), True


def _without_fakes(
    operator: Operator, target: Target, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    if operator.op is None:
        if operator.predictor is None or (result := operator.predictor(args, kwargs)) is None:
            raise AskWorker(learn=operator.learnable)
        return result
    if operator.name in shape_rules.RULES:
        if (result := shape_rules.RULES[operator.name](*args, **kwargs)) is not None:
            return result
    if operator.base.startswith(("_foreach", "_fused", "_amp")) and not operator.returned:
        # Fake tensors would take a second over a large model, to find only that shapes match.
        lists = [[t.shape for t in tensors_in(arg)] for arg in args if type(arg) is list]
        matching = all(shapes in (lists[0], []) for shapes in lists)
        if not operator.is_out_variant and (matching or operator.base.startswith("_fused")):
            return None
    if operator.is_factory and operator.base:
        unseeded = {"generator": None} if "generator" in kwargs else {}
        return operator.op(*args, **kwargs | unseeded | {"device": "meta", "pin_memory": False})
    return structured.predict(operator, target, args, kwargs)


def _suits_meta(operator: Operator, args: Sequence[Any]) -> bool:
    if operator.is_out_variant or not tables.FAKED_WELL_ON_CPU.match(operator.base):
        return False
    if not operator.base.startswith("convolution"):
        return not operator.base.startswith("native_")  # Meta gives these norms CUDA's dtypes.
    # Only fake tensors know the layouts that a backend picks, and check the bias.
    _, weight, bias = args[:3]
    is_biased = operator.base == "convolution" and bias is not None
    fits = not is_biased or bias.shape == (weight.size(1) * args[8] if args[6] else len(weight),)
    return fits and all(x.is_contiguous() for x in tensors_in(args))


def _meta_like(tensor: torch.Tensor) -> torch.Tensor:
    dtype, shape, strides, conj, neg = meta_of(tensor)
    return set_lazy_bits(shape_rules.blank(shape, dtype, strides), conj, neg)


def _on_meta(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Quicker than fake tensors, which also take seconds to import the compiler."""

    def meta(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return list(map(meta, value))
        if isinstance(value, torch.device):
            return torch.device("meta")
        return _meta_like(value) if isinstance(value, torch.Tensor) else value

    return op(*meta(args), **{name: meta(value) for name, value in kwargs.items()})


@cache
def _fake_mode() -> Any:
    mode = internals.FakeTensorMode(allow_fallback_kernels=False)
    mode.cache_enabled = False  # Ours is bounded, and this one is not.
    return mode


def with_fakes(
    function: Callable[..., Any],
    device_type: str,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    made: list[torch.Tensor] | None = None,
) -> Any:
    """Call `function` on fake tensors of the worker's device type, which `made` collects."""
    device = torch.device("cuda:0" if device_type == "cuda" else "cpu")
    fakes = [] if made is None else made

    def fake(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            meta = _meta_like(value)
            fakes.append(internals.FakeTensor(mode, meta, value.device if value.is_cpu else device))
            return fakes[-1]
        if isinstance(value, torch.device) and value.type == TYPE.name:
            return device
        return None if isinstance(value, torch.Generator) else value

    with internals.quiet_fake_tensors():
        mode = _fake_mode()
        args, kwargs = tree_map(fake, (list(args), kwargs))
        before = list(map(meta_of, fakes))
        with mode:
            result = function(*args, **kwargs)
    if list(map(meta_of, fakes)) != before:
        raise ValueError("the op resizes an argument, which only the worker can do")
    return result
