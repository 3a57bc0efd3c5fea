"""What the Python around a kernel uses of Triton: decorators, constants and descriptors."""

import functools
import inspect
import operator
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar

import torch

from ...errors import RemoteError
from ..driver import Driver


class constexpr:
    def __init__(self, value: Any) -> None:
        self.value = _plain(value)

    def __repr__(self) -> str:
        return f"constexpr[{self.value}]"

    def __hash__(self) -> int:
        return hash(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __index__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, constexpr) else value


def _operator(name: str, is_reflected: bool) -> Callable[..., constexpr]:
    function = getattr(operator, f"__{name}__")
    step = -1 if is_reflected else 1
    return lambda *operands: constexpr(function(*map(_plain, operands[::step])))


for _name in "add sub mul truediv floordiv mod pow lshift rshift and or xor".split():
    setattr(constexpr, f"__{_name}__", _operator(_name, False))
    setattr(constexpr, f"__r{_name}__", _operator(_name, True))
for _name in "eq ne lt le gt ge neg invert".split():
    setattr(constexpr, f"__{_name}__", _operator(_name, False))


class dtype:
    name: str
    known: ClassVar[dict[str, "dtype"]] = {}

    def __new__(cls, name: str) -> "dtype":
        return cls.known.setdefault(name, super().__new__(cls))

    def learn(self, facts: dict[str, Any], answers: dict[str, Any]) -> "dtype":
        vars(self).update(facts)
        vars(self).update({name: (lambda value=value: value) for name, value in answers.items()})
        return self

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> Any:
        return type(self), (self.name,)


class KernelInterface:
    run: Callable[..., Any]

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.run(*args, grid=grid, warmup=False, **kwargs)

    def __class_getitem__(cls, _: Any) -> type:
        return cls

    def warmup(self, *args: Any, grid: Any, **kwargs: Any) -> Any:
        given = (
            torch.empty(0, dtype=x, device="cuda") if type(x) is torch.dtype else x for x in args
        )
        return self.run(*given, grid=grid, warmup=True, **kwargs)


class JITCallable:
    def __init__(self, fn: Any) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.signature = fn, inspect.signature(fn)
        self.raw_src, self.starting_line_number = inspect.getsourcelines(fn)
        text = textwrap.dedent("".join(self.raw_src))
        self.src = text[re.search(r"^def\s", text, re.MULTILINE).start() :]  # type: ignore[union-attr]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*map(_plain, args), **{key: _plain(x) for key, x in kwargs.items()})


class ConstexprFunction(JITCallable):
    pass


def _parameter(number: int, declared: inspect.Parameter) -> Any:
    kind = "" if declared.annotation is declared.empty else declared.annotation
    annotation = kind.__name__ if isinstance(kind, type) else str(kind)
    return SimpleNamespace(
        num=number,
        name=declared.name,
        annotation=annotation,
        is_constexpr="constexpr" in annotation,
        default=declared.default,
        has_default=declared.default is not declared.empty,
    )


class JITFunction(JITCallable, KernelInterface):
    def __init__(self, fn: Any, **options: Any) -> None:
        super().__init__(fn)
        vars(self).update(options)
        self.params = [_parameter(*each) for each in enumerate(self.signature.parameters.values())]
        self.arg_names = [each.name for each in self.params]
        self.constexprs = [each.num for each in self.params if each.is_constexpr]
        self.pre_run_hooks: list[Callable[..., None]] = []

    def add_pre_run_hook(self, hook: Callable[..., None]) -> None:
        self.pre_run_hooks.append(hook)

    def run(self, *_: Any, **__: Any) -> Any:
        """A launch on remote tensors never gets here."""
        raise RemoteError(
            f"this machine has no Triton, so {self.fn.__name__} runs only on remote tensors. "
            "Move its arguments to the remote device."
        )

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise RuntimeError(f"launch the kernel with a grid, as in {self.fn.__name__}[grid](...)")


def jit(fn: Any = None, **options: Any) -> Any:
    return JITFunction(fn, **options) if fn else functools.partial(JITFunction, **options)


class GluonJITFunction(JITFunction):
    pass


def gluon_jit(fn: Any = None, **options: Any) -> Any:
    return GluonJITFunction(fn, **options) if fn else functools.partial(GluonJITFunction, **options)


@dataclass
class TensorDescriptor:
    base: Any
    shape: list[int]
    strides: list[int]
    block_shape: list[int]
    padding: str = "zero"

    @classmethod
    def from_tensor(cls, tensor: Any, block_shape: Any, padding: str = "zero") -> Any:
        return cls(tensor, tensor.shape, tensor.stride(), block_shape, padding)


@dataclass(frozen=True)
class GPUTarget:
    backend: str
    arch: int | str
    warp_size: int


class DriverConfig:
    @functools.cached_property
    def active(self) -> Driver:
        return Driver()


def cdiv(x: int, y: int) -> int:
    return _plain((x + y - 1) // y)  # type: ignore[no-any-return]


def next_power_of_2(n: int) -> int:
    return 1 << (int(n) - 1).bit_length() if n > 0 else 0


def set_allocator(_: Any) -> None:
    """The worker allocates scratch memory itself."""
