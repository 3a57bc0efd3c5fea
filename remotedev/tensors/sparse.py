"""Sparse and nested tensors: torch's own containers, whose parts are dense remote tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import internals
from ..protocol.tensors import assemble
from . import targets

# By the start of our dispatch key: its CPU twin, and the ops that only build or open a container.
KEYS = {
    "Sparse": (
        "SparseCPU",
        """_sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors _indices _values
        indices values _nnz sparse_dim dense_dim _dimI _dimV is_coalesced _coalesced_""".split(),
    ),
    "SparseCsr": (
        "SparseCsrCPU",
        """crow_indices col_indices ccol_indices row_indices values _nnz sparse_dim
        dense_dim""".split(),
    ),
    "NestedTensor": (
        "NestedTensorCPU",
        """values _nested_tensor_size _nested_tensor_strides _nested_tensor_storage_offsets
        unbind.int select.int detach alias is_same_size""".split(),
    ),
}


def borrowed(name: str, twin: str) -> Callable[..., Any]:
    native = torch.library.get_kernel(f"aten::{name}", twin).call_boxed
    if not name.startswith("_sparse_coo_tensor"):
        return native

    def build(*args: Any, **kwargs: Any) -> Any:
        # The container allocates its first, empty parts on whichever device is current.
        with targets.visiting(kwargs.get("device")):
            return native(*args, **kwargs)

    return build


def assembled(form: Sequence[Any], parts: list[torch.Tensor]) -> torch.Tensor:
    return internals.with_grad_mode(False, assemble, form, parts)
