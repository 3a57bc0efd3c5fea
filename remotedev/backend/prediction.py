"""Predicts the metadata of an op's results, so that the client need not wait for them.

In order of preference: a rule, a rehearsal, fake tensors. Whatever these cannot predict, and
whatever they think is a mistake, is put to the worker, so every error is the device's own.
"""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from ..protocol.internals import tree_map
from ..protocol.tensors import has_parts, layout_of, set_lazy_bits
from . import internals, op_tables, rehearsal, shape_rules
from .operators import Operator
from .targets import TYPE, Target

_fake_lock = threading.RLock()


class AskWorker(Exception):
    def __init__(self, *, learn: bool) -> None:
        self.learn = learn


def tensors_in(values: Any) -> list[torch.Tensor]:
    if isinstance(values, (list, tuple)):
        return [tensor for value in values for tensor in tensors_in(value)]
    return [values] if isinstance(values, torch.Tensor) else []


def predict(operator: Operator, target: Target, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Results shaped like the op's, whose tensors have only metadata. Or raises AskWorker."""
    tensors = tensors_in([args, list(kwargs.values())])
    if operator.always_waits or kwargs.get("layout") not in (None, torch.strided):
        raise AskWorker(learn=False)
    learn = operator.learnable and not _has_data_dependent_shape(operator, args, kwargs)
    if any(map(has_parts, tensors)) or _has_doubtful_dtypes(operator, tensors):
        raise AskWorker(learn=learn)
    if _has_data_dependent_shape(operator, args, kwargs):
        raise AskWorker(learn=False)
    try:
        with internals.plain_dispatch():
            result = _predict(operator, target, args, kwargs, tensors)
    except internals.DATA_DEPENDENT:
        raise AskWorker(learn=False) from None
    except Exception:
        raise AskWorker(learn=learn) from None
    if "backward" in operator.base and type(mask := args[-1]) is list and type(result) is tuple:
        if len(mask) == len(result) and all(type(wanted) is bool for wanted in mask):
            return tuple(
                item if wanted else None for item, wanted in zip(result, mask, strict=True)
            )
    return result


def _has_data_dependent_shape(operator: Operator, args: Sequence[Any], kwargs: Any) -> bool:
    if operator.base == "index":
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    if operator.base == "repeat_interleave":
        return kwargs.get("output_size") is None
    return operator.base == "_ctc_loss" or (
        operator.base in ("linspace", "logspace") and bool(tensors_in(args))
    )


def _has_doubtful_dtypes(operator: Operator, tensors: list[torch.Tensor]) -> bool:
    if not op_tables.CHECKING_DTYPES.match(operator.base):
        return False
    dtypes = [tensor.dtype for tensor in tensors]
    if operator.base.startswith(("nll_loss", "multi_margin", "multilabel_margin")):
        if dtypes.pop(1) != torch.int64:
            return True
    return len(set(dtypes)) > 1 or not dtypes[0].is_floating_point


def _predict(
    operator: Operator,
    target: Target,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    tensors: list[torch.Tensor],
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
    if not tensors and "device" in kwargs and operator.base:
        unseeded = {"generator": None} if "generator" in kwargs else {}
        return operator.op(*args, **kwargs | unseeded | {"device": "meta", "pin_memory": False})
    try:
        return rehearsal.rehearse(operator, target, args, kwargs)
    except rehearsal.Unrehearsable:
        pass
    on_cuda = target.device.type == "cuda"
    if on_cuda and operator.base == "convolution":
        return shape_rules.cudnn_layout(with_fakes(operator.op, "cpu", args, kwargs), *args[:2])
    if on_cuda and operator.base == "convolution_backward":
        results = with_fakes(operator.op, "cpu", args, kwargs)
        return tuple(shape_rules.cudnn_layout(result, *args[1:3]) for result in results)
    return with_fakes(operator.op, target.device.type, args, kwargs)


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
            dtype, shape, strides, conj, neg = layout_of(value)
            meta = set_lazy_bits(shape_rules.blank(shape, dtype, strides), conj, neg)
            fakes.append(internals.FakeTensor(mode, meta, value.device if value.is_cpu else device))
            return fakes[-1]
        if isinstance(value, torch.device) and value.type == TYPE:
            return device
        return None if isinstance(value, torch.Generator) else value

    with _fake_lock, internals.quiet_fake_tensors():
        mode = _fake_mode()
        args, kwargs = tree_map(fake, (list(args), kwargs))
        before = list(map(layout_of, fakes))
        with mode:
            result = function(*args, **kwargs)
    if list(map(layout_of, fakes)) != before:
        raise ValueError("the op resizes an argument, which only the worker can do")
    return result
