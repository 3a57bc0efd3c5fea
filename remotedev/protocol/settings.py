"""Torch's global switches that change results. The worker's follow the client's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .internals import flag, get_precision, set_precision

Setting = tuple[Callable[[], Any], Callable[[Any], object]]


def _precisions(*scopes: str) -> dict[str, Setting]:
    return {
        scope: (partial(get_precision, *scope.split()), partial(set_precision, *scope.split()))
        for scope in scopes
    }


def _reduction(name: str) -> Setting:
    getter, setter = flag(name)
    return getter, lambda value: setter(*value) if isinstance(value, tuple) else setter(value)


def _set_determinism(warn_only: bool | None = None, mode: bool | None = None) -> None:
    # torch.use_deterministic_algorithms would import the compiler, which takes seconds.
    get_mode, set_both = flag("deterministic_algorithms")
    if warn_only is None:
        warn_only = get_warn_only()
    set_both(get_mode() if mode is None else mode, warn_only=warn_only)


def _get_matmul_precision() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # The program uses the per-backend settings, which travel too.
        return None


def _get_cudnn_tf32() -> bool | None:
    try:
        return bool(torch.backends.cudnn.allow_tf32)
    except RuntimeError:  # As above.
        return None


get_determinism = flag("deterministic_algorithms")[0]
get_warn_only = flag("deterministic_algorithms_warn_only", "deterministic_algorithms")[0]

# Each op checks only the groups that it depends on. Later settings refine earlier ones.
GROUPS: dict[str, dict[str, Setting]] = {
    "basic": {
        "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "deterministic": (get_determinism, lambda mode: _set_determinism(mode=mode)),
        "warn only": (get_warn_only, _set_determinism),
    },
    "along with the others": {
        "fill empty": flag("deterministic_fill_uninitialized_memory"),
        "matmul precision": (_get_matmul_precision, torch.set_float32_matmul_precision),
        "cudnn tf32": (_get_cudnn_tf32, flag("cudnn_allow_tf32")[1]),
    },
    "matmul": {
        **_precisions("cuda matmul", "mkldnn matmul"),
        "fp16 reduction": _reduction("cublas_allow_fp16_reduced_precision_reduction"),
        "bf16 reduction": _reduction("cublas_allow_bf16_reduced_precision_reduction"),
        "fp16 accumulation": flag("cublas_allow_fp16_accumulation"),
        "mkldnn": flag("mkldnn_enabled"),
    },
    "convolution": {
        **_precisions("cuda conv", "cuda rnn", "mkldnn conv", "mkldnn rnn"),
        "cudnn": flag("cudnn_enabled"),
        "cudnn benchmark": flag("cudnn_benchmark"),
        "cudnn deterministic": flag("cudnn_deterministic"),
        "mkldnn deterministic": flag("mkldnn_deterministic"),
    },
    "attention": {
        "flash": flag("flash_sdp_enabled", "sdp_use_flash"),
        "efficient": flag("mem_efficient_sdp_enabled", "sdp_use_mem_efficient"),
        "math": flag("math_sdp_enabled", "sdp_use_math"),
        "cudnn attention": flag("cudnn_sdp_enabled", "sdp_use_cudnn"),
        "math reduction": flag("math_sdp_allow_fp16_bf16_reduction"),
        "attention order": flag("sdp_priority_order"),
    },
}
_ALL = {name: setting for group in GROUPS.values() for name, setting in group.items()}
_GETTERS = [getter for getter, _ in _ALL.values()]


def read() -> list[Any]:
    return [getter() for getter in _GETTERS]


def apply(values: list[Any]) -> None:
    for (getter, setter), value in zip(_ALL.values(), values, strict=True):
        if value is not None and getter() != value:
            setter(value)
