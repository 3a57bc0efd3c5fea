"""Makes remote tensors for results that the worker described, and gives it their handles."""

from typing import Any

import torch

from ..protocol.tensors import DTYPES, HANDLE_STEP, TensorMeta, extent, has_parts
from ..protocol.values import Decoder
from ..session.connection import Ticket
from ..session.handles import live
from ..wire.frames import BadFrame
from ..wire.messages import Bind, Results
from . import sparse, storage, targets
from .targets import Target


class Reply(Decoder):
    def __init__(self, target: Target, ticket: Ticket, inputs: list[Any]) -> None:
        super().__init__(ticket.blob)
        self.tags = {"tensor": self.tensor, "input": inputs.__getitem__}
        self.target = target
        self.inputs = inputs
        self.message: Results = ticket.value
        self.objects: list[tuple[int, int]] = []
        self.is_all_new_and_dense = True
        self._ticket = ticket
        self._device = str(target.device)
        self._storages: dict[int, tuple[Target, Any]] = {}
        self._new_storages: list[tuple[int, int]] = []
        self._tensors: dict[int, torch.Tensor] = {}

    def read(self) -> Any:
        return self.target.session.decoding(self._read_and_bind)

    def _read_and_bind(self) -> Any:
        self.tags["all"] = self.contents
        try:
            return self.decode(["all"])
        finally:
            self.bind()
            self.tags.clear()  # Its bound methods would keep the results until a collection.

    def contents(self) -> Any:
        for index, described in self.message["moved"]:
            self.is_all_new_and_dense = False
            self.move(self.inputs[index], self.tensor(described))
        return self.decode(self.message["value"])

    def bind(self) -> None:
        if self._new_storages or self.objects:
            self.target.session.submit(Bind(self._ticket.handle, self._new_storages, self.objects))
            self._new_storages, self.objects = [], []

    def move(self, tensor: torch.Tensor, to: torch.Tensor) -> None:
        """Give `tensor` the storage and shape of `to`."""
        if has_parts(tensor) or (tensor.dtype, tensor.device) != (to.dtype, to.device):
            tensor.data = to
        else:
            meta = to.dtype, tuple(to.shape), to.stride(), False, False
            storage.point_at(tensor, to.untyped_storage(), int(to.storage_offset()), meta)

    def tensor(self, index: int) -> torch.Tensor:
        if index not in self._tensors:
            form, parts, is_parameter, requires_grad = self.message["tensors"][index]
            made = [self._dense(*part) for part in parts]
            if form:
                self.is_all_new_and_dense = False
                self.bind()  # Assembling it may queue ops on its parts.
                made = [sparse.assembled(form, made)]
            tensor = made[0]
            if is_parameter:
                tensor = torch.nn.Parameter(tensor, requires_grad)
            self._tensors[index] = tensor.requires_grad_() if requires_grad else tensor
        return self._tensors[index]

    def _dense(self, index: int, offset: int, dtype: str, *geometry: Any) -> torch.Tensor:
        shape, strides, conj, neg = geometry
        meta: TensorMeta = DTYPES[dtype], tuple(shape), tuple(strides), bool(conj), bool(neg)
        handle, nbytes, device = self.message["storages"][index]
        end = offset * meta[0].itemsize + extent(meta)
        numbers = offset, nbytes, *shape, *strides
        if any(type(n) is not int or n < 0 for n in numbers) or nbytes >= HANDLE_STEP:
            raise BadFrame("a reply describes an impossible tensor")
        if extent(meta) and end > nbytes:
            raise BadFrame("a reply describes a tensor that overruns its storage")
        if index in self._storages or handle or offset or device != self._device:
            self.is_all_new_and_dense = False
        if index not in self._storages:
            if not (handle or offset or conj or neg) and end == nbytes and device == self._device:
                handles: list[int] = []  # The common case, and much the quickest.
                tensor = storage.factory_for(self.target, meta).make(handles)
                self._new_storages.append((index, handles[0]))
                self._storages[index] = self.target, tensor.untyped_storage()
                return tensor
            self._storages[index] = self._storage(index, handle, nbytes, device)
        return storage.tensor_over(*self._storages[index], offset, meta)

    def _storage(self, index: int, handle: int | None, nbytes: int, device: str) -> Any:
        session = self.target.session
        entry = live.get(handle) if handle else None
        if handle and entry and getattr(entry.owner, "session", None) is session:
            if (known := storage.storage_at(handle, entry)) is not None:
                return entry.owner, storage.with_size(known, nbytes)
        target = self.target
        if device != self._device:
            target = targets.target_for(session, torch.device(device))
        handles: list[int] = []
        made = storage.new_storage(target, nbytes, handles)
        self._new_storages.append((index, handles[0]))
        return target, made
