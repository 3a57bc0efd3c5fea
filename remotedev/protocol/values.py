"""Replies as JSON, decoded against an allow-list: a worker never gets its client to run code.

None, bools, numbers and strings stand for themselves. Anything else is `[tag, *fields]`.
"""

import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch

from ..wire.frames import BadFrame, Buffer
from ..wire.messages import ErrorReport
from .tensors import DTYPES, TORCH_LAYOUTS

_SELF_DESCRIBING = frozenset({type(None), bool, int, float, str})
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}
_NUMERIC_KINDS = "biufc"


class NotPlain(Exception):
    """A value has no encoding."""


class Encoder:
    """Encodes plain data. Subclasses say what becomes of the rest."""

    def __init__(self) -> None:
        self.blob = bytearray()
        self._open: set[int] = set()

    def encode(self, value: Any) -> Any:
        if type(value) in _SELF_DESCRIBING:
            return value
        if id(value) in self._open:
            return self.cyclic(value)
        self._open.add(id(value))
        try:
            return self._encode(value)
        finally:
            self._open.remove(id(value))

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if _COLLECTIONS.get(kind.__name__) is kind:
            return [kind.__name__, *map(self.encode, value)]
        if kind is dict:
            return ["dict", *(self.encode(item) for pair in value.items() for item in pair)]
        if kind is complex:
            return ["complex", value.real, value.imag]
        if kind in (bytes, bytearray):
            return [kind.__name__, *self._append(value)]
        if kind in (slice, range):
            return [kind.__name__, *map(self.encode, (value.start, value.stop, value.step))]
        if kind in (torch.dtype, torch.layout, torch.device):
            return [kind.__name__, str(value)]
        if kind is type and value in _FACTORIES.values():
            return ["factory", value.__name__]
        numpy = sys.modules.get("numpy")
        is_array = numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic))
        if is_array and value.dtype.kind in _NUMERIC_KINDS:
            shape = list(value.shape) if numpy and kind is numpy.ndarray else None
            return ["array", value.dtype.str, shape, *self._append(value.tobytes())]
        return self.other(value)

    def _append(self, data: Buffer) -> tuple[int, int]:
        self.blob += data
        return len(self.blob) - len(data), len(self.blob)

    def other(self, value: Any) -> Any:
        raise NotPlain(type(value))

    def cyclic(self, value: Any) -> Any:
        raise NotPlain(type(value))


class Decoder:
    """Decodes plain data. Subclasses allow more tags by adding to `tags`."""

    def __init__(self, blob: Buffer = b"") -> None:
        self.blob = blob
        self.tags: dict[str, Callable[..., Any]] = {}

    def decode(self, node: Any) -> Any:
        if type(node) in _SELF_DESCRIBING:
            return node
        try:
            if type(node) is not list:
                raise TypeError(type(node).__name__)
            tag, *fields = node
            return self.tags[tag](*fields) if tag in self.tags else self._plain(tag, fields)
        except (TypeError, ValueError, LookupError, OverflowError, RecursionError) as error:
            raise BadFrame(f"a reply holds a malformed value ({error!r:.200})") from None

    def _plain(self, tag: str, fields: list[Any]) -> Any:
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](list(map(self.decode, fields)))
        match tag, fields:
            case "dict", _:
                items = list(map(self.decode, fields))
                return dict(zip(items[::2], items[1::2], strict=True))
            case "complex", [real, imag]:
                return complex(real, imag)
            case "bytes", [start, stop]:
                return bytes(self.blob[start:stop])
            case "bytearray", [start, stop]:
                return bytearray(self.blob[start:stop])
            case "slice", _:
                return slice(*map(self.decode, fields))
            case "range", _:
                return range(*fields)
            case "dtype", [name]:
                return DTYPES[name]
            case "layout", [name]:
                return TORCH_LAYOUTS[name]
            case "factory", [name]:
                return _FACTORIES[name]
            case "device", [str(name)]:
                return _device(name)
            case "array", [str(dtype), shape, start, stop]:
                return _array(dtype, shape, bytearray(self.blob[start:stop]))
        raise ValueError(f"{tag!r} is not on the allow-list")


def _device(name: str) -> torch.device:
    try:
        return torch.device(name)
    except RuntimeError as error:
        raise ValueError(error) from None


def _array(dtype: str, shape: list[int] | None, data: bytearray) -> Any:
    if not (dtype[0] in "<>|" and dtype[1] in _NUMERIC_KINDS and dtype[2:].isdecimal()):
        raise ValueError(f"arrays of {dtype!r} are not on the allow-list")
    import numpy

    array = numpy.frombuffer(data, dtype=dtype)
    return array[0] if shape is None else array.reshape(shape)


def class_name(kind: type) -> list[str]:
    return [str(kind.__module__), kind.__qualname__]


def describe_error(error: BaseException, *, with_traceback: bool = False) -> ErrorReport:
    """What the client needs to raise an error of the same type."""
    described: ErrorReport = {
        "classes": [class_name(kind) for kind in type(error).__mro__],
        "message": str(error),
    }
    if with_traceback:
        trace, ours = error.__traceback__, f"<{__name__.partition('.')[0]}."
        while trace and trace.tb_next and trace.tb_frame.f_code.co_filename.startswith(ours):
            trace = trace.tb_next
        described["traceback"] = "".join(traceback.format_exception(type(error), error, trace))
        if _is_plain(error.args):
            described["args"] = Encoder().encode(error.args)
    # A class with its own `__str__` needs them.
    if attributes := {name: value for name, value in vars(error).items() if _is_plain(value)}:
        described["attributes"] = Encoder().encode(attributes)
    return described


def _is_plain(value: Any) -> bool:
    try:
        (encoder := Encoder()).encode(value)
    except NotPlain:
        return False
    return not encoder.blob
