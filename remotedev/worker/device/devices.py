"""The worker's own devices: listing, waiting, memory and random state, for any device type."""

import hashlib
import warnings
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

from ...protocol.tensors import DTYPES, from_bytes, to_bytes
from ...wire.messages import (
    GetRandom,
    KeepRandom,
    OpenDevice,
    QueryDevice,
    SetRandom,
    ShareRandom,
    SplitRandom,
    TuneDevice,
)
from .. import jobs
from ..store import Store
from . import cpu

_SPLIT = 0x5D17  # The top 16 bits of a seed that `split_random` made.


def available() -> list[str]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return ["cpu"]
    count = _module(accelerator).device_count()
    return ["cpu", *(f"{accelerator.type}:{index}" for index in range(count))]


def _module(device: torch.device) -> Any:
    return getattr(torch, device.type)


def _own_state(device: torch.device) -> Any:
    return torch.get_rng_state() if device.type == "cpu" else _module(device).get_rng_state(device)


def _set_own_state(device: torch.device, state: torch.Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        _module(device).set_rng_state(state, device)


class Devices:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._in_use: list[torch.device] = []

    def open(self, command: OpenDevice) -> None:
        device = torch.device(command.device)
        if device.type != "cpu" and hasattr(_module(device), "init"):
            _module(device).init()  # Until then, torch only queues a change of random state.
        self._in_use.append(device)

    def select(self, device: torch.device) -> None:
        """Make `device` the one that code means when it names no index."""
        if device.type != "cpu" and hasattr(_module(device), "set_device"):
            _module(device).set_device(device)

    def synchronize(self) -> None:
        for device in self._in_use:
            if device.type == "mps":
                torch.mps.synchronize()
            elif device.type != "cpu":
                _module(device).synchronize(device)

    def ruined(self) -> str | None:
        """The error that every later op would raise, if there is one."""
        for last_try in (False, True):  # The first may only flush out an error that passes.
            try:
                self.synchronize()
                return None
            except RuntimeError as error:
                if last_try:
                    return str(error)
        return None

    def _generator(self, device: torch.device, handle: int | None) -> torch.Generator:
        """The device's own comes as a copy, since not every device type gives it out."""
        if handle is None:
            return torch.Generator(device).set_state(_own_state(device))
        if handle not in self._store.table:
            self._store.table[handle] = torch.Generator(device)
        generator: torch.Generator = self._store.table[handle]
        return generator

    def get_random(self, request: GetRandom) -> Any:
        generator = self._generator(torch.device(request.device), request.generator)
        if request.part == "state":
            return to_bytes(generator.get_state())
        return generator.initial_seed() if request.part == "seed" else generator.get_offset()

    def set_random(self, command: SetRandom) -> None:
        if command.generator is None:
            jobs.in_turn(lambda: self._set_random(command))
        else:
            self._set_random(command)

    def _set_random(self, command: SetRandom) -> None:
        device, value = torch.device(command.device), command.value
        generator = self._generator(device, command.generator)
        if not isinstance(value, int):
            generator.set_state(from_bytes(bytearray(value), torch.uint8, (len(value),)))
        elif command.part == "seed":
            generator.manual_seed(value)
        else:
            generator.set_offset(value)
        if command.generator is None:
            _set_own_state(device, generator.get_state())

    def split_random(self, command: SplitRandom) -> None:
        generator = self._generator(torch.device(command.device), None)
        if generator.initial_seed() >> 48 != _SPLIT:
            name = f"{generator.initial_seed()} {command.replica}".encode()
            seed = _SPLIT << 48 | int.from_bytes(hashlib.sha256(name).digest()[:6], "big")
            self.set_random(SetRandom(command.device, None, "seed", seed))

    def keep_random(self, command: KeepRandom) -> None:
        device, table = torch.device(command.device), self._store.table
        if not command.restores:  # Beside a job, the client draws nothing that needs undoing.
            table[command.handle] = None if jobs.unfinished else _own_state(device)
        elif (state := table[command.handle]) is not None:
            jobs.in_turn(lambda: _set_own_state(device, state))

    def share_random(self, command: ShareRandom) -> None:
        device, table = torch.device(command.device), self._store.table
        is_cpu = device.type == "cpu"
        own = (
            torch.default_generator if is_cpu else _module(device).default_generators[device.index]
        )
        source = table[command.source] if command.source else own
        if not is_cpu:
            (table[command.destination] if command.destination else own).graphsafe_set_state(source)
        elif command.destination:
            table[command.destination] = source
        elif source is not own:  # A CPU's own cannot be replaced, so the states change places.
            earlier = own.clone_state()
            own.set_state(source.get_state())
            for handle, entry in table.items():
                if entry is own or entry is source:
                    table[handle] = earlier if entry is own else own

    def tune(self, command: TuneDevice) -> None:
        device = torch.device(command.device)
        if device.type != "cpu" and (function := self._function(device, command.function)):
            function(*command.arguments, **command.options)

    def _function(self, device: torch.device, name: str) -> Callable[..., Any] | None:
        """It also makes the device current, since most take none."""
        self.select(device)
        owner = torch if name.startswith("torch.") else _module(device)
        try:
            is_foreign = owner is torch and device.type != "cuda"
            return None if is_foreign else attrgetter(name.removeprefix("torch."))(owner)
        except AttributeError:
            return None

    def query(self, request: QueryDevice) -> Any:
        """Call one of the device module's functions, or give the CPU's nearest answer."""
        device, question = torch.device(request.device), request.question
        if question == "supported_dtypes":
            return [dtype for dtype in set(DTYPES.values()) if _converts(dtype, device)]
        if question == "cudnn_version":
            return torch.backends.cudnn.version() if device.type == "cuda" else None
        if device.type == "cpu":
            return cpu.answer(question, lambda: self._store.bytes_held(device))
        if not (function := self._function(device, question)):
            raise NotImplementedError(f"the worker's torch has no {question}() for {device.type}")
        if question == "get_device_properties":
            return _fields_of(function(device))
        return _plain(function(*request.arguments))


def _converts(dtype: torch.dtype, device: torch.device) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.ones(1, device=device).to(dtype).float()
    except (RuntimeError, TypeError):
        return False
    return True


def _fields_of(properties: Any) -> dict[str, Any]:
    names = [name for name in dir(properties) if not name.startswith("_")]
    fields = {name: getattr(properties, name) for name in names}
    return {k: v if isinstance(v, (int, float)) else str(v) for k, v in fields.items()}


def _plain(answer: Any) -> Any:
    return dict(answer) if isinstance(answer, dict) else answer
