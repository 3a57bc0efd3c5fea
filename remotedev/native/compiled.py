"""The compiled core: torch's supported way to add a device."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter
from types import ModuleType
from typing import Any

import torch

from .. import internals
from ..protocol.internals import storage_identity, tensor_identity
from ..protocol.tensors import TensorMeta, extent
from ..session import handles, threads
from ..wire import checksums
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
    "share_random": "(int index, int source, int destination) -> ()",
    "ask_plan_cache": "(int index, str action, int[] arguments) -> int",
    "get_random_state": "(int index, int handle) -> Tensor",
    "set_random_state": "(int index, int handle, int[] state) -> ()",
}


def _packed(numbers: Sequence[int]) -> bytes:
    return struct.pack(f"{len(numbers)}q", *numbers)


def _parts(name: str) -> tuple[bytes, ...]:
    """An op's name and its overload."""
    return name.encode().partition(b".")[::2]


class CompiledCore:
    def __init__(self, path: Path) -> None:
        self.description = f"compiled, at {path}"
        self._library = library = ctypes.PyDLL(str(path))
        checksums.use(library)
        self._errors: list[BaseException] = []  # That Python raised while the core was calling it.
        self._codes: dict[torch.dtype, int] = {}
        pointer = ctypes.c_void_p
        library.dtype_code.argtypes = library.generator_handle.argtypes = [pointer]
        library.generator_handle.restype = ctypes.c_int64
        library.make_tensor.argtypes = [ctypes.c_char_p, pointer]
        library.make_tensor.restype = library.wrap_default_generator.restype = ctypes.py_object
        library.set_nbytes.argtypes = [pointer, ctypes.c_size_t]
        text, anything, size = ctypes.c_char_p, ctypes.py_object, ctypes.c_size_t
        library.tensors_at.argtypes, library.tensors_at.restype = [ctypes.c_int64], anything
        library.cache_plan.argtypes = [text, anything, anything, ctypes.c_int64, text, size]
        library.cache_casts.argtypes = [text, text, size]
        library.cache_casts.restype = library.is_missing_plan.restype = ctypes.c_bool
        self.is_missing_plan: Callable[[bytes], bool] = library.is_missing_plan
        library.is_missing_redirect.restype = ctypes.c_bool
        self.is_missing_redirect: Callable[[bytes], bool] = library.is_missing_redirect
        library.notice_settings.restype = ctypes.c_bool
        library.call_with_blank_state.argtypes, library.call_with_blank_state.restype = (
            [anything],
            anything,
        )
        self.call_with_blank_state: Callable[[Callable[[], Any]], Any] = (
            library.call_with_blank_state
        )
        self.notice_settings: Callable[[], bool] = library.notice_settings
        self.forget_settings: Callable[[], None] = library.forget_settings
        self.start_predicting: Callable[[], None] = library.start_predicting

    def _raise_error(self) -> None:
        raise self._errors.pop()

    def install(self, module: ModuleType, services: Services) -> None:
        self.services = services
        self._service_ops = torch.library.Library("remotedev", "DEF")
        for name, schema in (_SCHEMAS | {"raise_error": "() -> ()"}).items():
            self._service_ops.define(name + schema)
            service = getattr(services, name, self._raise_error)
            internals.install_kernel(self._service_ops, name, "PrivateUse1", service, False)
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

    def _code_of(self, dtype: torch.dtype) -> int:
        if dtype not in self._codes:
            sample = sample_of(dtype)
            self._codes[dtype] = self._library.dtype_code(tensor_identity(sample))
        if (code := self._codes[dtype]) < 0:
            raise unsupported_dtype(dtype)
        return code

    def description_of(self, index: int, meta: TensorMeta) -> tuple[int, ...]:
        dtype, shape, strides = meta[:3]
        return index, self._code_of(dtype), extent(meta), len(shape), *shape, *strides

    def maker(self, index: int, meta: TensorMeta) -> Callable[[int], torch.Tensor]:
        return partial(self._library.make_tensor, _packed(self.description_of(index, meta)))

    def storage_at(self, handle: int) -> torch.UntypedStorage | None:
        """For a tensor that the fast path made."""
        return next((x.untyped_storage() for x in self._library.tensors_at(handle)), None)

    def connect_fast_path(self, follow_settings: Callable[[bool], None], new_tensors: Any) -> None:
        shared = (
            self._errors,
            handles.live,
            handles.next_handle,
            follow_settings,
            new_tensors,
            perf_counter,
            threads.MAIN,
        )
        self._library.share(ctypes.py_object(shared))

    def register_plan_fast_path(self, name: str, exact: bool) -> str:
        """Returns the dispatch key under which the op's Python kernel gets the misses."""
        self._library.register_plan_fast_path(name.encode(), exact)
        return "PrivateUse3"

    def register_autocast_fast_path(self, name: str) -> str:
        self._library.register_autocast_fast_path(name.encode())
        return "PrivateUse2"

    def register_redirect_fast_path(self, name: str, *, for_autograd: bool) -> str:
        self._library.register_redirect_fast_path(
            name.encode(), *_parts(f"aten::{name}"), for_autograd
        )
        return "AutogradPrivateUse3" if for_autograd else "PrivateUse3"

    def borrow_from_cpu(self, name: str) -> None:
        self._library.borrow_from_cpu(name.encode())

    def cache_plan(
        self, name: bytes, command: Any, objects: tuple[Any, ...], flags: int, steps: list[int]
    ) -> None:
        self._library.cache_plan(name, command, objects, flags, _packed(steps), len(steps))

    def cache_casts(self, name: str, dtypes: list[torch.dtype]) -> bool:
        codes = bytes(map(self._code_of, dtypes))
        return bool(self._library.cache_casts(name.encode(), codes, len(codes)))

    def cache_redirect(self, name: bytes, steps: tuple[Any, ...]) -> None:
        self._library.cache_redirect(name, ctypes.py_object(steps))

    def set_nbytes(self, storage: Any, nbytes: int) -> None:
        self._library.set_nbytes(storage_identity(storage), nbytes)

    def pin(self, address: int, nbytes: int) -> bool:
        """Make existing memory say that it is pinned. False if it does already."""
        return bool(self._library.pin(ctypes.c_void_p(address), ctypes.c_size_t(nbytes)))

    def unpin(self, address: int) -> bool:
        return bool(self._library.unpin(ctypes.c_void_p(address)))

    def default_generator(self, index: int) -> torch.Generator:
        generator: torch.Generator = self._library.wrap_default_generator(index)
        return generator

    def generator_handle(self, generator: torch.Generator) -> int | None:
        if generator.device.type != TYPE.name:
            return None
        return int(self._library.generator_handle(internals.generator_identity(generator)))
