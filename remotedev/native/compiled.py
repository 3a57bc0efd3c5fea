"""The compiled core: torch's supported way to add a device."""

import ctypes
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from .. import internals
from ..protocol.internals import storage_identity
from ..protocol.tensors import Layout, extent
from .base import TYPE, Services, sample_of, unsupported_dtype

_SCHEMAS = {
    "require_device": "(int index) -> ()",
    "synchronize": "(int index) -> ()",
    "record_event": "(int index, bool is_timed) -> Tensor",
    "is_idle": "(int index) -> bool",
    "query_event": "(Tensor token) -> bool",
    "synchronize_event": "(Tensor token) -> ()",
    "milliseconds_between": "(Tensor start, Tensor end) -> float",
    "mark": "() -> Tensor",
    "microseconds_between": "(Tensor start, Tensor end) -> float",
    "allocate": "(int index, int nbytes) -> Tensor",
    "resize_storage": "(Storage storage, int nbytes) -> ()",
    "new_generator": "(int index) -> Tensor",
    "get_random": "(int index, int handle, str part) -> int",
    "set_random": "(int index, int handle, str part, int value) -> ()",
    "get_random_state": "(int index, int handle) -> Tensor",
    "set_random_state": "(int index, int handle, int[] state) -> ()",
}


class CompiledCore:
    def __init__(self, path: Path) -> None:
        self.description = f"compiled, at {path}"
        self._library = library = ctypes.PyDLL(str(path))
        self._codes: dict[torch.dtype, int] = {}
        pointer = ctypes.c_void_p
        library.dtype_code.argtypes = library.generator_handle.argtypes = [pointer]
        library.generator_handle.restype = ctypes.c_int64
        library.make_tensor.argtypes = [ctypes.c_char_p, pointer]
        library.make_tensor.restype = library.wrap_default_generator.restype = ctypes.py_object
        library.set_nbytes.argtypes = [pointer, ctypes.c_size_t]

    def install(self, module: ModuleType, services: Services) -> None:
        self._services = torch.library.Library("remotedev", "DEF")
        for name, schema in _SCHEMAS.items():
            self._services.define(name + schema)
            service = getattr(services, name)
            internals.install_kernel(self._services, name, "PrivateUse1", service, False)
        if TYPE.is_cuda:
            vars(torch)["remote"] = module
            self._library.install_as_cuda()
        else:
            internals.name_device_type(TYPE.name, module)
            self._library.install()

    def set_devices(self, count: int, default: int) -> None:
        self._library.set_devices(count, default)

    def current_device(self) -> int:
        return int(self._library.current_device())

    def choose_device(self, index: int) -> None:
        self._library.choose_device(index)

    def visit_device(self, index: int) -> None:
        self._library.visit_device(index)

    def maker(self, index: int, layout: Layout) -> Callable[[int], torch.Tensor]:
        dtype, shape, strides = layout[:3]
        if dtype not in self._codes:
            sample = sample_of(dtype)
            self._codes[dtype] = self._library.dtype_code(internals.tensor_identity(sample))
        if (code := self._codes[dtype]) < 0:
            raise unsupported_dtype(dtype)
        numbers = index, code, extent(layout), len(shape), *shape, *strides
        return partial(self._library.make_tensor, struct.pack(f"{len(numbers)}q", *numbers))

    def set_nbytes(self, storage: Any, nbytes: int) -> None:
        self._library.set_nbytes(storage_identity(storage), nbytes)

    def default_generator(self, index: int) -> torch.Generator:
        generator: torch.Generator = self._library.wrap_default_generator(index)
        return generator

    def generator_handle(self, generator: torch.Generator) -> int | None:
        if generator.device.type != TYPE.name:
            return None
        return int(self._library.generator_handle(internals.generator_identity(generator)))
