"""`torch.Generator(device=dev)`: its state lives on the worker."""

from typing import Any

import torch

from . import internals, signatures, targets
from .targets import TYPE

NativeGenerator = torch.Generator


def state_to_bytes(state: torch.Tensor) -> bytearray:
    if not isinstance(state, torch.Tensor) or state.dtype != torch.uint8:
        raise TypeError("an RNG state must be a torch.ByteTensor")
    return bytearray(state.tolist())


def state_from_bytes(data: bytes) -> torch.Tensor:
    return torch.tensor(list(data), dtype=torch.uint8, device="cpu")


class RemoteGenerator(NativeGenerator):
    """To torch this is a CPU generator, which our kernels recognise and swap for the worker's."""

    def __new__(cls, device: Any) -> "RemoteGenerator":
        return super().__new__(cls, "cpu")  # type: ignore[call-arg]

    def __init__(self, device: Any) -> None:
        self.target = targets.resolve(device)
        self.handle = self.target.session.lease(self)
        signatures.generators[internals.generator_identity(self)] = self
        self.manual_seed(super().initial_seed())

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.target.local

    def _send(self, state: int | bytearray) -> None:
        self.target.session.note("generator", self.handle, str(self.target.device), state)

    def manual_seed(self, seed: int) -> "RemoteGenerator":
        super().manual_seed(seed)
        self._send(super().initial_seed())
        return self

    def seed(self) -> int:
        return self.manual_seed(super().seed()).initial_seed()

    def get_state(self) -> torch.Tensor:
        return state_from_bytes(self.target.session.ask("generator_state", self.handle))

    def set_state(self, state: torch.Tensor) -> "RemoteGenerator":
        self._send(state_to_bytes(state))
        return self

    def clone_state(self) -> "RemoteGenerator":
        return self.__deepcopy__({})

    def __deepcopy__(self, _: Any) -> "RemoteGenerator":
        twin = RemoteGenerator(self.device).manual_seed(self.initial_seed())
        return twin.set_state(self.get_state())

    def __reduce__(self) -> Any:
        return RemoteGenerator, (self.device,), self.get_state()

    def __setstate__(self, state: torch.Tensor) -> None:  # type: ignore[override]
        self.set_state(state)


class _Choosing(type(NativeGenerator)):  # type: ignore[misc]
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not Generator:
            return super().__call__(*args, **kwargs)
        device = args[0] if args else kwargs.get("device")
        if isinstance(device, (str, torch.device)) and torch.device(device).type == TYPE:
            return RemoteGenerator(device)
        return NativeGenerator(*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        if cls is Generator:
            return isinstance(value, NativeGenerator)
        return bool(super().__instancecheck__(value))


class Generator(NativeGenerator, metaclass=_Choosing):
    """Takes the place of `torch.Generator`, whose constructor cannot be wrapped."""

    __module__ = "torch"
