"""The tensors that a Python call is given, and what it did to them."""

import zlib
from typing import Any

import torch

from ...protocol import internals
from ...protocol.tensors import (
    CHUNK_BYTES,
    HANDLE_MASK,
    GradRole,
    TensorMeta,
    assemble,
    chunks,
    has_parts,
    to_bytes,
)
from ..results import placement
from ..store import Store

# (SparseSpec or None, [(address, meta), ...])
Location = tuple[Any, list[tuple[int, TensorMeta]]]


def handles_in(location: Location) -> list[int]:
    return [address & HANDLE_MASK for address, _ in location[1]]


def tensor_at(store: Store, location: Location) -> torch.Tensor:
    form, places = location
    parts = [store.view(*place).detach() for place in places]
    for handle in handles_in(location):
        store.expose(handle)
    return assemble(form, parts) if form else parts[0]


def parameter_at(store: Store, location: Location, reuse: Any = None) -> torch.Tensor:
    """The same client parameter gives the same object here, for as long as anything holds it."""
    key = location[1][-1]
    data = tensor_at(store, location)
    parameter = store.parameters.get(key) if reuse is None else reuse
    if parameter is None:
        parameter = torch.nn.Parameter(data, requires_grad=False)
    elif placement(parameter) != placement(data):
        parameter.requires_grad_(False).data = data
    store.parameters[key] = parameter
    return parameter


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else internals.version_of(tensor)


def _checksum(tensor: torch.Tensor) -> list[int]:
    parts = chunks(tensor.detach(), CHUNK_BYTES // tensor.itemsize)
    return [zlib.crc32(to_bytes(part)) for part in parts]


class Input:
    """`leaf` collects the gradient of `tensor`, which is what the call sees."""

    def __init__(
        self, leaf: torch.Tensor, role: int, gradient: torch.Tensor | None, is_copy: bool
    ) -> None:
        if leaf.requires_grad != bool(role):
            leaf.requires_grad_(bool(role))
        if gradient is not None or leaf.grad is not None:
            leaf.grad = gradient
        self.leaf = self.tensor = leaf
        if role == GradRole.INTERIOR and leaf.layout is torch.strided:
            # The same memory, but not a leaf, so that the call may change it in place.
            self.tensor = internals.unsafe_view(leaf, leaf.shape)
        self.tracked, self.is_copy = bool(role), is_copy
        self.gradient = gradient
        self._history = self.tensor.grad_fn
        self._version = _version(self.tensor)
        self.placement = placement(self.tensor)
        # Batch norm, `.data` and NumPy write without a new version, and a copy must go back.
        self._checksum = (
            _checksum(leaf) if is_copy and leaf.is_cpu and not has_parts(leaf) else None
        )

    def was_written(self) -> bool:
        if _version(self.tensor) != self._version:
            return True
        return self._checksum is not None and self._checksum != _checksum(self.tensor)

    def was_moved(self) -> bool:
        return bool(placement(self.tensor) != self.placement)

    def has_new_history(self) -> bool:
        return self.tensor.grad_fn is not self._history
