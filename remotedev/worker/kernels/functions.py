"""Finds what a template's `op` names: a torch operator, or one of the worker's own functions."""

import contextlib
import importlib
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

from ...protocol import internals
from ...protocol.names import OpName, find_op
from ...protocol.templates import Template
from ...protocol.tensors import to_bytes
from ...wire.messages import ChooseAttention
from ..transfer.uploads import upload
from . import autograd, gpu_only, old_kernels, sync_batch_norm


def will_overwrite(_: torch.Tensor) -> None:
    """Does nothing, but counts as a whole write, which the chunks after it add up to."""


def grow(tensor: torch.Tensor, nbytes: int) -> None:
    if tensor.untyped_storage().nbytes() < nbytes:
        whole = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        whole.set_(tensor.untyped_storage()).resize_(nbytes)


def sparse_mm_reduce(matrix: torch.Tensor, dense: torch.Tensor, reduce: str) -> Any:
    # The kernel keeps what backward needs only if it sees an input that requires a gradient.
    results = internals.sparse_mm_reduce(matrix, dense.detach().requires_grad_(), reduce)
    return tuple(result.detach() for result in results)


def choose_attention(request: ChooseAttention) -> int:
    def blank(shape: Any, strides: Any, dtype: torch.dtype, tracked: bool) -> torch.Tensor:
        options: dict[str, Any] = {"device": request.device, "requires_grad": tracked}
        return torch.empty_strided(shape, strides, dtype=dtype, **options)

    tensors = [described and blank(*described) for described in request.tensors]
    return int(internals.fused_attention_choice(*tensors, *request.options, **request.named))


def has_operator(name: str, modules: list[str]) -> bool:
    for module in ("torch", *modules):
        with contextlib.suppress(ImportError, NotImplementedError):
            importlib.import_module(module)
            return bool(find(name))
    return False


def is_aten_op(template: Template) -> bool:
    """Whether torch's own op does all that `find`'s function would."""
    is_own = template.op in _OWN and not old_kernels.suits(template)
    return str(template.op).startswith("aten::") and not is_own


@lru_cache(maxsize=None)  # noqa: UP033 - bounded by the number of operators
def find(name: str) -> Callable[..., Any]:
    if name in _OWN:
        return _OWN[name]
    try:
        found = internals.native_callable(find_op(name))
    except AttributeError:
        raise NotImplementedError(
            f"the worker, with torch {torch.__version__}, has no operator {name}. Install the "
            "library that defines it there, or define it with dev.run()."
        ) from None
    if OpName.of(name).namespace == "aten":
        return found
    # Defining it again, as a notebook may, would leave `found` pointing at freed memory.
    return lambda *args, **kwargs: internals.native_callable(find_op(name))(*args, **kwargs)


_OWN: dict[str, Callable[..., Any]] = {
    "aten::_local_scalar_dense": torch.Tensor.item,
    "aten::_sparse_mm_reduce_impl": sparse_mm_reduce,
    **sync_batch_norm.KERNELS,
    **gpu_only.KERNELS,
    **old_kernels.replacements(),
    "upload": upload,
    "download": to_bytes,
    "will_overwrite": will_overwrite,
    "grow": grow,
    "pack_recurrent_weights": internals.pack_for_cudnn,
    "forward": partial(autograd.forward, find),
    "backward": autograd.backward,
}
