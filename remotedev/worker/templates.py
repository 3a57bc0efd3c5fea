"""Turns a template into a function of its commands, which checks what the client predicted."""

import itertools
import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ..protocol import internals
from ..protocol.commands import Slot, Template
from ..protocol.tensors import HANDLE_MASK, Layout, assemble, from_bytes, is_dense
from .failures import Effects
from .store import Opaque, Store, interned

Command = tuple[Any, ...]
Getter = Callable[[Command], Any]


def flattened(value: Any) -> list[Any]:
    if not isinstance(value, (tuple, list)):
        return [value]
    flat = []
    for item in value:
        if isinstance(item, (tuple, list)):
            flat += flattened(item)
        else:
            flat.append(item)
    return flat


class Runner:
    def __init__(self, template: Template, function: Callable[..., Any], store: Store) -> None:
        self.template = template
        self.function = function
        self.device = torch.device(template.device)
        self.waits = template.outputs is None
        self.is_read = template.op in ("aten::_local_scalar_dense", "download")
        self.tensors: list[tuple[int, Layout, bool]] = []  # Position in a command, and if written.
        self._store = store
        self._table = store.table
        self._positions = itertools.count(1)
        self._args, self._arg_getters = [detail for _, detail in template.args], []
        self._kwargs, self._kwarg_getters = {k: v for k, (_, v) in template.kwargs.items()}, []
        for index, slot in enumerate(template.args):
            if slot[0] != Slot.CONSTANT:
                self._arg_getters.append((index, self._getter(slot, index in template.written)))
        for name, slot in template.kwargs.items():
            if slot[0] != Slot.CONSTANT:
                self._kwarg_getters.append((name, self._getter(slot, name in template.written)))
        self._outputs = [
            (index, next(self._positions), interned(layout), opaque)
            for index, layout, opaque in template.outputs or ()
        ]
        # An ATen op aliases the same way on every call, so one check clears it for good.
        self._may_alias = True
        self._is_aten = str(template.op).startswith("aten::")

    def _getter(self, slot: tuple[int, Any], written: bool) -> Getter:
        kind, detail = slot
        if kind == Slot.CONSTANT:
            return lambda _: detail
        if kind == Slot.LIST:
            items = [self._getter(item, written) for item in detail]
            return lambda command: [item(command) for item in items]
        if kind == Slot.PARTS:
            parts = self._getter((Slot.LIST, detail[1]), written)
            return lambda command: _checked(assemble(detail[0], parts(command)))
        position, table = next(self._positions), self._table
        if kind == Slot.VALUE:
            return itemgetter(position)
        if kind == Slot.OBJECT:
            return lambda command: table[command[position]]
        if kind == Slot.HOST_TENSOR:
            return lambda command: from_bytes(command[position], *detail)
        layout, view = interned(detail), self._store.view
        self.tensors.append((position, layout, written))
        if written and self.waits:  # The op may resize it, so it gets an object of its own.
            return lambda command: view(command[position], layout).detach()

        def tensor(command: Command) -> Any:
            entry = table.get(command[position])
            return entry[1] if entry and entry[0] is layout else view(command[position], layout)

        return tensor

    def arguments(self, command: Command) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = self._args.copy(), self._kwargs
        for index, getter in self._arg_getters:
            args[index] = getter(command)
        if self._kwarg_getters:
            kwargs = kwargs | {name: getter(command) for name, getter in self._kwarg_getters}
        return args, kwargs

    def run(self, command: Command) -> None:
        args, kwargs = self.arguments(command)
        result = self.function(*args, **kwargs) if kwargs else self.function(*args)
        if not self._outputs:
            return
        results = [result] if type(result) is Tensor else flattened(result)
        if self._may_alias:
            given = [args[index] for index, _ in self._arg_getters]
            self._separate(results, [given, list(kwargs.values())])
        for index, position, layout, opaque in self._outputs:
            tensor = results[index]
            if (
                tensor is not None
                and tensor.dtype is layout[0]
                and tensor.shape == layout[1]
                and tensor.stride() == layout[2]
                and not (opaque and tensor.device != self.device)
            ):
                self._table[command[position]] = layout, tensor
            else:
                self._table[command[position]] = self._conform(tensor, layout, opaque)

    def _separate(self, results: list[Any], arguments: list[Any]) -> None:
        """Give each output a storage of its own, starting at its first element."""
        seen = {
            internals.storage_identity(value.untyped_storage())
            for value in flattened(arguments)
            if isinstance(value, torch.Tensor) and value.layout is torch.strided
        }
        clean = self._is_aten
        for index, _, _, opaque in self._outputs:
            tensor = results[index]
            if tensor is None or (opaque and tensor.device != self.device):
                clean = False
                continue
            if tensor.layout is not torch.strided:
                raise RuntimeError(self._mismatch(f"a {tensor.layout} tensor", "a dense one"))
            identity = internals.storage_identity(tensor.untyped_storage())
            lazy = tensor.is_conj() or tensor.is_neg()
            if identity in seen or lazy or tensor.storage_offset() or tensor.device != self.device:
                results[index], clean = tensor.to(self.device, copy=True), False
            seen.add(identity)
        self._may_alias = not clean

    def _conform(self, tensor: Any, layout: Layout, opaque: bool) -> tuple[Layout, Any]:
        dtype, shape, strides = layout[:3]
        if tensor is None or (tensor.dtype, tensor.shape, tensor.device) != (
            dtype,
            shape,
            self.device,
        ):
            if opaque:
                return Opaque((layout, tensor))
            got = None if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
            raise RuntimeError(self._mismatch(got, f"{dtype} {list(shape)}"))
        if all(n < 2 or a == b for n, a, b in zip(shape, strides, tensor.stride(), strict=True)):
            return layout, tensor.as_strided(shape, strides)
        copy = torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
        return layout, copy.copy_(tensor)

    def _mismatch(self, got: object, expected: str) -> str:
        return (
            f"the op returned {got} where remotedev predicted {expected}. Use the same torch "
            "version at both ends, or call the op inside dev.run(), and please report this."
        )

    def effects(self, command: Command) -> Effects:
        reads, writes, replaces = [], [], []
        for position, layout, written in self.tensors:
            handle = command[position] & HANDLE_MASK
            if written:
                writes.append(handle)
            if written and self.template.overwrites and covers(self._store, handle, layout):
                replaces.append(handle)
            else:
                reads.append(handle)
        creates = [(command[position], layout) for _, position, layout, _ in self._outputs]
        return Effects(reads, writes, replaces, creates, self.device, self.template.op == "upload")


def covers(store: Store, handle: int, layout: Layout) -> bool:
    dtype, shape, strides = layout[:3]
    return is_dense(shape, strides) and math.prod(shape) * dtype.itemsize == store.nbytes(handle)


def _checked(tensor: torch.Tensor) -> torch.Tensor:
    # Sparse CPU kernels trust their indices, and a bad one would crash the worker.
    if tensor.is_cpu and not tensor.is_nested:
        internals.validate_sparse(tensor)
    return tensor
