"""`scaled_dot_product_attention`: the worker picks its fused kernel, and the client streams it."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from .. import internals
from ..ops import settings
from ..ops.redirects import call
from ..protocol.internals import aten, torch_version
from ..tensors import targets
from ..tensors.targets import Target
from ..wire.messages import ChooseAttention
from . import composites

NAME = "scaled_dot_product_attention"
_choices: dict[Any, int] = {}


def _coarse(tensor: Tensor | None, is_mask: bool = False) -> Any:
    """What a choice depends on. Exact lengths are left out: they change with every token."""
    if tensor is None:
        return None
    shape = list(map(_hint, tensor.shape))
    for dim in range(-min(len(shape), 2), 0 if is_mask else -1):
        shape[dim] = min(shape[dim], 2) if shape[dim] % 64 else -min(shape[dim], 64)
    return tuple(shape), _hint(tensor.stride(-1)) == 1, tensor.dtype, tensor.requires_grad


def _hint(size: Any) -> int:
    """A symbolic size's present value, without tying the compiled graph to it."""
    return size if isinstance(size, int) else int(size.node.hint)


def _choose(target: Target, tensors: list[Any], *options: Any, **named: Any) -> int:
    settings.follow_all()
    switches = settings.state.version
    query, key, value, mask = tensors
    square = _hint(query.size(-2)) == _hint(key.size(-2))
    coarse = *map(_coarse, (query, key, value)), _coarse(mask, is_mask=True), square
    question = target, coarse, options, named["enable_gqa"], torch.is_grad_enabled(), switches
    if question not in _choices:
        described = [
            None
            if t is None
            else (
                list(map(_hint, t.shape)),
                list(map(_hint, t.stride())),
                t.dtype,
                t.requires_grad and torch.is_grad_enabled(),
            )
            for t in tensors
        ]
        if len(_choices) > 1024:
            _choices.clear()
        request = ChooseAttention(str(target.device), described, options, named)
        _choices[question] = target.session.ask(request)
    return _choices[question]


def can_use(backend: SDPBackend, params: Any, debug: bool = False) -> bool:
    """As `torch.backends.cuda.can_use_flash_attention` and its kin."""
    parts = query, key, value, mask = [params.query, params.key, params.value, params.attn_mask]
    if not _can_be_fused(query, key, value, mask, params.is_causal):
        return False
    if query.is_cpu or (target := targets.resolve(query.device)).device.type == "cpu":
        return False  # The caller would go on to call an op that only a GPU has.
    with sdpa_kernel([backend, SDPBackend.MATH]):
        options = params.dropout, params.is_causal
        return bool(_choose(target, parts, *options, enable_gqa=params.enable_gqa) == backend.value)


def _is_fused_as_a_batch_of_one(*parts: Tensor) -> bool:
    """Torch does that with unbatched inputs from 2.14 on."""
    unbatched = all(t.dim() == 3 and not t.is_nested for t in parts)
    return unbatched and torch_version() >= (2, 14)


def _can_be_fused(query: Tensor, key: Tensor, value: Tensor, mask: Any, is_causal: bool) -> bool:
    """Torch's own decomposition handles everything else, mistakes included."""
    parts = query, key, value
    if any(t.is_nested or t.dim() != 4 or t.device != query.device for t in parts):
        return False
    if any(t.dtype != query.dtype for t in parts) or key.size(-2) != value.size(-2):
        return False
    if mask is None:
        return not internals.in_forward_ad()
    fits = mask.dtype in (torch.bool, torch.float32, query.dtype) and mask.device == query.device
    return fits and mask.dim() >= 2 and not is_causal and not internals.in_forward_ad()


def _unfused(*given: Any, **named: Any) -> Any:
    query, key, value, mask, dropout, is_causal = given
    allowed = (None, torch.bool, torch.float32, query.dtype)
    is_valid = query.dtype == key.dtype == value.dtype and getattr(mask, "dtype", None) in allowed
    if not (targets.TYPE.is_cuda and is_valid):  # For CUDA, torch would ask this machine's GPU.
        return composites.decomposed(NAME, *given, **named)
    if mask is not None and mask.dtype == torch.bool:
        mask = _additive(mask, -math.inf, query.dtype)
    return call(internals.math_attention, query, key, value, mask, dropout, is_causal, **named)


def _additive(mask: Tensor, blocked: float, dtype: torch.dtype) -> Any:
    filler = call(aten.scalar_tensor.default, blocked, dtype=dtype, device=mask.device)
    return call(aten.where.ScalarSelf, mask, 0.0, filler)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    given = query, key, value, mask, dropout, is_causal
    named: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    if _is_fused_as_a_batch_of_one(query, key, value):
        while mask is not None and mask.dim() < 4:
            mask = call(aten.unsqueeze.default, mask, 0)
        query, key, value = (call(aten.unsqueeze.default, t, 0) for t in (query, key, value))
        batch = attention(query, key, value, mask, dropout, is_causal, **named)
        return call(aten.squeeze.dim, batch, 0)
    if not _can_be_fused(query, key, value, mask, is_causal):
        return _unfused(*given, **named)
    target = targets.resolve(query.device.index)
    if target.device.type not in ("cpu", "cuda"):
        return composites.run_composite(NAME, *given, **named)
    if targets.TYPE.is_cuda and target.device.type == "cpu" and not cuda.math_sdp_enabled():
        return _unfused(*given, **named)  # The script insists on a kernel that only a GPU has.
    choice = _choose(target, [query, key, value, mask], dropout, is_causal, **named)
    return stream(choice, target.device.type, *given, **named)


def stream(
    choice: int, device_type: str, *given: Any, scale: float | None, enable_gqa: bool
) -> Any:
    """Do what torch does once it has chosen a kernel."""
    query, key, value, mask, dropout, is_causal = given
    if choice == SDPBackend.MATH.value:
        return _unfused(*given, scale=scale, enable_gqa=enable_gqa)
    if mask is not None and mask.dtype == torch.bool:
        # cuDNN turns a row of infinities into NaN, so torch gives it the lowest float16.
        blocked = -65504.0 if choice == SDPBackend.CUDNN_ATTENTION.value else -math.inf
        mask = _additive(mask, blocked, query.dtype)
    if device_type == "cpu":
        options = {"attn_mask": mask, "scale": scale}
        return call(internals.flash_on_cpu, query, key, value, dropout, is_causal, **options)
    trains = torch.is_grad_enabled() and any(t.requires_grad for t in (query, key, value))
    if choice == SDPBackend.CUDNN_ATTENTION.value:
        arguments = query, key, value, mask, trains, dropout, is_causal
        return call(internals.cudnn_attention, *arguments, scale=scale)
    if choice == SDPBackend.EFFICIENT_ATTENTION.value:
        if mask is not None:
            trains = trains or (torch.is_grad_enabled() and mask.requires_grad)
            mask = call(aten.expand.default, _aligned(mask), [*query.shape[:3], key.size(2)])
        arguments = query, key, value, mask, trains, dropout, is_causal
        return call(internals.efficient_attention, *arguments, scale=scale)
    width = query.size(-1)
    padded = [_padded(t) if width % 8 else t for t in (query, key, value)]
    scale = 1 / math.sqrt(width) if scale is None else scale
    flash = call(internals.flash_attention, *padded, dropout, is_causal, scale=scale)
    return call(aten.slice.Tensor, flash, -1, 0, width) if width % 8 else flash


def _padded(tensor: Tensor) -> Any:
    return call(aten.pad.default, tensor, [0, 8 - tensor.size(-1) % 8])


def _aligned(mask: Tensor) -> Any:
    """The memory-efficient kernel reads a mask's rows eight elements at a time."""
    *outer, inner = mask.stride()
    if inner == 1 and all(isinstance(step, int) and step % 8 == 0 for step in outer):
        return mask
    return call(aten.slice.Tensor, _padded(mask), -1, 0, mask.size(-1))
