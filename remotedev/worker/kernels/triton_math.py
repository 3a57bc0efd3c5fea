"""Triton's interpreter has no `libdevice`, which most libraries' kernels call."""

from functools import cache, partial
from typing import Any

import torch

# Torch's functions of these names mean the same.
_NAMES = """acos acosh asin asinh atan atan2 atanh ceil cos cosh erf erfc erfinv exp exp2 expm1
    floor lgamma log log10 log1p log2 pow rsqrt sin sinh sqrt tan tanh trunc""".split()


def _apply(name: str, *args: Any) -> Any:
    from triton.language import tensor
    from triton.runtime.interpreter import TensorHandle, interpreter_semantic

    first, *others = (interpreter_semantic.to_tensor(arg) for arg in args)
    if others:
        first, others[0] = interpreter_semantic.binary_op_type_checking_impl(first, others[0])
    if not (first.dtype.is_fp32() or first.dtype.is_fp64()):
        raise ValueError(f"libdevice.{name} takes fp32 or fp64, and got {first.dtype}")
    result = getattr(torch, name)(*(torch.tensor(x.handle.data) for x in (first, *others)))
    return tensor(TensorHandle(result.numpy(), first.dtype), first.type)


@cache
def complete_interpreter() -> None:
    from triton.language.extra import libdevice
    from triton.language.extra.cuda import libdevice as for_cuda

    for module in libdevice, for_cuda:
        vars(module).update({name: partial(_apply, name) for name in _NAMES})
