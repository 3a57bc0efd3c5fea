"""What the two cores offer, and what they ask of the layers above."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

import torch

from ..protocol.tensors import TensorMeta
from ..wire.messages import RandomPart


class DeviceType:
    """The type that this process's remote tensors have. It is settled before any exists."""

    name = "remote"
    key = "PrivateUse1"  # As the names of torch's dispatch keys end.
    is_cuda = False

    def become_cuda(self) -> None:
        self.name, self.key, self.is_cuda = "cuda", "CUDA", True


TYPE = DeviceType()


class Services(Protocol):
    """A generator is a device index and a handle, which is 0 for the device's own."""

    def require_device(self, index: int) -> None: ...
    def synchronize(self, index: int) -> None: ...
    def record_event(self, index: int, is_timed: bool) -> torch.Tensor: ...
    def is_idle(self, index: int) -> bool: ...
    def query_event(self, token: torch.Tensor) -> bool: ...
    def synchronize_event(self, token: torch.Tensor) -> None: ...
    def milliseconds_between(self, start: torch.Tensor, end: torch.Tensor) -> float: ...
    def mark(self) -> torch.Tensor: ...
    def microseconds_between(self, start: torch.Tensor, end: torch.Tensor) -> float: ...
    def allocate(self, index: int, nbytes: int) -> torch.Tensor: ...
    def resize_storage(self, storage: torch.UntypedStorage, nbytes: int) -> None: ...
    def new_generator(self, index: int) -> torch.Tensor: ...
    def get_random(self, index: int, handle: int, part: RandomPart) -> int: ...
    def set_random(self, index: int, handle: int, part: RandomPart, value: int) -> None: ...
    def share_random(self, index: int, source: int, destination: int) -> None: ...
    def ask_plan_cache(self, index: int, action: str, arguments: list[int]) -> int: ...
    def get_random_state(self, index: int, handle: int) -> torch.Tensor: ...
    def set_random_state(self, index: int, handle: int, state: list[int]) -> None: ...


class Core(Protocol):
    description: str  # Which core this is, and why.
    services: Services

    def install(self, module: ModuleType, services: Services) -> None:
        """Take over the device type, with `module` as `torch.remote`."""

    def set_devices(self, count: int, default: int) -> None: ...

    def current_device(self) -> int: ...

    def choose_device(self, index: int) -> None:
        """From now on this thread ignores the default."""

    def visit_device(self, index: int) -> None:
        """Make a device current for a while, or go back."""

    def maker(self, index: int, meta: TensorMeta) -> Callable[[int], torch.Tensor]:
        """A function that makes a tensor at an address. Its storage frees nothing when it dies."""

    def set_nbytes(self, storage: Any, nbytes: int) -> None:
        """Change the size that a storage reports, and tell nobody."""

    def generator_handle(self, generator: torch.Generator) -> int | None:
        """None for a generator of another device type, and 0 for a device's own."""


def sample_of(dtype: torch.dtype) -> torch.Tensor:
    """A CPU tensor that none of the caller's modes has had a hand in."""
    return torch.frombuffer(bytearray(dtype.itemsize), dtype=dtype)


def unsupported_dtype(dtype: torch.dtype) -> NotImplementedError:
    return NotImplementedError(
        f"remote devices do not support {dtype}. View the tensor as torch.uint8 to move it."
    )


def is_remote(device: Any) -> bool:
    return isinstance(device, (str, torch.device)) and torch.device(device).type == TYPE.name
