"""Keeps the gradient of `linalg.solve` right when the two ends have different versions of torch.

The worker's forward pass saves LU factors, and the client's formula for backward reads them. For a
row-major matrix, older versions factor its transpose. For any other, all factor the matrix itself.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..tensors import targets

NAME = "_linalg_solve_ex"


def kernel_for(key: str) -> Callable[..., Any]:
    usual = torch.library.get_kernel(f"aten::{NAME}", key).call_boxed

    def kernel(keys: Any, matrix: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if matrix.device.type == targets.TYPE.name and matrix.dim() > 1:
            if not targets.resolve(matrix.device.index).has_our_torch:
                matrix = matrix.mT.contiguous().mT
        return usual(keys, matrix, *args, **kwargs)

    return kernel
