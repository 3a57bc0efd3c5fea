"""Stands in for the compiled core where that cannot be built, with what Python can reach.

To torch's C++ the current device is then always 0, and there is no allocator or generator.
`patches.table` puts the replacements at the end of this file in the way of the calls that
would notice.
"""

import copyreg
import ctypes
import functools
import mmap
import platform
import struct
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from .. import internals
from ..protocol.internals import storage_identity, torch_version
from ..protocol.tensors import TensorMeta
from .base import TYPE, Services, is_remote, sample_of, unsupported_dtype

TESTED_TORCH = {(2, 10), (2, 13), (2, 14), (2, 16)}
_WORD = ctypes.sizeof(ctypes.c_void_p)


class _ThreadState(threading.local):
    index: int | None = None
    has_chosen = False


class FallbackCore:
    def __init__(self, reason: str) -> None:
        self.description = f"the fallback, since {reason}"
        self._thread = _ThreadState()
        self._default = 0
        self._generators: weakref.WeakValueDictionary[int, _Generator]
        self._generators = weakref.WeakValueDictionary()

    def install(self, module: ModuleType, services: Services) -> None:
        self.services = services
        internals.set_up_python_backend(TYPE.name, module)
        if problem := _harden_guard():
            warnings.warn(
                f"remotedev's core is {self.description}. That is not safe {problem}: Ctrl-C "
                "during training, or an error in a backward hook, may abort this process.",
                stacklevel=2,
            )
        self._kernels = torch.library.Library("aten", "IMPL")
        internals.install_kernel(
            self._kernels, "_pin_memory", "CPU", lambda x, *_: x.clone(), False
        )

    def set_devices(self, count: int, default: int) -> None:
        self._default = default

    def current_device(self) -> int:
        return self._default if self._thread.index is None else self._thread.index

    def choose_device(self, index: int) -> None:
        self._thread.has_chosen |= self._thread.index is None
        self.visit_device(index)

    def visit_device(self, index: int) -> None:
        self._thread.index = index if self._thread.has_chosen or index != self._default else None

    def maker(self, index: int, meta: TensorMeta) -> Callable[[int], torch.Tensor]:
        return _Capsules(index, meta).tensor_at

    def set_nbytes(self, storage: Any, nbytes: int) -> None:
        ctypes.c_int64.from_address(storage_identity(storage) + _size_offset()).value = nbytes

    def generator_handle(self, generator: torch.Generator) -> int | None:
        ours = self._generators.get(internals.generator_identity(generator))
        return ours.handle if ours else None

    def new_generator(self, device: torch.device) -> "_Generator":
        index = self.current_device() if device.index is None else device.index
        made = _Generator(self.services, index)
        self._generators[internals.generator_identity(made)] = made
        return made


# The guard

# mov eax, 20; xor edx, edx; ret. As a device type, a device or a stream, that is ours with index 0.
_CONSTANT_ANSWER = bytes.fromhex("b814000000 31d2 c3")
# From type() to exchangeStream() in c10/core/impl/DeviceGuardImplInterface.h.
REPLACED_METHODS = 10
_COPIED_METHODS = 48  # More than it has.
_WORDS_BEFORE = 2  # A C++ method table keeps type information ahead of its first method.


def _harden_guard() -> str | None:
    """Torch's guard for Python backends calls Python from C++ that must not throw.

    Its answers are constants, so its methods are pointed at three instructions that return them.
    Returns where that cannot be done, if it cannot.
    """
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return f"on {platform.system()} {platform.machine()}"
    if torch_version() not in TESTED_TORCH:
        return f"with torch {torch.__version__}"
    code, copy = _permanent_page(), _permanent_page()
    ctypes.memmove(code, _CONSTANT_ANSWER, len(_CONSTANT_ANSWER))
    page = ctypes.c_void_p(code), ctypes.c_size_t(mmap.PAGESIZE)
    if ctypes.CDLL(None).mprotect(*page, mmap.PROT_READ | mmap.PROT_EXEC):
        return "where executable memory is forbidden"
    methods = ctypes.c_void_p.from_address(internals.registered_guard())
    size = (_WORDS_BEFORE + _COPIED_METHODS) * _WORD
    ctypes.memmove(copy, (methods.value or 0) - _WORDS_BEFORE * _WORD, size)
    first = copy + _WORDS_BEFORE * _WORD
    (ctypes.c_void_p * REPLACED_METHODS).from_address(first)[:] = [code] * REPLACED_METHODS
    methods.value = first
    return None


def _permanent_page() -> int:
    page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(page))  # Torch uses it during interpreter exit.
    return ctypes.addressof(ctypes.c_char.from_buffer(page))


# Tensors

_EXTENSION_DEVICE = 12
_CAPSULE_NAME = b"dltensor"
_HEADER_BYTES = 64  # A DLManagedTensor. Its last three fields, the deleter among them, stay zero.
_DESCRIPTION = struct.Struct("iii4sPP")  # device type and index, rank, dtype, shape, strides
_fill_header = struct.Struct(f"Q{_DESCRIPTION.size}s").pack_into

_python = ctypes.PyDLL(None)
_new_capsule, _calloc = _python.PyCapsule_New, _python.PyMem_RawCalloc
_new_capsule.restype = ctypes.py_object
_calloc.restype, _calloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t] * 2
_idle_headers: list[tuple[Any, Any]] = []


def _new_header() -> tuple[Any, Any]:
    # Never freed: torch reads the deleter when a tensor dies, even during interpreter exit.
    header = (ctypes.c_char * _HEADER_BYTES).from_address(_calloc(1, _HEADER_BYTES))
    return memoryview(header), ctypes.byref(header)


@functools.cache
def _dlpack_dtype(dtype: torch.dtype) -> bytes:
    pointer_in = _python.PyCapsule_GetPointer
    pointer_in.restype, pointer_in.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    try:
        capsule = internals.to_dlpack(sample_of(dtype))
    except (RuntimeError, BufferError):
        raise unsupported_dtype(dtype) from None
    return ctypes.string_at(pointer_in(capsule, _CAPSULE_NAME) + 20, 4)


class _Capsules:
    """A DLPack capsule makes a tensor and its storage in one call, on any device index."""

    def __init__(self, index: int, meta: TensorMeta) -> None:
        dtype, shape, strides = meta[:3]
        self._numbers = struct.pack(f"{2 * len(shape)}q", *shape, *strides)
        start = ctypes.cast(self._numbers, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
        self._description = _DESCRIPTION.pack(
            _EXTENSION_DEVICE,
            index,
            len(shape),
            _dlpack_dtype(dtype),
            start,
            start + 8 * len(shape),
        )

    def tensor_at(self, address: int) -> torch.Tensor:
        try:
            header = _idle_headers.pop()
        except IndexError:
            header = _new_header()
        _fill_header(header[0], 0, address, self._description)
        tensor: torch.Tensor = internals.from_dlpack(_new_capsule(header[1], _CAPSULE_NAME, None))
        _idle_headers.append(header)
        return tensor


@functools.cache
def _size_offset() -> int:
    """Where a C++ storage keeps its size, found by looking at one whose size is known."""
    probe = torch.UntypedStorage(12347)
    words = (ctypes.c_int64 * 12).from_address(storage_identity(probe))
    return list(words).index(probe.nbytes()) * _WORD


# Generators


class _Generator(torch.Generator):
    """To torch this is a CPU generator, which our kernels recognise and swap for the worker's."""

    def __new__(cls, *_: Any) -> "_Generator":
        return super().__new__(cls, "cpu")  # type: ignore[call-arg]

    def __init__(self, services: Services, index: int) -> None:
        self._services, self._index = services, index
        self._token = services.new_generator(index)
        self.handle = self._token.untyped_storage().data_ptr()

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device(TYPE.name, self._index)

    def initial_seed(self) -> int:
        return self._services.get_random(self._index, self.handle, "seed") % 2**64

    def manual_seed(self, seed: int) -> "_Generator":
        super().manual_seed(seed)  # It refuses what is not a seed.
        self._services.set_random(self._index, self.handle, "seed", super().initial_seed())
        return self

    def seed(self) -> int:
        self.manual_seed(drawn := super().seed())
        return drawn

    def get_state(self) -> torch.Tensor:
        return self._services.get_random_state(self._index, self.handle)

    def set_state(self, state: torch.Tensor) -> "_Generator":
        if not isinstance(state, torch.Tensor) or state.dtype != torch.uint8:
            raise TypeError("an RNG state must be a torch.ByteTensor")
        self._services.set_random_state(self._index, self.handle, state.tolist())
        return self

    def graphsafe_get_state(self) -> torch.Generator:
        return torch.Generator(self.device).graphsafe_set_state(self)

    def graphsafe_set_state(self, state: Any) -> "_Generator":
        if state.device != self.device:
            raise RuntimeError(f"Expected a generator of {self.device}, but got {state.device}")
        self._services.share_random(self._index, state.handle, self.handle)
        return self

    def clone_state(self) -> torch.Generator:
        return torch.Generator(self.device).set_state(self.get_state())

    def __setstate__(self, state: torch.Tensor) -> None:  # type: ignore[override]
        self.set_state(state)

    def __reduce__(self) -> Any:
        return copyreg.dispatch_table[internals.NativeGenerator](self)


# Replacements. Each takes what it replaces.


def generator_class(core: Any, native: Any) -> Any:
    class Choosing(type(native)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not Generator:
                return super().__call__(*args, **kwargs)
            device: Any = args[0] if args else kwargs.get("device")
            return (
                core.new_generator(torch.device(device))
                if is_remote(device)
                else native(*args, **kwargs)
            )

        def __instancecheck__(cls, value: object) -> bool:
            return (
                isinstance(value, native)
                if cls is Generator
                else bool(super().__instancecheck__(value))
            )

    class Generator(native, metaclass=Choosing):  # type: ignore[misc]
        __module__, __qualname__ = "torch", "Generator"

    return Generator


def storage_constructor(native: Any) -> Any:
    def construct(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_remote(kwargs.get("device")):
            return native(cls, *args, **kwargs)
        contents = args[0] if args else kwargs.get("size", 0)
        make: Any = torch.empty if isinstance(contents, int) else torch.tensor
        return make(contents, dtype=torch.uint8, device=kwargs["device"]).untyped_storage()

    return staticmethod(construct)


def empty_storage(native: Any) -> Any:
    def new(storage: Any) -> Any:
        return (
            type(storage)(0, device=storage.device)
            if is_remote(storage.device)
            else native(storage)
        )

    return new


def storage_resize(services: Services, native: Any) -> Any:
    def resize_(storage: Any, nbytes: int) -> Any:
        if not is_remote(storage.device):
            return native(storage, nbytes)
        services.resize_storage(storage, nbytes)
        return storage

    return resize_


def on_own_device(native: Any) -> Any:
    is_legacy = native.__name__ == "new"

    @functools.wraps(native)
    def construct(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.is_cpu or self.device.type != TYPE.name or kwargs.get("device") is not None:
            return native(self, *args, **kwargs)
        if is_legacy and self.layout is not torch.strided:
            return native(self, *args, **kwargs)
        if is_legacy and not args:
            return self.new_empty(0)
        if is_legacy and torch.is_storage(args[0]):
            return self.new_empty(0).set_(args[0])
        if is_legacy and len(args) == 1 and torch.is_tensor(args[0]):
            return args[0].view_as(args[0])
        return native(self, *args, **kwargs | {"device": self.device})

    return construct
