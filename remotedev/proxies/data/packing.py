"""Pickles a loader's data set for a worker, and finds the paths in it."""

import ctypes
import hashlib
import io
import mmap
import os
import pickle
import sys
import types
import zlib
from pathlib import PurePath
from typing import Any

import torch

from ...errors import RemoteError
from ...protocol.tensors import to_bytes
from ...tensors.targets import Target
from ..modules import PROXIES
from ..pickling import Packer, attached
from .paths import Paths


class CannotMove(RemoteError):
    """Its message completes "A DataLoader runs on this machine, because"."""


class _Pickler(Packer):
    def __init__(self, target: Target) -> None:
        super().__init__(PROXIES, target, lambda _: None)
        self._numpy: Any = sys.modules.get("numpy")

    def _is_array(self, value: Any) -> bool:
        return bool(self._numpy) and type(value) in (self._numpy.ndarray, self._numpy.memmap)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_cpu:
            return NotImplemented
        if value is torch.default_generator:
            return getattr, (torch, "default_generator")
        if isinstance(value, torch.Generator) and value.device.type == "cpu":
            return value.__reduce__()
        if self._is_array(value) and (mapping := _mapping_of(value)):
            return self._mapped(value, *mapping)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
            # With no tracking id, it never shares a class, or its globals, with another pickle.
            return reduced[0], (*reduced[1][:-2], None, reduced[1][-1]), *reduced[2:]
        return reduced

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


class Fingerprinter(_Pickler):
    """It runs before each batch, so it looks at no string and copies no array."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided:
            return tuple, ((value.shape, value.dtype, zlib.crc32(to_bytes(value.detach()))),)
        if self._is_array(value) and value.dtype.kind in "biufc" and not _mapping_of(value):
            content = zlib.crc32(self._numpy.ascontiguousarray(value))
            return tuple, ((value.shape, value.dtype.str, content),)
        return super().reducer_override(value)

    def of(self, value: Any) -> object:
        return hashlib.sha256(self.pickle(value)).digest(), self.inputs


class DataPacker(_Pickler):
    """Arrays and tensors are set aside, so that a data set that stays here is not copied."""

    def __init__(self, target: Target, paths: Paths) -> None:
        super().__init__(target)
        self.paths = paths
        self.names: set[str] = set()  # Those that its own code uses.
        self.shares_memory = self.holds_generator = False
        # Hugging Face shares an epoch, but reads it only as a pass begins.
        self.epochs: set[int] = set()
        self._arrays: dict[int, tuple[int, Any]] = {}

    def persistent_id(self, value: Any) -> int | None:
        kind = type(value)
        if kind is str:
            self.paths.examine(value)
        if kind is str or kind is tuple or kind is int:
            return None
        is_array = self._is_array(value) and not _mapping_of(value)
        if is_array or (isinstance(value, torch.Tensor) and value.is_cpu):
            self.shares_memory |= id(value) not in self.epochs and _is_shared(value)
            if value.dtype.kind in "biufc" if is_array else kind is torch.Tensor:
                return self._arrays.setdefault(id(value), (len(self._arrays), value))[0]
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, PurePath):
            self.paths.examine(str(value), is_path=True)  # Even a bare word is one here.
            return type(value), (str(value),)
        if isinstance(value, types.CodeType):
            self._examine(value)
        elif self._numpy and isinstance(value, (self._numpy.ndarray, self._numpy.str_)):
            if value.dtype.kind == "U":
                self._examine(tuple(value.ravel().tolist()))
        if type(value).__module__ == "datasets.iterable_dataset" and hasattr(value, "_epoch"):
            self.epochs.add(id(value._epoch))
        self.holds_generator |= isinstance(value, torch.Generator)
        self.shares_memory |= type(value).__module__ == "multiprocessing.shared_memory"
        return super().reducer_override(value)

    def _examine(self, constant: Any) -> None:
        if isinstance(constant, types.CodeType):
            self.names.update(constant.co_names)
            self._examine(constant.co_consts)
        elif isinstance(constant, (tuple, frozenset)):
            for each in constant:
                self._examine(each)
        elif isinstance(constant, str):
            self.paths.examine(constant)

    def package(self, data: bytes) -> "Package":
        if table := self.paths.table:
            raise CannotMove(
                f"its Arrow files are in {os.path.dirname(table)!r}, which has no copy on the "
                "worker. Give that folder to --data or dev.push too, or pass load_dataset a "
                "cache_dir in a folder that has one"
            )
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


def _is_shared(value: Any) -> bool:
    """Whether a forked process would see writes to this array or tensor."""
    while not isinstance(value, torch.Tensor) and getattr(value, "base", None) is not None:
        if getattr(value, "mode", None) == "c":
            return False
        value = value.base
    if isinstance(value, torch.Tensor):
        return value.layout is torch.strided and value.is_shared()
    return isinstance(value.obj if type(value) is memoryview else value, (mmap.mmap, ctypes.Array))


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

    def load(self) -> Any:
        """A copy of what was sent, as it was then."""
        data, saved, code = self.parts
        arrays: Any = saved and torch.load(io.BytesIO(saved), weights_only=False)

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, key: int) -> Any:
                return arrays[key]

            def find_class(self, module: str, name: str) -> Any:
                found = super().find_class(module, name)
                return code.__getitem__ if found is attached else found

        return Unpickler(io.BytesIO(data)).load()

    def identity(self) -> object:
        data, arrays, code = self.parts
        return hashlib.sha256(data).digest(), hashlib.sha256(arrays).digest(), code
