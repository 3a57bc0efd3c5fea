"""Pickles a loader's data set for a worker, with its paths leading to the copies there."""

import hashlib
import io
import mmap
import os
import sys
import types
from pathlib import PurePath
from typing import Any

import torch

from ...errors import RemoteError
from ...tensors.targets import Target
from ..modules import PROXIES
from ..pickling import Packer
from .paths import Paths


class CannotMove(RemoteError):
    """Its message completes "A DataLoader runs on this machine, because"."""


class DataPacker(Packer):
    """Arrays and tensors are set aside, so that a data set that stays here is not copied."""

    def __init__(self, target: Target, paths: Paths) -> None:
        super().__init__(PROXIES, target, lambda _: None)
        self.paths = paths
        self.names: set[str] = set()  # Those that its own code uses.
        self.variables: set[str] = set()  # Of the environment, which that code may read.
        self.shares_memory = False
        self._arrays: dict[int, tuple[int, Any]] = {}
        self._numpy: Any = sys.modules.get("numpy")

    def persistent_id(self, value: Any) -> str | int | None:
        kind = type(value)
        if kind is str:
            return None if (there := self.paths.translate(value)) is value else there
        if kind is tuple or kind is int:
            return None
        if kind is torch.Tensor and value.is_cpu:
            self.shares_memory |= value.layout is torch.strided and value.is_shared()
        elif not (self._is_array(value) and value.dtype.kind in "biufc") or _mapping_of(value):
            return None
        return self._arrays.setdefault(id(value), (len(self._arrays), value))[0]

    def _is_array(self, value: Any) -> bool:
        return bool(self._numpy) and type(value) in (self._numpy.ndarray, self._numpy.memmap)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, PurePath):
            self.paths.translate(str(value), is_path=True)  # Even a bare word is one here.
            return type(value), (str(value),)
        if isinstance(value, torch.Tensor) and value.is_cpu:
            return NotImplemented
        if isinstance(value, torch.Generator) and value.device.type == "cpu":
            return value.__reduce__()
        if isinstance(value, types.CodeType):
            return super().reducer_override(self._translated(value))
        if self._numpy and type(value) is self._numpy.str_:
            return type(value), (str(value),)
        if self._is_array(value):
            if value.dtype.kind == "U":
                return self._numpy.array, (value.tolist(), str)
            if mapping := _mapping_of(value):
                return self._mapped(value, *mapping)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
            # With no tracking id, it never shares a class, or its globals, with another pickle.
            return reduced[0], (*reduced[1][:-2], None, reduced[1][-1]), *reduced[2:]
        return reduced

    def _translated(self, code: types.CodeType) -> types.CodeType:
        def translated(constant: Any) -> Any:
            if isinstance(constant, types.CodeType):
                return self._translated(constant)
            if isinstance(constant, (tuple, frozenset)):
                return type(constant)(map(translated, constant))
            if not isinstance(constant, str):
                return constant
            if constant in names:
                self.variables.add(constant)
            return self.paths.translate(constant)

        names = set(os.environ) if {"environ", "getenv"} & set(code.co_names) else ()
        self.names.update(code.co_names)
        return code.replace(co_consts=translated(code.co_consts))

    def _mapped(self, array: Any, whole: Any) -> Any:
        """The worker maps its own copy of the file."""
        if whole.mode != "r":  # Its changes need not show in the file's times.
            raise ValueError(f"it maps {whole.filename} for writing. Open that with mode='r'")
        if array is whole:
            order = "C" if array.flags.c_contiguous else "F"
            file = os.fspath(array.filename), array.dtype, array.mode, array.offset
            return self._numpy.memmap, (*file, array.shape, order)
        offset = array.ctypes.data - whole.ctypes.data
        return self._numpy.ndarray, (array.shape, array.dtype, whole, offset, array.strides)

    def pickle(self, value: Any) -> bytes:
        try:
            return self.pack(value, "it")
        except TypeError as error:
            raise CannotMove(f"it cannot be pickled: {error.__cause__ or error}") from None
        except Exception as error:
            self.target.session.check()
            raise CannotMove(f"it cannot be sent: {error}") from None

    def package(self, data: bytes) -> "Package":
        if outside := self.paths.outside:
            raise CannotMove(
                f"it names {outside!r}, which has no copy on the worker. Give that folder to "
                "--data or dev.push too"
            )
        if any(kind != "code" for kind, *_ in self.attachments):
            raise CannotMove("it holds a remote tensor, device or object. Keep those in the loop")
        buffer = io.BytesIO()
        if arrays := [array for _, array in self._arrays.values()]:
            torch.save(arrays, buffer, pickle_protocol=5)  # Pickle would repeat a shared storage.
        return Package(data, buffer.getvalue(), self.inputs)


def _mapping_of(array: Any) -> tuple[Any] | None:
    """The `numpy.memmap` of a file that it is a part of, if it agrees with that file."""
    while hasattr(array.base, "base"):
        array = array.base
    is_file = isinstance(array.base, mmap.mmap) and getattr(array, "filename", None)
    return (array,) if is_file and array.mode != "c" else None


class Package:
    def __init__(self, data: bytes, arrays: bytes, code: list[types.CodeType]) -> None:
        self.parts = data, arrays, code
        self.size = len(data) + len(arrays)

    def identity(self) -> object:
        data, arrays, code = self.parts
        return hashlib.sha256(data).digest(), hashlib.sha256(arrays).digest(), code
