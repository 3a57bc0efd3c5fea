"""Predicts the metadata of an op's results, so that the client need not wait for them.

`_QUICK` and `_FAKING` list the predictors in order of preference. What these cannot predict, and
what they think is a mistake, is put to the worker, so every error is the device's own.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from ... import internals
from ...protocol.tensors import TensorMeta, has_parts, meta_of, set_lazy_bits
from ...protocol.trees import map_leaves, map_tensors, tensors_in
from ...tensors.targets import TYPE, Target
from .. import tables
from ..operators import Operator
from . import decoding, indexed_writes, meta_thread, pointwise, shape_rules, structured
from .silence import silenced


class AskWorker(Exception):
    def __init__(self, *, learn: bool) -> None:
        self.learn = learn


@dataclass(slots=True)
class Output:
    """Stands for a tensor among predicted results."""

    meta: TensorMeta


def outputs_of(results: Any) -> Any:
    return map_tensors(lambda tensor: Output(meta_of(tensor)), results)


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
    if (
        _may_resize(operator, args)
        or _writes_twice(operator, args, kwargs)
        or indexed_writes.is_doubtful(operator, args)
    ):
        raise AskWorker(learn=learn)
    result: Any
    try:
        in_full = partial(_outputs, _Call(operator, target, args, kwargs))
        if operator.name == "aten::cat" and (meta := decoding.concatenated(*args)):
            result, is_faked = Output(meta), False
        else:
            result, is_faked = decoding.attention(operator.name, target, args, kwargs, in_full)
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


def _writes_twice(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Most kernels refuse to write an expanded tensor, but their meta kernels do not."""
    x = args[0] if operator.written[:1] == (0,) else kwargs.get("out")
    if operator.op is None or not isinstance(x, torch.Tensor):
        return False
    return any(size > 1 and not stride for size, stride in zip(x.shape, x.stride(), strict=True))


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


class _Call(NamedTuple):
    operator: Operator
    target: Target
    args: Sequence[Any]
    kwargs: dict[str, Any]


def _outputs(call: _Call) -> tuple[Any, bool]:
    """Also says whether it took meta or fake tensors."""
    run = meta_thread.run if call.operator.is_large else meta_thread.run_brief  # A graph is slow.
    if (result := run(partial(_first_of, _QUICK, call))) is not NotImplemented:
        return result, False
    return meta_thread.run(partial(_first_of, _FAKING, call)), True


def _first_of(predictors: list[Callable[..., Any]], call: _Call) -> Any:
    """A predictor returns NotImplemented for a call that it does not cover."""
    for predictor in predictors:
        if (result := predictor(*call)) is not NotImplemented:
            return outputs_of(result)
    return NotImplemented


def _by_own_predictor(operator: Operator, _: Target, args: Any, kwargs: Any) -> Any:
    if operator.op is not None:
        return NotImplemented
    if operator.predictor is None or (result := operator.predictor(args, kwargs)) is None:
        raise AskWorker(learn=operator.learnable)
    return result


def _by_rule(operator: Operator, _: Target, args: Any, kwargs: Any) -> Any:
    rule = shape_rules.RULES.get(operator.name)
    return NotImplemented if not rule or (result := rule(*args, **kwargs)) is None else result


def _in_place_on_lists(operator: Operator, _: Target, args: Any, kwargs: Any) -> Any:
    """Fake tensors would take a second over a large model, to find only that shapes match."""
    if not operator.base.startswith(("_foreach", "_fused", "_amp")) or operator.returned:
        return NotImplemented
    lists = [[t.shape for t in tensors_in(arg)] for arg in args if type(arg) is list]
    fits = operator.base.startswith("_fused") or all(each in (lists[0], []) for each in lists)
    return None if fits and not operator.is_out_variant else NotImplemented


def _as_factory(operator: Operator, _: Target, args: Any, kwargs: Any) -> Any:
    if not (operator.is_factory and operator.base):
        return NotImplemented
    unseeded = {"generator": None} if "generator" in kwargs else {}
    return operator.op(*args, **kwargs | unseeded | {"device": "meta", "pin_memory": False})


def _as_structured(*call: Any) -> Any:
    with contextlib.suppress(structured.NotStructured):
        return structured.predict(*call)
    return NotImplemented


def _with_meta_tensors(operator: Operator, _: Target, args: Any, kwargs: Any) -> Any:
    with contextlib.suppress(Exception):  # Fake tensors have the last word.
        if _suits_meta(operator, args):
            return _on_meta(operator.op, args, kwargs)
    return NotImplemented


def _with_fake_tensors(operator: Operator, target: Target, args: Any, kwargs: Any) -> Any:
    # Fake convolutions ask the client's own cuDNN, which it may not have.
    kind = "cpu" if operator.base.startswith("convolution") else target.device.type
    # On a local device a library's fake kernel would never run, so its warnings mean nothing.
    with contextlib.nullcontext() if operator.base else silenced():
        return with_fakes(operator.op, kind, args, kwargs)


_QUICK: list[Callable[..., Any]] = [
    _by_own_predictor,
    _by_rule,
    _in_place_on_lists,
    _as_factory,
    _as_structured,
]
_FAKING: list[Callable[..., Any]] = [_with_meta_tensors, _with_fake_tensors]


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
        if isinstance(value, torch.device):
            return torch.device("meta")
        return _meta_like(value) if isinstance(value, torch.Tensor) else value

    return op(*map_leaves(meta, args), **map_leaves(meta, kwargs))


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
        args, kwargs = map_leaves(fake, (args, kwargs))
        before = list(map(meta_of, fakes))
        with mode:
            result = function(*args, **kwargs)
    if list(map(meta_of, fakes)) != before:
        raise ValueError("the op resizes an argument, which only the worker can do")
    return result
