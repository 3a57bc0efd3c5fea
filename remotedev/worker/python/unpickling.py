"""Loads the client's pickles, and notices when a call changes something that came by value."""

import hashlib
import importlib
import io
import pickle
import sys
import types
from functools import partial
from typing import Any

import torch

_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype})
_BY_IDENTITY = (torch.Tensor, type, types.FunctionType, types.ModuleType)


class Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, attachments: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._attachments = attachments

    def find_class(self, module: str, name: str) -> Any:
        if module == "remotedev.proxies.pickling":
            return {
                "attached": partial(_attached, self._attachments),
                "if_installed": _if_installed,
            }[name]
        try:
            return super().find_class(module, name)
        except ModuleNotFoundError as error:
            raise missing_package(error) from None


def _attached(attachments: list[Any], index: int, attributes: dict[str, Any] | None = None) -> Any:
    # Not a method: the unpickler would remember it, and the cycle would keep tensors alive.
    if attributes:
        vars(attachments[index]).update(attributes)
    return attachments[index]


def missing_package(error: ModuleNotFoundError) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f"No module named {error.name!r} on the worker. Install its package for {sys.executable}.",
        name=error.name,
    )


def _if_installed(module: str, name: str | None) -> Any:
    try:
        found = importlib.import_module(module)
    except ImportError:
        return None
    return getattr(found, name) if name else found


class _Digester(pickle.Pickler):
    def __init__(self, buffer: io.BytesIO, shared: dict[int, Any]) -> None:
        super().__init__(buffer, 5)
        self._shared = shared

    def persistent_id(self, item: Any) -> Any:
        if type(item) in (str, bytes):  # By value, because pickle would compare identities.
            return hash(item)
        if type(item) not in _IMMUTABLE and (
            id(item) in self._shared or isinstance(item, _BY_IDENTITY)
        ):
            self._shared[id(item)] = item  # Alive, so that its id is not reused.
            return id(item)
        return None


class Watch:
    """Digests of a call's arguments. Tensors, code and attachments count by identity alone."""

    def __init__(self, arguments: dict[Any, Any], attachments: list[Any]) -> None:
        self._shared = dict(zip(map(id, attachments), attachments, strict=True))
        self._arguments = {
            key: value
            for key, value in arguments.items()
            if type(value) not in _IMMUTABLE and id(value) not in self._shared
        }
        self._before = {key: self._digest(value) for key, value in self._arguments.items()}

    def changed(self) -> list[Any]:
        items = self._arguments.items()
        return [key for key, value in items if self._digest(value) != self._before[key]]

    def _digest(self, value: object) -> bytes | None:
        buffer = io.BytesIO()
        try:
            _Digester(buffer, self._shared).dump(value)
        except Exception:  # What the call put in it cannot be pickled, which is a change too.
            return None
        return hashlib.sha1(buffer.getbuffer(), usedforsecurity=False).digest()
