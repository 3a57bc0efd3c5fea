"""Kernels that once trusted their callers for a layout. A client with a newer torch gives any."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...protocol.internals import torch_version
from ...protocol.names import find_op
from ...protocol.templates import Slot, Template
from ...protocol.tensors import CHANNELS_LAST


def _for_group_norm(tensor: Tensor, x: Tensor) -> Tensor:
    last = CHANNELS_LAST.get(x.dim()) if x.is_cpu and tensor.dim() == x.dim() else None
    keeps_last = last and x.is_contiguous(memory_format=last) and not x.is_contiguous()
    return tensor.contiguous(memory_format=last) if last and keeps_last else tensor.contiguous()


def _for_attention(tensor: Tensor, _: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


# The version from which each checks for itself, what it needed, and the position of its input.
_KERNELS = {
    "aten::native_group_norm": ((2, 14), _for_group_norm, 0),
    "aten::native_group_norm_backward": ((2, 14), _for_group_norm, 1),
    "aten::_scaled_dot_product_flash_attention_for_cpu": ((2, 14), _for_attention, 0),
    "aten::_scaled_dot_product_flash_attention_for_cpu_backward": ((2, 14), _for_attention, 0),
}


def _preparing(
    name: str, prepare: Callable[[Tensor, Tensor], Tensor], main: int
) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        prepared = [prepare(x, args[main]) if torch.is_tensor(x) else x for x in args]
        return find_op(name)(*prepared, **kwargs)

    return kernel


def suits(template: Template) -> bool:
    """Whether it is of one of these ops, with arguments that need no preparing."""
    is_attention = template.op in _KERNELS and _KERNELS[template.op][1] is _for_attention
    metas = (meta for kind, meta in template.args if kind == Slot.TENSOR)
    return is_attention and all(strides[-1:] == (1,) for _, _, strides, *_ in metas)


def replacements() -> dict[str, Callable[..., Any]]:
    return {
        name: _preparing(name, prepare, main)
        for name, (fixed_in, prepare, main) in _KERNELS.items()
        if torch_version() < fixed_in
    }
