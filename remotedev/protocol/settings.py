"""Torch's global switches that change results. The worker follows what the client changes."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.backends import mha, opt_einsum

from .internals import einsum_flags, flag, get_precision, set_precision


class Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    default: Any


def _precisions(default: str, *scopes: str) -> dict[str, Setting]:
    return {
        scope: Setting(
            partial(get_precision, *scope.split()), partial(set_precision, *scope.split()), default
        )
        for scope in scopes
    }


def _reduction(name: str) -> Setting:
    getter, setter = flag(name)
    return Setting(getter, lambda value: setter(*value), (True, True))


def _einsum(name: str, default: Any) -> Setting:
    # Not its properties, which refuse some orders of assignment.
    return Setting(
        partial(einsum_flags.get, name), partial(einsum_flags.__setitem__, name), default
    )


def _library(name: str) -> Setting:
    getter, setter = flag(name)
    first = getter()
    return Setting(lambda: int(getter()), lambda code: setter(type(first)(code)), int(first))


def _flushes_denormals() -> bool:
    return sys.float_info.min * 0.5 == 0  # Torch has no getter.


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


_HAS_OPT_EINSUM = opt_einsum.is_available()
get_determinism = flag("deterministic_algorithms")[0]
get_warn_only = flag("deterministic_algorithms_warn_only", "deterministic_algorithms")[0]

# Each op checks only the groups that it depends on. Later settings refine earlier ones.
GROUPS: dict[str, dict[str, Setting]] = {
    "basic": {
        "default dtype": Setting(torch.get_default_dtype, torch.set_default_dtype, torch.float32),
        "deterministic": Setting(get_determinism, lambda on: _set_determinism(mode=on), False),
        "warn only": Setting(get_warn_only, _set_determinism, False),
        "flush denormal": Setting(_flushes_denormals, torch.set_flush_denormal, False),
    },
    "along with the others": {
        "cpu fp16 reduction": Setting(*flag("cpu_allow_fp16_reduced_precision_reduction"), False),
        "linalg library": _library("linalg_preferred_backend"),
        "quantized engine": Setting(*flag("qengine"), flag("qengine")[0]()),
        "fill empty": Setting(*flag("deterministic_fill_uninitialized_memory"), True),
        "matmul precision": Setting(
            _get_matmul_precision, torch.set_float32_matmul_precision, "highest"
        ),
        "cudnn tf32": Setting(_get_cudnn_tf32, flag("cudnn_allow_tf32")[1], True),
    },
    "matmul": {
        **_precisions("none", "cuda matmul", "mkldnn matmul"),
        "fp16 reduction": _reduction("cublas_allow_fp16_reduced_precision_reduction"),
        "bf16 reduction": _reduction("cublas_allow_bf16_reduced_precision_reduction"),
        "fp16 accumulation": Setting(*flag("cublas_allow_fp16_accumulation"), False),
        "mkldnn": Setting(*flag("mkldnn_enabled"), True),
    },
    "convolution": {
        **_precisions("tf32", "cuda conv", "cuda rnn"),
        **_precisions("none", "mkldnn conv", "mkldnn rnn"),
        "cudnn": Setting(*flag("cudnn_enabled"), True),
        "cudnn benchmark": Setting(*flag("cudnn_benchmark"), False),
        "cudnn deterministic": Setting(*flag("cudnn_deterministic"), False),
        "mkldnn deterministic": Setting(*flag("mkldnn_deterministic"), False),
        "nnpack": Setting(*flag("nnpack_enabled"), True),
    },
    "attention": {
        "flash": Setting(*flag("flash_sdp_enabled", "sdp_use_flash"), True),
        "efficient": Setting(*flag("mem_efficient_sdp_enabled", "sdp_use_mem_efficient"), True),
        "math": Setting(*flag("math_sdp_enabled", "sdp_use_math"), True),
        "cudnn attention": Setting(*flag("cudnn_sdp_enabled", "sdp_use_cudnn"), True),
        "math reduction": Setting(*flag("math_sdp_allow_fp16_bf16_reduction"), False),
        "attention order": Setting(*flag("sdp_priority_order"), [1, 2, 0, 3, 4]),
    },
    # Torch's Python code reads these, so they matter only to Python that runs on a worker.
    "python": {
        "mha fast path": Setting(mha.get_fastpath_enabled, mha.set_fastpath_enabled, True),
        "opt_einsum": _einsum("enabled", _HAS_OPT_EINSUM),
        "opt_einsum strategy": _einsum("strategy", "auto" if _HAS_OPT_EINSUM else None),
    },
}
_ALL = {name: setting for group in GROUPS.values() for name, setting in group.items()}
# Torch sets this itself, for the GPU that it finds, at the first attention.
_SET_BY_TORCH = "attention order"


def _read() -> dict[str, Any]:
    return {name: setting.get() for name, setting in _ALL.items()}


def changed() -> dict[str, Any]:
    """Those that are not as torch starts with them."""
    return {name: value for name, value in _read().items() if value != _ALL[name].default}


def _apply(values: dict[str, Any]) -> None:
    for name, setting in _ALL.items():
        if values.get(name) is not None and setting.get() != values[name]:
            setting.set(values[name])


class Follower:
    """A worker's settings: its own, except for those that the client has changed."""

    def __init__(self) -> None:
        self._own: dict[str, Any] = {}
        self._changed: dict[str, Any] = {}
        self.follow({})

    def follow(self, changed: dict[str, Any]) -> None:
        self._own |= {name: value for name, value in _read().items() if name not in self._changed}
        self._changed = changed
        _apply(self._own | changed)
        self._expected = _read()
        if _SET_BY_TORCH not in changed:
            del self._expected[_SET_BY_TORCH]
        self._getters = [_ALL[name].get for name in self._expected]

    def restore(self) -> None:
        """Undo what a call did to them, since the client predicts results from its own."""
        if [getter() for getter in self._getters] != list(self._expected.values()):
            _apply(self._expected)
