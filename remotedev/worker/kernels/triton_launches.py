"""Compiles, launches and times Triton's kernels."""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import cached_property, lru_cache, partial
from typing import Any

import torch

from ...protocol.triton import Form, Tag
from ...wire.messages import CompileKernel, DefineKernel
from .triton_sources import Reader, import_triton, load

_TENSOR, _NUMBER = Tag.TENSOR.value, Tag.NUMBER.value
# As for `torch.cuda` when a CPU stands in.
_STAND_IN = {
    "target": ("cuda", 80, 32),
    "properties": {
        "max_shared_mem": 48 * 1024,
        "max_num_regs": 65536,
        "multiprocessor_count": 1,
        "warpSize": 32,
    },
}


def _triton_for(device: torch.device) -> Any:
    triton = import_triton()
    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise RuntimeError(
            f"Triton cannot compile for the worker's {device}. To run kernels in its slow "
            "interpreter, start the worker with TRITON_INTERPRET=1, by --env or env=."
        )
    return triton


def _on(device: torch.device) -> Any:
    """Triton launches on the current device, wherever the arguments are."""
    return torch.cuda.device(device.index) if device.type == "cuda" else nullcontext()


def describe(device: torch.device) -> dict[str, Any]:
    driver = _triton_for(device).runtime.driver
    if device.type != "cuda":
        return _STAND_IN
    with _on(device):
        target = driver.active.get_current_target()
    return {
        "target": (target.backend, target.arch, target.warp_size),
        "properties": driver.active.utils.get_device_properties(device.index),
    }


class _HasLeaves(Exception):
    pass


def _refuse() -> None:
    raise _HasLeaves


@lru_cache(1024)
def _maker(data: bytes) -> Callable[[dict[str, Any]], Any]:
    try:
        constant = Reader(data, dict.fromkeys((_TENSOR, _NUMBER), _refuse)).load()
    except _HasLeaves:
        return lambda leaves: Reader(data, leaves).load()
    return lambda _: constant


def _arguments(form: Form, tensors: Iterable[Any], numbers: Iterable[Any]) -> Any:
    names, kinds = form
    leaves: Any = {_TENSOR: iter(tensors).__next__, _NUMBER: (rest := iter(numbers)).__next__}
    values = [leaves[kind]() if type(kind) is str else _maker(kind)(leaves) for kind in kinds]
    count = len(values) - len(names)
    return values[:count], dict(zip(names, values[count:], strict=True)), tuple(rest)


class Kernel:
    def __init__(self, command: DefineKernel) -> None:
        self.name = f"the Triton kernel {command.name}"
        self._data, self._device = command.data, torch.device(command.device)
        self._times: list[Callable[[], float]] = []

    @cached_property
    def _function(self) -> Any:
        """Not at once, so that each use raises what is wrong with it."""
        triton = _triton_for(self._device)
        # Kernels that make tensor descriptors ask for scratch memory.
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
        return load(self._data)

    def run(self, _: Any, is_timed: bool, form: Form, tensors: Any, numbers: Any) -> None:
        function = self._function
        args, kwargs, grid = _arguments(form, tensors, numbers)
        with _on(self._device):
            if is_timed:
                return self._time(partial(function.run, *args, grid=grid, **kwargs))
            function.run(*args, grid=grid, warmup=False, **kwargs)

    def _time(self, run: Callable[..., Any]) -> None:
        from triton.compiler.errors import CompileTimeAssertionFailure
        from triton.runtime.errors import OutOfResources, PTXASError

        if self._device.type != "cuda":
            began = time.perf_counter()
            run(warmup=False)
            return self._times.append(partial(float, 1000 * (time.perf_counter() - began)))
        try:
            run(warmup=True)._init_handles()
        except (CompileTimeAssertionFailure, OutOfResources, PTXASError):
            return self._times.append(lambda: math.inf)  # The autotuner drops this config.
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # This empties the GPU's cache, and keeps the GPU busy while Python launches.
        torch.zeros(256 << 20, dtype=torch.uint8, device=self._device)
        start.record()
        run(warmup=False)
        end.record()
        self._times.append(partial(start.elapsed_time, end))

    def read_times(self) -> list[float]:
        times, self._times = self._times, []
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return [read() for read in times]

    def compile(self, request: CompileKernel) -> Any:
        function = self._function
        mocks = (torch.empty(0, dtype=dtype, device=self._device) for dtype in request.dtypes)
        args, kwargs, _ = _arguments(request.form, mocks, request.numbers)
        with _on(self._device):
            if compiled := function.run(*args, grid=None, warmup=True, **kwargs):
                compiled._init_handles()
        if request.attribute is None:
            return None
        if compiled is None:
            raise AttributeError(
                f"Triton's interpreter compiles nothing, so has no {request.attribute}"
            )
        answer = getattr(compiled, request.attribute)
        if request.attribute in ("asm", "metadata"):
            fields = answer if request.attribute == "asm" else answer._asdict()
            return {k: v for k, v in fields.items() if isinstance(v, (int, float, str, type(None)))}
        return answer
