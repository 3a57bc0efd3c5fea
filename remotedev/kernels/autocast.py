"""Autocast with the policy of the worker's device type.

No list of ops is kept here. Each op is called once on probes that claim to be on that device
type, to see what torch's own autocast kernel turns the call into.
"""

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import internals
from ..native.choice import compiled
from ..ops.meta import meta_thread
from ..protocol.internals import aten
from ..protocol.names import OpName, find_op
from ..protocol.trees import map_tensors, tensors_in
from ..tensors import targets
from ..tensors.targets import TYPE
from . import custom_ops

_KEY = internals.Key.AutocastPrivateUse1
_OUR_KEY, _LATER_KEYS = internals.KeySet(_KEY), internals.keys_after(_KEY)


class _Policy(NamedTuple):
    op: Any
    dtypes: list[torch.dtype]  # For each tensor argument, in order.
    more_args: tuple[Any, ...]  # With `more_kwargs`: an output dtype that autocast adds.
    more_kwargs: dict[str, Any]


class _Reached(Exception):
    """Carries the call that came out of autocast."""


class _Probe(Tensor):
    __torch_function__ = internals.no_torch_function
    position: int
    claimed: torch.device

    @staticmethod
    def of(position: int, dtype: torch.dtype, device: torch.device) -> "_Probe":
        blank = torch.empty((1,), dtype=dtype, device="meta")
        options = {"dispatch_device": True, "device_for_backend_keys": device}
        probe: _Probe = internals.make_subclass(_Probe, blank, False, **options)
        probe.position, probe.claimed = position, device
        return probe

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.prim.device.default:
            return args[0].claimed
        if op is aten.to.dtype:
            return cls.of(args[0].position, args[1], args[0].claimed)
        raise _Reached(op, args, kwargs or {})


def _find_policy(op: Any, args: Any, kwargs: Any, kind: str, dtype: torch.dtype) -> _Policy:
    dtypes: list[torch.dtype] = []

    def stand_in(tensor: Tensor) -> Tensor:
        dtypes.append(tensor.dtype)
        device = torch.device(kind if tensor.device.type == TYPE.name else "meta")
        return _Probe.of(len(dtypes) - 1, tensor.dtype, device)

    with torch.inference_mode():
        args, kwargs = map_tensors(stand_in, (args, kwargs))
        try:
            torch.set_autocast_dtype(kind, dtype)
            torch.set_autocast_enabled(kind, True)
            op(*args, **kwargs)
        except _Reached as reached:
            op, new_args, new_kwargs = reached.args
        finally:
            torch.set_autocast_enabled(kind, False)
    for probe in tensors_in([new_args, list(new_kwargs.values())]):
        if isinstance(probe, _Probe):
            dtypes[probe.position] = probe.dtype
    added = {name: value for name, value in new_kwargs.items() if name not in kwargs}
    return _Policy(op, dtypes, tuple(new_args[len(args) :]), added)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.weights: dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]] = {}


_thread = _ThreadState()
_policies: dict[Any, _Policy] = {}


def clear_cache() -> None:
    _thread.weights.clear()


def _cast(tensor: Tensor, dtype: torch.dtype, low: torch.dtype) -> Tensor:
    """As torch does, cast a weight once for a whole autocast region."""
    if tensor.dtype == dtype:
        return tensor
    is_weight = tensor.dtype == torch.float32 and tensor.requires_grad and tensor.is_leaf
    is_plain = type(tensor) in (torch.nn.Parameter, Tensor) and not internals.is_view(tensor)
    is_cached = torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
    if not (dtype == low and is_weight and is_plain and is_cached):
        return tensor.to(dtype)
    key = id(tensor), dtype
    if key not in _thread.weights:  # A later use may want gradients, even if this one does not.
        _thread.weights[key] = tensor, internals.with_grad_mode(True, tensor.to, dtype)
    return _thread.weights[key][1]


def kernel_for(name: str) -> Callable[..., Any]:
    native = compiled()
    kinds = [
        kind for kind in ("cpu", "cuda") if internals.has_kernel(name, f"Autocast{kind.upper()}")
    ]

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in([args, list(kwargs.values())])
        devices = [tensor.device for tensor in tensors]
        remote = next((device.index for device in devices if device.type == TYPE.name), None)
        kind = "cpu" if targets.resolve(remote).device.type == "cpu" else "cuda"
        if kind not in kinds:  # Autocast stays on for the ops that this one is made of.
            if native and native.cache_casts(name, []):
                return internals.call_kernel(find_op(name), _KEY, *args, **kwargs)
            return find_op(name).redispatch(keys & _LATER_KEYS, *args, **kwargs)
        dtype = torch.get_autocast_dtype(TYPE.name)
        key = name, kind, dtype, *map(type, args), *kwargs, *devices, *[t.dtype for t in tensors]
        policy = _policies.get(key)
        if policy is None:
            if len(_policies) > 4096:
                _policies.clear()
            policy = meta_thread.run(
                partial(_find_policy, find_op(name), args, kwargs, kind, dtype)
            )
            _policies[key] = policy
        only_casts = policy.op is find_op(name) and not (policy.more_args or policy.more_kwargs)
        if native and only_casts and native.cache_casts(name, policy.dtypes):
            return internals.call_kernel(policy.op, _KEY, *args, **kwargs)  # It is a hit now.
        with internals.ExcludeKeys(_OUR_KEY):
            dtypes = iter(policy.dtypes)
            args, kwargs = map_tensors(
                lambda tensor: _cast(tensor, next(dtypes), dtype), (args, kwargs)
            )
            return policy.op(*args, *policy.more_args, **kwargs, **policy.more_kwargs)

    return kernel


def default_dtype() -> torch.dtype:
    """What torch picks for the current device's type."""
    return torch.bfloat16 if targets.resolve().device.type == "cpu" else torch.float16


_libraries: dict[str, torch.library.Library] = {}
_modules_seen = 0


def cover_new_libraries() -> None:
    """Give us an autocast kernel for each op that has one for CUDA or the CPU."""
    global _modules_seen
    if torch.compiler.is_compiling() or _modules_seen == len(sys.modules):
        return
    _modules_seen = len(sys.modules)
    listed = (
        name for kind in ("CPU", "CUDA") for name in internals.ops_with_kernel(f"Autocast{kind}")
    )
    for name in set(listed) - set(internals.ops_with_kernel(_KEY.name)):
        namespace = OpName.of(name).namespace
        if namespace not in _libraries:
            _libraries[namespace] = torch.library.Library(namespace, "IMPL")
        kernel = (kernel_for if namespace == "aten" else custom_ops.autocasting)(name)
        native = compiled() if namespace == "aten" else None
        key = native.register_autocast_fast_path(name) if native else _KEY.name
        internals.install_kernel(_libraries[namespace], name, key, kernel, True)
