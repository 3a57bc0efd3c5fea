"""The sum of sparse tensors, as Gloo makes it: each rank gathers the entries of all."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..protocol.tensors import disassemble

Gather = Callable[[list[Tensor], Tensor], object]  # Fills the list with each rank's tensor.


def sum_in_place(tensor: Tensor, size: int, gather: Gather) -> None:
    """An entry that sums to zero stays, since a sparse optimizer steps each row that is listed."""

    def gathered(part: Tensor, lengths: list[int]) -> list[Tensor]:
        gather(parts := [part.new_empty(n, *part.shape[1:]) for n in lengths], part)
        return parts

    own = tensor.detach()  # Coalescing waits, and would raise an error before the others heard.
    indices, values = disassemble(own)[1]
    header = indices.new_tensor([[len(values), own.sparse_dim(), *own.shape]])
    headers = torch.cat(gathered(header, [1] * size)).tolist()
    if any(each[1:] != headers[0][1:] for each in headers):
        raise RuntimeError(
            f"the ranks' sparse tensors have the shapes {[each[2:] for each in headers]} and "
            f"{[each[1] for each in headers]} sparse dimensions. Make them agree."
        )
    counts = [each[0] for each in headers]
    indices, values = (torch.cat(gathered(part, counts)) for part in (indices.t(), values))
    total = torch.sparse_coo_tensor(indices.t(), values, own.shape, check_invariants=False)
    with torch.no_grad():  # A detached sparse tensor would take the new entries for itself.
        tensor.copy_(total.coalesce())
