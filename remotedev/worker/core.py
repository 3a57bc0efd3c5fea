"""The worker's core, which runs ops with no Python. Nothing waits for it, and nothing needs it.

A worker that has been busy compiles it in the background, where there is a compiler.
"""

import ctypes
import os
import pkgutil
import threading
from collections.abc import Callable
from typing import Any

import torch

from ..protocol import internals, toolchain
from ..protocol.listings import cache_folder
from ..protocol.names import ANY_OVERLOAD, OpName, find_op
from ..protocol.templates import Slot, Template
from ..wire import checksums
from ..wire.importer import WORKER_CORE_FILES
from .store import conform, interned

_COMMANDS_BEFORE_BUILD = 20_000  # A shorter program would end before the compiler does.
_DEFAULT = 255, None  # The slot of an argument that was not given.


class _Irregular(Exception):
    """It has an argument that only Python can make."""


def build() -> toolchain.Build:
    root = __name__.partition(".")[0]
    files = {
        os.path.basename(path): pkgutil.get_data(root, path) or b"" for path in WORKER_CORE_FILES
    }
    return toolchain.against_torch("worker", files, cache_folder() / "core")


class Core:
    def __init__(self) -> None:
        # These two return the command that they leave to Python, or else None.
        self.run_many: Callable[..., Any] | None = None
        self.run_one: Callable[[Any, Any], Any]
        self._state = "Python, since REMOTEDEV_NATIVE turns the compiled one off"
        self._commands, self._is_wanted = 0, threading.Event()
        self._lock = threading.Lock()

    def start(self) -> None:
        if toolchain.is_turned_off():
            return
        self._build = build()
        if self._build.path.exists():
            self.load()
        else:  # Started later, the thread could be taken for one of a data set's.
            threading.Thread(target=self._load_when_wanted, daemon=True).start()

    def note_work(self, commands: int) -> None:
        self._commands += commands
        if self._commands >= _COMMANDS_BEFORE_BUILD and not self._is_wanted.is_set():
            self._is_wanted.set()

    def _load_when_wanted(self) -> None:
        self._is_wanted.wait()
        self.load()

    def load(self, *, retry: bool = False) -> str:
        """Builds it if need be, and says what now runs the ops."""
        with self._lock:
            if not self.run_many and hasattr(self, "_build"):
                try:
                    self._bind(ctypes.PyDLL(str(self._build.run(retry=retry))))
                    self._state = f"compiled, at {self._build.path}"
                except toolchain.NotBuilt as reason:
                    self._state = f"Python, since {reason}"
                except (OSError, AttributeError) as error:
                    self._state = f"Python, since the compiled one does not load ({error})"
        return self._state

    def _bind(self, library: ctypes.PyDLL) -> None:
        anything, text, sample = ctypes.py_object, ctypes.c_char_p, torch.empty(0, device="cpu")
        library.start.argtypes = [anything, ctypes.c_size_t, anything]
        library.start.restype = ctypes.c_void_p
        given = tuple, int, torch.Tensor, None, conform
        if library.start(given, object.__basicsize__, sample) != internals.tensor_identity(sample):
            raise OSError("this torch lays out its tensors in another way")
        library.compile.argtypes = [text, text, anything]
        library.run_one.argtypes, library.run_many.argtypes = [anything] * 2, [anything] * 4
        library.compile.restype = library.run_one.restype = library.run_many.restype = anything
        self._compile, self.run_one = library.compile, library.run_one
        checksums.use(library)
        self.run_many = library.run_many

    def compile(self, template: Template, outputs: list[Any], table: dict[Any, Any]) -> Any:
        """For a plain ATen op. None if only Python can run it."""
        _, packet, overload = OpName.of(template.op)
        kind = torch.device(template.device).type
        if overload == ANY_OVERLOAD or kind not in ("cpu", "cuda"):
            return None
        positions = iter(range(1, 1 << 32))

        def described(slot: int, detail: Any) -> Any:
            if slot == Slot.CONSTANT:
                return slot, detail
            if slot == Slot.LIST:
                return slot, tuple([described(*item) for item in detail])
            if slot == Slot.VALUE:
                return slot, next(positions)
            if slot != Slot.TENSOR or detail[3] or detail[4]:
                raise _Irregular
            return slot, (next(positions), interned(detail))

        try:
            slots = [described(*slot) for slot in template.args]
            named = {name: described(*slot) for name, slot in template.kwargs.items()}
        except _Irregular:
            return None
        declared = internals.schema_of(find_op(template.op)).arguments
        slots += [named.pop(argument.name, _DEFAULT) for argument in declared[len(slots) :]]
        if named or len(slots) > len(declared):  # Python's error will say so.
            return None
        description = table, tuple(slots), tuple(outputs), template.autocast, int(kind == "cuda")
        return self._compile(f"aten::{packet}".encode(), overload.encode(), description)


core = Core()
