"""Queues `kernel[grid](...)` as an op."""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from .. import internals
from ..errors import RemoteError
from ..native.base import TYPE
from ..ops.dispatch import kernel_for
from ..ops.operators import Operator
from ..protocol.triton import Form, Tag
from ..tensors import targets
from ..tensors.targets import Target
from ..wire.messages import CompileKernel, DefineKernel, ReadKernelTimes
from .sources import Definition, Writer, by_definition, definition_of

_TENSOR, _NUMBER = Tag.TENSOR.value, Tag.NUMBER.value
_NUMBERS = frozenset({int, float, bool})


class _Timing(threading.local):
    kernel: Any = None  # The one that this thread is tuning.


timing = _Timing()


class Sent:
    """A definition on one device."""

    def __init__(self, name: str, definition: Definition, target: Target) -> None:
        # Any tensor may be written. As on CUDA, no version counter moves.
        operator = Operator(
            None, data_arguments=(4,), written=(3,), returned=(), predictor=lambda *_: ()
        )
        self.handle = operator.name = target.session.new_handle(operator)
        target.session.submit(DefineKernel(self.handle, name, definition.data, str(target.device)))
        self.target, self.queue, self.has_compiled = target, kernel_for(operator), False

    def times(self) -> list[float]:
        return self.target.session.ask(ReadKernelTimes(self.handle))


_sent: weakref.WeakKeyDictionary[Definition, dict[Target, Sent]] = weakref.WeakKeyDictionary()


def sent_to(target: Target, kernel: Any) -> Sent:
    definition = definition_of(kernel)
    copies = _sent.get(definition) or _sent.setdefault(definition, {})
    if target not in copies:
        copies[target] = Sent(kernel.__name__, definition, target)
    return copies[target]


@lru_cache(1024, typed=True)
def _constant(value: Any) -> bytes:
    return Writer(lambda _: None).bytes_of(value)


def _identify(tensors: list[Tensor], numbers: list[Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        tensors.append(value)
        return (_TENSOR,)
    if type(value) in _NUMBERS:
        numbers.append(value)
        return (_NUMBER,)
    return by_definition(value)


def split(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Form, list[Tensor], list[Any]]:
    kinds: list[str | bytes] = []
    tensors: list[Tensor] = []
    numbers: list[Any] = []
    for value in (*args, *kwargs.values()):
        kind = type(value)
        if kind in _NUMBERS:
            kinds.append(_NUMBER)
            numbers.append(value)
        elif isinstance(value, Tensor):
            kinds.append(_TENSOR)
            tensors.append(value)
        elif value is None or kind is str or kind.__name__ == "dtype":
            kinds.append(_constant(value))
        else:
            kinds.append(Writer(partial(_identify, tensors, numbers)).bytes_of(value))
    return (tuple(kwargs), tuple(kinds)), tensors, numbers


def target_of(tensors: list[Tensor]) -> Target | None:
    """None for a launch that is this machine's own."""
    for tensor in tensors:
        if (device := tensor.device).type == TYPE.name:
            return targets.resolve(device.index)
    return targets.resolve() if TYPE.is_cuda else None


def forwarding(original: Callable[..., Any]) -> Callable[..., Any]:
    def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        form, tensors, numbers = split(args, kwargs)
        if not (target := target_of(tensors)):
            return original(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        for tensor in tensors:
            if tensor.is_cpu or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                raise ValueError(
                    f"the Triton kernel {kernel.__name__} runs on {target}, and cannot read a "
                    f"{type(tensor).__name__} on {tensor.device}. Pass plain tensors on {target}."
                )
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
        sent, is_timed = sent_to(target, kernel), timing.kernel is kernel
        compiled = Compiled(kernel, sent, form, [tensor.dtype for tensor in tensors], numbers)
        if warmup or not (sent.has_compiled or is_timed):
            compiled.ask(None)  # Programs catch its errors, and take another path.
            sent.has_compiled = True
        if not warmup:
            if callable(grid):
                grid = grid(_arguments_by_name(kernel, args, kwargs))
            sent.queue(target.local, is_timed, form, tensors, [*numbers, *map(int, grid)])
        return compiled

    return internals.breaks_graphs(run)


def wrap_for_dynamo(original: Any, builder: Any, value: Any) -> Any:
    kinds = {(kind.__module__, kind.__name__) for kind in type(value).__mro__}
    if kinds & {("triton.runtime.jit", "JITFunction"), ("triton.runtime.autotuner", "Autotuner")}:
        return internals.triton_variable(builder, value)
    return original(builder, value)


def _arguments_by_name(kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    for parameter in kernel.params[len(args) :]:
        if parameter.name not in named and parameter.has_default:
            named[parameter.name] = parameter.default
    return named


class Compiled:
    """What a launch returns. Each attribute, such as `n_regs`, takes a wait."""

    def __init__(
        self, kernel: Any, sent: Sent, form: Form, dtypes: list[Any], numbers: list[Any]
    ) -> None:
        self._kernel, self._sent, self._call = kernel, sent, (form, dtypes, numbers)

    def ask(self, attribute: str | None) -> Any:
        request = CompileKernel(self._sent.handle, *self._call, attribute)
        return self._sent.target.session.ask(request)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        answer = self.ask(name)
        return SimpleNamespace(**answer) if name == "metadata" else answer

    def _init_handles(self) -> None:
        """The worker does it."""

    def __getitem__(self, grid: Any) -> None:
        raise RemoteError(
            f"what a launch of {self._kernel.__name__} returned cannot be launched again on a "
            f"remote device. Write {self._kernel.__name__}[grid](...), which compiles only once."
        )
