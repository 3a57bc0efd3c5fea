"""Before torch 2.14, these kernels trusted their callers for a layout. A newer client gives any."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..protocol.internals import native_callable, torch_version
from ..protocol.names import find_op

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _for_group_norm(tensor: Tensor, x: Tensor) -> Tensor:
    last = _CHANNELS_LAST.get(x.dim()) if x.is_cpu and tensor.dim() == x.dim() else None
    keeps_last = last and x.is_contiguous(memory_format=last) and not x.is_contiguous()
    return tensor.contiguous(memory_format=last) if last and keeps_last else tensor.contiguous()


def _for_attention(tensor: Tensor, _: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _preparing(
    name: str, prepare: Callable[[Tensor, Tensor], Tensor], main: int
) -> tuple[str, Callable[..., Any]]:
    """`main` is the position of the op's input."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        prepared = [prepare(x, args[main]) if torch.is_tensor(x) else x for x in args]
        return native_callable(find_op(name))(*prepared, **kwargs)

    return name, kernel


def replacements() -> dict[str, Callable[..., Any]]:
    if torch_version() >= (2, 14):
        return {}
    return dict(
        [
            _preparing("aten::native_group_norm", _for_group_norm, 0),
            _preparing("aten::native_group_norm_backward", _for_group_norm, 1),
            _preparing("aten::_scaled_dot_product_flash_attention_for_cpu", _for_attention, 0),
            _preparing(
                "aten::_scaled_dot_product_flash_attention_for_cpu_backward", _for_attention, 0
            ),
        ]
    )
