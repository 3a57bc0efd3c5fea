"""Splits a call into a signature, which picks its template, and the values that vary.

A signature holds one hashable entry per argument. `describe` runs for every op, so it is
written for speed.
"""

from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..native.choice import core
from ..protocol.templates import Slot
from ..protocol.tensors import HANDLE_MASK, disassemble, has_parts, to_bytes
from ..session.handles import live
from ..tensors import targets
from ..tensors.storage import address_of, owner_of
from ..tensors.targets import TYPE, Target

# An entry is (Target, *TensorMeta) for a remote tensor, a type for a number that is sent with each
# call, (marker, ...) with one of these markers, or else a constant.
HOST, FOREIGN, LIST, PARTS, DEVICE, GENERATOR, NUMBERS, EXACT = (object() for _ in range(8))

_Generator = torch.Generator
_CONSTANTS = (
    type(None),
    int,
    str,
    tuple,
    torch.dtype,
    torch.layout,
    torch.memory_format,
    torch.device,
)
_NOT_TENSORS = frozenset({int, bool, float, list, type(None)})  # isinstance is slow to say no.
_HOST_LIMIT = 1 << 20


def describe(args: Iterable[Any], data: Container[int], key: list[Any], values: list[Any]) -> None:
    """`data` holds the positions at which an int is a value, rather than a size or a mode."""
    position = -1
    for arg in args:
        position += 1  # Cheaper than enumerate.
        kind = type(arg)
        if kind is Tensor or (kind not in _NOT_TENSORS and isinstance(arg, Tensor)):
            try:
                address = arg.data_ptr()
                owner = live[address & HANDLE_MASK].owner
                key.append((owner, arg.dtype, arg.shape, arg.stride(), arg.is_conj(), arg.is_neg()))
            except (KeyError, RuntimeError):
                key.append(_unusual_tensor(arg, values))
            else:
                values.append(address)
        elif kind is int or kind is bool:
            if position in data:
                key.append(kind)
                values.append(arg)
            else:
                key.append(arg)
        elif kind is float or kind is complex:
            key.append(kind)
            values.append(arg)
        elif kind is list:
            key.append(_list(arg, position in data, values))
        elif kind is torch.device:
            key.append(_device(arg))
        elif arg is not None and isinstance(arg, _Generator):
            key.append(_generator(arg, values))
        elif arg is None or isinstance(arg, _CONSTANTS):
            key.append(arg)
        else:
            raise NotImplementedError(  # Found at the flush instead, it would jam the queue.
                f"an op that takes a {kind.__name__} cannot run on a remote device. "
                "Call it inside dev.run(), or on the CPU."
            )


def _list(items: list[Any], data: bool, values: list[Any]) -> tuple[Any, ...]:
    if not items or (type(items[0]) in (int, bool, float) and not data):
        return (EXACT, *items)
    if type(items[0]) in (int, float, bool, complex):
        values.append(items)
        return (NUMBERS, *map(type, items))
    key = [LIST]
    describe(items, (), key, values)
    return tuple(key)


def _unusual_tensor(tensor: Tensor, values: list[Any]) -> tuple[Any, ...]:
    if tensor.device.type != TYPE.name:
        if not tensor.is_cpu or has_parts(tensor) or tensor.numel() > _HOST_LIMIT:
            return FOREIGN, tensor.device
        values.append(to_bytes(tensor))
        return HOST, tensor.dtype, tuple(tensor.shape)
    if has_parts(tensor):
        form, parts = disassemble(tensor)
        key = [PARTS, tuple(form)]
        describe(parts, (), key, values)
        return tuple(key)
    values.append(address_of(tensor))  # It has no elements.
    return owner_of(tensor), tensor.dtype, tensor.shape, tensor.stride(), False, False


def _device(device: torch.device) -> Any:
    if device.type != TYPE.name:
        return device
    return DEVICE, targets.thread.meta_target or targets.resolve(device.index)


def _generator(generator: torch.Generator, values: list[Any]) -> Any:
    handle = core().generator_handle(generator)
    if handle is None:
        raise RuntimeError(
            f"Expected a '{TYPE.name}' device type for generator but found "
            f"'{generator.device.type}'. "
            "Make one with torch.Generator(device=dev)."
        )
    if not handle:  # The device's own, which is what an op uses when given none.
        return None
    values.append(handle)
    return GENERATOR, live[handle].owner


def _marker(entry: Any) -> Any:
    return entry[0] if type(entry) is tuple and entry else None


def leaves(entries: Iterable[Any]) -> Iterator[Any]:
    for entry in entries:
        if _marker(entry) is LIST or _marker(entry) is PARTS:
            yield from leaves(entry[1:])
        else:
            yield entry


def place_of(entry: Any, *, takes_host_tensors: bool) -> Target | torch.device | None:
    """Where an argument pins the op to, if anywhere. A CPU scalar goes along with any device."""
    marker = _marker(entry)
    if marker is DEVICE or marker is GENERATOR or marker is FOREIGN:
        place: Target | torch.device = entry[1]
        return place
    if marker is HOST:
        return torch.device("cpu") if entry[2] and not takes_host_tensors else None
    return marker if isinstance(marker, Target) else None


def slot_for(entry: Any) -> tuple[int, Any]:
    marker = _marker(entry)
    kind, detail = Slot.CONSTANT, entry
    if isinstance(marker, Target):
        kind, detail = Slot.TENSOR, (entry[1], tuple(entry[2]), *entry[3:])
    elif isinstance(entry, type) or marker is NUMBERS:
        kind, detail = Slot.VALUE, None
    elif marker is HOST:
        kind, detail = Slot.HOST_TENSOR, entry[1:]
    elif marker is LIST:
        kind, detail = Slot.LIST, list(map(slot_for, entry[1:]))
    elif marker is PARTS:
        kind, detail = Slot.PARTS, (entry[1], list(map(slot_for, entry[2:])))
    elif marker is GENERATOR:
        kind, detail = Slot.OBJECT, None
    elif marker is DEVICE:
        detail = entry[1].device
    elif marker is EXACT:
        detail = list(entry[1:])
    return int(kind), detail
