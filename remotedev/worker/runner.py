"""Turns a template into a function of its commands, which checks what the client predicted."""

import itertools
import math
import sys
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ..protocol import internals
from ..protocol.templates import Slot, Template
from ..protocol.tensors import (
    HANDLE_MASK,
    TensorMeta,
    assemble,
    extent,
    from_bytes,
    has_parts,
    is_dense,
    meta_of,
)
from ..protocol.trees import leaves_of
from ..wire.messages import Op
from .core import core
from .failures import Effects
from .store import Store, alias, conform, interned, mismatch
from .unrolling import unrolled

Getter = Callable[[Op], Any]
_CALLS_BEFORE_UNROLLING = 3
_READS = "aten::_local_scalar_dense", "download", "download_if_changed", "download_later"


class Runner:
    compiled: Any = None  # What the worker's core runs in place of `run`.

    def __init__(
        self, template: Template, function: Callable[..., Any], store: Store, is_op: bool = False
    ) -> None:
        """`is_op` says that `function` is the ATen op that the template names."""
        self._may_compile = is_op
        self.template = template
        self.device = torch.device(template.device)
        self.function = function
        if template.autocast:
            self.function = partial(_autocasting, self.device.type, template.autocast, function)
        self.waits = template.outputs is None
        self.is_read = template.op in _READS
        self.tensors: list[
            tuple[int, TensorMeta, bool]
        ] = []  # Position in a command, and if written.
        self.objects: list[int] = []  # Positions, too.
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
        self.outputs = [
            (index, next(self._positions), interned(meta), opaque)
            for index, meta, opaque in template.outputs or ()
        ]
        # An ATen op aliases the same way on every call, so one check clears it for good.
        self._may_alias = True
        self._calls = 0
        self._may_resize = bool(template.written)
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
            self.objects.append(position)
            return lambda command: table[command[position]]
        if kind == Slot.HOST_TENSOR:
            return lambda command: from_bytes(command[position], *detail)
        meta, view = interned(detail), self._store.view
        self.tensors.append((position, meta, written))
        if self.is_read:
            return lambda command: self._store.values(command[position], meta)
        if written and self.waits:  # The op may resize it, so it gets an object of its own.
            return lambda command: view(command[position], meta).detach()

        def tensor(command: Op) -> Any:
            entry = table.get(command[position])
            return entry[1] if entry and entry[0] is meta else view(command[position], meta)

        return tensor

    def arguments(self, command: Op) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = self._args.copy(), self._kwargs
        for index, getter in self._arg_getters:
            args[index] = getter(command)
        if self._kwarg_getters:
            kwargs = kwargs | {name: getter(command) for name, getter in self._kwarg_getters}
        return args, kwargs

    def written(self, args: list[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        chosen = [
            args[key] if isinstance(key, int) else kwargs[key] for key in self.template.written
        ]
        return [tensor for tensor in leaves_of(chosen) if tensor is not None]

    def run(self, command: Op) -> None:
        if self.compiled and not core.run_one(self.compiled, command):
            return
        args, kwargs = self.arguments(command)
        if self._may_resize:
            result = self._call_and_compare(args, kwargs)
        else:
            result = self.function(*args, **kwargs) if kwargs else self.function(*args)
        self._calls += 1
        is_settled = not (self._may_resize or (self._may_alias and self.outputs))
        if is_settled and self._may_compile and core.run_many:
            self._compile()
        if self._calls == _CALLS_BEFORE_UNROLLING and is_settled and not self.compiled:
            self._unroll(type(result) is Tensor or not self.outputs)
        if not self.outputs:
            return
        results = [result] if type(result) is Tensor else leaves_of(result)
        if self._may_alias:
            given = [args[index] for index, _ in self._arg_getters]
            self._separate(results, [given, list(kwargs.values())])
        for index, position, meta, opaque in self.outputs:
            tensor = results[index]
            if (
                tensor is not None
                and tensor.dtype is meta[0]
                and tensor.shape == meta[1]
                and tensor.stride() == meta[2]
            ):
                self._table[command[position]] = meta, tensor
            else:
                self._table[command[position]] = conform(tensor, meta, opaque)

    def _compile(self) -> None:
        self._may_compile = False
        if compiled := core.compile(self.template, self.outputs, self._table):
            self.compiled = compiled
            vars(self).pop("run", None)

    def use_core(self) -> None:
        """For one that was unrolled before there was a core."""
        if self._may_compile and "run" in vars(self):
            self._compile()

    def _unroll(self, is_one_tensor: bool) -> None:
        """The checks that one call settles for good are behind it."""
        names = {"function": self.function, "conform": conform, "leaves_of": leaves_of}
        if flat := unrolled(self.template, self._store, is_one_tensor, **names):
            vars(self)["run"] = flat

    def _call_and_compare(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """The client would not see a change to an argument's shape or strides."""
        written = [tensor for tensor in self.written(args, kwargs) if not has_parts(tensor)]
        before = [tensor.detach() for tensor in written]
        result = self.function(*args, **kwargs)
        resized = [(x, old) for x, old in zip(written, before, strict=True) if x.shape != old.shape]
        if resized:
            got, expected = (f"an argument of {list(x.shape)}" for x in resized[0])
            for tensor, old in resized:
                tensor.data = old
            raise RuntimeError(mismatch(got, expected))
        pairs = zip(written, before, strict=True)
        restrided = [(x, old) for x, old in pairs if x.stride() != old.stride()]
        for tensor, old in restrided:  # Some kernels give an `out=` the layout that they prefer.
            tensor.data = old.copy_(tensor.clone())
        self._may_resize = bool(restrided)
        return result

    def _separate(self, results: list[Any], arguments: list[Any]) -> None:
        """Give each output a storage of its own, starting at its first element.

        One that the kernel left on the host, such as attention's seed, must stay there.
        """
        given = _storages_of(leaves_of(arguments))
        if not self._is_aten and _are_apart([results[each[0]] for each in self.outputs], given):
            return
        taken = {identity: [range(sys.maxsize)] for identity in given}
        clean = self._is_aten
        for index, _, _, opaque in self.outputs:
            if (tensor := results[index]) is not None:
                if tensor.layout is not torch.strided:
                    raise RuntimeError(mismatch(f"a {tensor.layout} tensor", "a dense one"))
                results[index] = _on_its_own(tensor, taken)
            clean = clean and (opaque if tensor is None else results[index] is tensor)
        self._may_alias = not clean

    def effects(self, command: Op) -> Effects:
        reads, writes, replaces = [], [], []
        for position, meta, written in self.tensors:
            handle = command[position] & HANDLE_MASK
            if written:
                writes.append(handle)
            if written and self.template.overwrites and covers(self._store, handle, meta):
                replaces.append(handle)
            else:
                reads.append(handle)
        creates = [(command[position], meta) for _, position, meta, _ in self.outputs]
        return Effects(reads, writes, replaces, creates, self.device)


class Unreadable(Runner):
    """In place of a template that this worker cannot read. Each use of it fails."""

    def __init__(self, outputs: int | None, error: Exception, store: Store) -> None:
        def fail() -> None:
            raise undecodable(error)

        nothing: TensorMeta = torch.uint8, (0,), (1,), False, False
        made = None if outputs is None else [(0, nothing, False)] * outputs
        super().__init__(Template("an op", "cpu", [], {}, [], False, None, made), fail, store)
        self.outputs = [(0, -1 - n, nothing, False) for n in range(outputs or 0)]


def undecodable(error: Exception) -> NotImplementedError:
    return NotImplementedError(
        f"the worker, with torch {torch.__version__}, cannot read a command ({error!r}). Use the "
        "same torch version at both ends, and pass only plain values."
    )


def _autocasting(
    kind: str, dtype: torch.dtype, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """`torch.autocast` would cost more than most ops."""
    earlier = torch.get_autocast_dtype(kind)
    try:
        torch.set_autocast_dtype(kind, dtype)
        torch.set_autocast_enabled(kind, True)
        return function(*args, **kwargs)
    finally:
        torch.set_autocast_enabled(kind, False)
        torch.set_autocast_dtype(kind, earlier)


def _storages_of(values: list[Any]) -> set[int]:
    dense = [x for x in values if isinstance(x, Tensor) and x.layout is torch.strided]
    return {internals.memory_of(x) for x in dense}


def _are_apart(outputs: list[Any], given: set[int]) -> bool:
    """The usual case of `_on_its_own`, for what must be checked on every call."""
    if len(_storages_of(outputs) - given) < len(outputs):
        return False
    return not any(x.storage_offset() or x.is_conj() or x.is_neg() for x in outputs)


def _on_its_own(tensor: Tensor, taken: dict[int, list[range]]) -> Tensor:
    """`taken` holds, by storage, the bytes that other tensors have."""
    storage, meta = tensor.untyped_storage(), meta_of(tensor)
    start = int(tensor.storage_offset()) * tensor.itemsize
    span = range(start, start + extent(meta))
    others = taken.setdefault(internals.storage_identity(storage), [])
    if any(meta[3:]) or any(o.start < span.stop and span.start < o.stop for o in others):
        return tensor.clone()
    others.append(span)
    if not start and len(others) == 1:
        return tensor
    # Such as cuDNN's gradients, which lie side by side in one buffer.
    return alias(storage[span.start : span.stop], 0, meta) if span else tensor.clone()


def covers(store: Store, handle: int, meta: TensorMeta) -> bool:
    dtype, shape, strides = meta[:3]
    return is_dense(shape, strides) and math.prod(shape) * dtype.itemsize == store.nbytes(handle)


def _checked(tensor: torch.Tensor) -> torch.Tensor:
    # Sparse CPU kernels trust their indices, and a bad one would crash the worker.
    if tensor.is_cpu and not tensor.is_nested:
        internals.validate_sparse(tensor)
    return tensor
