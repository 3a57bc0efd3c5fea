"""The device guard that torch calls, often from C++ that must not throw.

Its one method is made of C callables alone. Python code could take a Ctrl-C there, and that
would abort the process. Torch also calls it while unwinding from a backward hook that raised,
with the exception still set, which would abort it too. So each call first moves any such
exception into a ring, where `take_exception` finds it.
"""

import ctypes
import itertools

from . import internals

_SLOTS = 256
_ring = (ctypes.c_void_p * (3 * _SLOTS))()  # PyErr_Fetch's type, value and traceback.
_fetch = ctypes.PyDLL(None).PyErr_Fetch
_fetch.restype = None


def make_guard() -> object:
    width = ctypes.sizeof(ctypes.c_void_p)
    columns = [
        itertools.cycle([ctypes.byref(_ring, (3 * slot + field) * width) for slot in range(_SLOTS)])
        for field in range(3)
    ]

    class Guard(internals.DeviceGuard):  # type: ignore[misc,name-defined]
        # On this very class: a longer look-up would notice the exception, and clear it.
        type_ = map({None: internals.PRIVATE_USE}.get, map(_fetch, *columns)).__next__

    return Guard()


def take_exception() -> BaseException | None:
    for slot in range(0, 3 * _SLOTS, 3):
        if _ring[slot]:
            pointers = _ring[slot : slot + 3]
            _ring[slot : slot + 3] = [None] * 3
            kind, value, trace = (p and ctypes.cast(p, ctypes.py_object).value for p in pointers)
            if not isinstance(value, BaseException):
                value = kind(*value) if isinstance(value, tuple) else kind(*filter(None, [value]))
            error: BaseException = value.with_traceback(trace)
            for pointer in filter(None, pointers):
                ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(pointer))
            return error
    return None
