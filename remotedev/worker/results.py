"""Describes results that the client could not predict, and holds them until it names them."""

import itertools
import types
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch

from ..protocol import internals
from ..protocol.tensors import HANDLE_MASK, disassemble, has_parts, is_wrapper, meta_of
from ..protocol.trees import leaves_of
from ..protocol.values import Encoder, NotPlain, class_name
from ..wire import messages
from .runner import Runner
from .store import Store
from .transfer.downloads import Copying


class _Cycle(Exception):
    """A container holds itself, so it has to stay on the worker."""

    def __init__(self, container: object) -> None:
        self.container = container


@lru_cache(maxsize=256)
def _methods_of(kind: type) -> list[str]:
    found: dict[str, Any] = {}
    for base in reversed(kind.__mro__[:-1]):
        found.update(vars(base))
    routines = (staticmethod, classmethod)
    return [
        name
        for name, value in found.items()
        if isinstance(value, routines) or (callable(value) and hasattr(value, "__get__"))
    ]


def methods_of(value: object) -> list[str]:
    """The names that the client may call without first asking what they are."""
    own = getattr(value, "__dict__", ())
    kind: Any = type(value)
    return [name for name in _methods_of(kind) if name not in own]


class Results(Encoder):
    """Encodes one reply. It stays in the store, under the ticket, until the client drops that."""

    def __init__(self, store: Store, inputs: list[Any], op_device: str | None = None) -> None:
        """An op's results count as on `op_device`, even those that its kernel left on the host."""
        super().__init__()
        self.tensors: list[torch.Tensor] = []
        self._store = store
        self.records_history = False
        self._op_device = op_device
        self._inputs = inputs
        self._input_index: dict[int, int] | None = None
        self._tensor_index: dict[int, int] = {}
        self._described: list[Any] = []
        self._storage_index: dict[int, int] = {}
        self._storages: list[list[Any]] = []
        self._storage_owners: list[torch.Tensor] = []
        self._objects: list[Any] = []
        self.known: dict[int, int] = {}  # Handles of storages that are not exposed, by identity.

    def message(self, value: Any, moved: list[Any]) -> messages.Results:
        return {
            "value": value,
            "tensors": self._described,
            "storages": self._storages,
            "moved": moved,
        }

    def bind(self, storages: list[tuple[int, int]], objects: list[tuple[int, int]]) -> None:
        for index, handle in storages:
            self._store.adopt(handle, self._storage_owners[index])
            if not self._op_device:  # Python code made it, and may hand it back again.
                self._store.expose(handle)
            self._storages[index][0] = handle
        for index, handle in objects:
            self._store.table[handle] = self._objects[index]
        for tensor, (_, parts, is_parameter, _) in zip(self.tensors, self._described, strict=True):
            handle = self._storages[parts[-1][0]][0]
            if is_parameter and handle and not has_parts(tensor):
                address = handle + tensor.storage_offset() * tensor.itemsize
                self._store.parameters[address, meta_of(tensor)] = tensor

    def encode(self, value: Any) -> Any:
        try:
            return super().encode(value)
        except _Cycle as cycle:
            if cycle.container is not value or id(value) in self._open:
                raise
            return self.keep(value)

    def cyclic(self, value: Any) -> Any:
        raise _Cycle(value)

    def other(self, value: Any) -> Any:
        if self._input_index is None:
            self._input_index = {id(item): index for index, item in enumerate(self._inputs)}
        if id(value) in self._input_index:
            return ["input", self._input_index[id(value)]]
        if is_describable(value):
            return ["tensor", self.add_tensor(value)]
        kind = type(value)
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            children, context = list(value), None
        elif kind in internals.pytree_nodes:
            children, context = internals.pytree_nodes[kind].flatten_fn(value)
        else:
            return self.keep(value)
        try:
            context = Encoder().encode(context)
        except NotPlain:
            return self.keep(value)
        # The client takes the object instead if it does not know the class.
        return ["container", self.keep(value, []), context, *map(self.encode, children)]

    def keep(self, value: Any, methods: list[str] | None = None) -> list[Any]:
        # Tensors in it that have a history must join the client's graph now, or never.
        attached = list(_with_history(value, depth=5)) if self.records_history else []
        self._objects.append([value, attached])
        index, methods = len(self._objects) - 1, methods_of(value) if methods is None else methods
        return [
            "object",
            index,
            class_name(type(value)),
            methods,
            [*map(self.add_tensor, attached)],
        ]

    def add_tensor(self, tensor: torch.Tensor) -> int:
        if id(tensor) not in self._tensor_index:
            if has_parts(tensor):
                form, parts = disassemble(tensor)
                body = [list(form), [self._dense(part) for part in parts]]
            else:
                body = [None, [self._dense(tensor)]]
            self._tensor_index[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            self._described.append([*body, is_parameter, tensor.requires_grad and tensor.is_leaf])
        return self._tensor_index[id(tensor)]

    def _dense(self, tensor: torch.Tensor) -> list[Any]:
        storage = tensor.untyped_storage()
        identity = internals.storage_identity(storage)
        if identity not in self._storage_index:
            self._storage_index[identity] = len(self._storages)
            handle = self.known.get(identity) or self._store.handle_of(storage)
            self._storages.append([handle, storage.nbytes(), self._op_device or str(tensor.device)])
            self._storage_owners.append(tensor.detach())
        return [
            self._storage_index[identity],
            tensor.storage_offset(),
            str(tensor.dtype),
            list(tensor.shape),
            tensor.stride(),
            tensor.is_conj(),
            tensor.is_neg(),
        ]


def run_and_describe(store: Store, runner: Runner, command: messages.Op) -> tuple[Any, ...]:
    """Run an op that the client waits for. Returns its reply's value, and perhaps a blob.

    A `Copying` stands for a reply that is not ready.
    """
    args, kwargs = runner.arguments(command)
    written = runner.written(args, kwargs) if runner.template.written else []
    before = list(map(placement, written))
    value = runner.function(*args, **kwargs)
    if not written:
        if type(value) in (bool, int, float):
            return (value,)
        if type(value) is bytearray:
            return None, value
        if type(value) is Copying:
            return value
    if any(torch.is_tensor(item) and not is_describable(item) for item in leaves_of(value)):
        raise NotImplementedError(
            "remote devices do not support quantized or mkldnn tensors. Use them in dev.run()."
        )
    results = store.table[command[-1]] = Results(store, written, runner.template.device)
    for position, _, _ in runner.tensors:
        handle = command[position] & HANDLE_MASK
        if (base := store.table[handle][1]) is not None:
            results.known[internals.memory_of(base)] = handle
    moved = [
        [index, results.add_tensor(tensor)]
        for index, tensor in enumerate(written)
        if placement(tensor) != before[index]
    ]
    return results.message(results.encode(value), moved), results.blob


def _with_history(value: Any, depth: int) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if value.grad_fn is not None and is_describable(value):
            yield value
    elif depth and not isinstance(value, (torch.nn.Module, type, types.ModuleType)):
        if not isinstance(value, (list, tuple, dict)):
            value = getattr(value, "__dict__", {})
        items = value.values() if isinstance(value, dict) else value
        for item in itertools.islice(items, 1000):
            yield from _with_history(item, depth - 1)


def is_describable(value: object) -> bool:
    """Whether a remote tensor can stand for this value."""
    return (
        isinstance(value, torch.Tensor)
        and not is_wrapper(value)
        and not (value.is_quantized or value.is_meta or value.is_mkldnn)
        and not torch.nn.parameter.is_lazy(value)
    )


def placement(tensor: torch.Tensor) -> Any:
    """Changes when a tensor is resized, restrided or pointed at other memory."""
    if has_parts(tensor):
        form, parts = disassemble(tensor)
        return form, [placement(part) for part in parts]
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
