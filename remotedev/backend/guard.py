"""The device guard: what torch asks for the current device and stream, often in every op.

Torch's guard for Python backends calls into Python from C++ that must not throw. A Ctrl-C that
lands there, or an exception on its way out of a backward hook, aborts the process. Its answers
are constants, so those methods are pointed at three instructions that return them.
"""

import ctypes
import mmap
import platform
import warnings

from . import internals

# Returns device type 20 with index 0, and stream id 0, in the two result registers. Read as a
# device type, a device or a stream, that is the right answer.
_X86 = bytes.fromhex("b814000000 31d2 c3")  # mov eax, 20; xor edx, edx; ret
_ARM = bytes.fromhex("800280d2 010080d2 c0035fd6")  # mov x0, 20; mov x1, 0; ret
_CODE = {"x86_64": _X86, "aarch64": _ARM, "arm64": _ARM}

# From type() to exchangeStream() in c10/core/impl/DeviceGuardImplInterface.h.
REPLACED_METHODS = 10
_COPIED_METHODS = 48  # More than it has.
_WORDS_BEFORE = 2  # A C++ method table keeps type information ahead of its first method.
_WORD = ctypes.sizeof(ctypes.c_void_p)


def make_native() -> None:
    """Call once torch's Python guard is registered."""
    try:
        code = _executable(_CODE[platform.machine()])
        guard = internals.registered_guard()
    except (KeyError, OSError, ValueError) as error:
        warnings.warn(
            f"remotedev cannot harden torch's device guard here ({error!r}). Ctrl-C during "
            "training, or an error in a backward hook, may abort this process.",
            stacklevel=2,
        )
        return
    methods = ctypes.c_void_p.from_address(guard)
    size = (_WORDS_BEFORE + _COPIED_METHODS) * _WORD
    copy = _permanent_page()
    ctypes.memmove(copy, (methods.value or 0) - _WORDS_BEFORE * _WORD, size)
    first = copy + _WORDS_BEFORE * _WORD
    (ctypes.c_void_p * REPLACED_METHODS).from_address(first)[:] = [code] * REPLACED_METHODS
    methods.value = first


def _permanent_page() -> int:
    page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(page))  # Torch uses it during interpreter exit.
    return ctypes.addressof(ctypes.c_char.from_buffer(page))


def _executable(code: bytes) -> int:
    page = _permanent_page()
    ctypes.memmove(page, code, len(code))
    protect = ctypes.CDLL(None, use_errno=True).mprotect
    if protect(
        ctypes.c_void_p(page), ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_EXEC
    ):
        raise OSError(ctypes.get_errno(), "this system forbids executable memory")
    return page
