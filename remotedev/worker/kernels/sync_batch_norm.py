"""The five ops of `SyncBatchNorm`, which torch has only for GPUs, for a CPU that stands in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...protocol.names import find_op


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _others(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.dim() - 2))


def batch_norm_stats(x: Tensor, eps: float) -> Any:
    variance, mean = torch.var_mean(_wide(x), _others(x), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    _: Tensor, means: Tensor, invstds: Tensor, *rest: Any
) -> Any:
    running_mean, running_var, momentum, eps, counts = rest
    counts = counts.to(means.dtype).view(-1, 1)
    shares, total = counts / counts.sum(), counts.sum()
    mean = (means * shares).sum(0)
    spreads = invstds.pow(-2) - eps + (means - mean).square()
    variance = torch.where(counts > 0, spreads * shares, 0).sum(0)
    for running, value in (running_mean, mean), (running_var, variance * total / (total - 1)):
        if running is not None:
            running.lerp_(value.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, invstd: Tensor, _: float
) -> Any:
    scale = invstd if weight is None else invstd * weight
    result = (x - _by_channel(mean, x)) * _by_channel(scale, x)
    return (result if bias is None else result + _by_channel(bias, x)).to(x.dtype)


def batch_norm_backward_reduce(
    gradient: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, *rest: Any
) -> Any:
    weight, *wanted = rest
    dtype = mean.dtype if weight is None else weight.dtype
    total = _wide(gradient).sum(_others(x))
    moment = (gradient * (x - _by_channel(mean, x))).sum(_others(x))
    results = total, moment, (moment * invstd).to(dtype), total.to(dtype, copy=True)
    return tuple(x if keep else None for x, keep in zip(results, [wanted[0], *wanted], strict=True))


def batch_norm_backward_elemt(
    gradient: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, *rest: Any
) -> Any:
    weight, total, moment, counts = rest
    slope = _by_channel(invstd.square() * moment / counts.sum(), x)
    centred = gradient - _by_channel(total / counts.sum(), x) - (x - _by_channel(mean, x)) * slope
    return (centred * _by_channel(invstd if weight is None else invstd * weight, x)).to(x.dtype)


def _on_cpu_only(formula: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *rest: (formula if x.is_cpu else find_op(formula.__name__))(x, *rest)


KERNELS = {
    f"aten::{name}": _on_cpu_only(formula)
    for name, formula in list(globals().items())
    if name.startswith("batch_norm_")
}
