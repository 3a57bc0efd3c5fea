"""Which device of which worker each index of "remote:N" stands for."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..errors import RemoteError
from ..native.base import TYPE as TYPE
from ..native.choice import core
from ..protocol.internals import torch_version
from ..session import handles
from ..session.session import Session
from ..wire.messages import OpenDevice, SeedAll, SetRandom, TuneDevice

MAX_DEVICES = 128  # Torch keeps a device index in a signed byte.
Identity = tuple[str, torch.device]  # A worker's name, and its own device.


class Target:
    """One device of one session. A worker that is started again gets new targets."""

    def __init__(self, index: int, session: Session, device: torch.device) -> None:
        self.index = index
        self.session = session
        self.device = device
        self.local = torch.device(TYPE.name, index)
        self.release = session.release
        self.has_our_torch = torch_version(session.facts.torch) == torch_version()
        self.was_named = index in _postponed  # Whether a `RemoteDevice` has ever stood for it.
        self.answers: dict[Any, Any] = {}  # To questions whose answers never change.
        self.names: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @property
    def is_open(self) -> bool:
        return not self.session.ended

    def __str__(self) -> str:
        return f"{self.local} ({self.session.name}/{self.device})"


class _ThreadState(threading.local):
    meta_target: Any = None  # Stands in for every device while an op's outputs are predicted.


class CudaDeviceMap:
    """Devices whose indices are promised before their workers are reached."""

    def devices(self) -> list[tuple[str, torch.device]]:
        """Each is a worker's name and its own device."""
        return []

    def open(self, index: int) -> None:
        """Reach a device, which puts it in the table."""


table: dict[int, Target] = {}
cuda_map = CudaDeviceMap()
_postponed: dict[int, tuple[Identity, Callable[[], object]]] = {}  # With what opens each.
thread = _ThreadState()
seeds: dict[int | None, int] = {}  # For devices that are yet to be opened. None stands for all.
tuning: dict[str, tuple[str, tuple[Any, ...], dict[str, Any]]] = {}  # Likewise.
_lock = threading.RLock()


def target_for(session: Session, device: torch.device) -> Target:
    """A worker's name and device keep their index, so a `RemoteDevice` survives reconnecting."""
    with _lock:
        same = (t for t in known() if (t.session.name, t.device) == (session.name, device))
        earlier = next(same, None)
        if earlier and earlier.session is session:
            return earlier
        index = earlier.index if earlier else _unused_index((session.name, device))
        target = Target(index, session, device)
        if earlier:
            target.names, target.was_named = earlier.names, earlier.was_named
        if None in seeds and session not in open_sessions():
            session.submit(SeedAll(seeds[None]))
        session.submit(OpenDevice(str(device)))
        if index in seeds:
            session.submit(SetRandom(str(device), None, "seed", seeds.pop(index)))
        for call in list(tuning.values()):
            session.submit(TuneDevice(str(device), *call))
        table[index] = target
        announce_devices()
        return target


def known() -> list[Target]:
    return [target for _, target in sorted(table.copy().items())]


def promised() -> dict[int, Identity]:
    """The indices that were given out before their workers were reached."""
    return dict(enumerate(cuda_map.devices())) | {i: each for i, (each, _) in _postponed.items()}


def promise(identity: Identity, open_device: Callable[[], object]) -> int:
    with _lock:
        taken = promised() | {t.index: (t.session.name, t.device) for t in known()}
        index = next((i for i, each in taken.items() if each == identity), None)
        if index is None:
            index = _unused_index(identity)
            _postponed[index] = identity, open_device
            announce_devices()
        return index


def _unused_index(identity: Identity) -> int:
    reserved = promised()
    for index, each in reserved.items():
        if each == identity:
            return index
    for index in range(MAX_DEVICES):
        if index not in table and index not in reserved:
            return index
    entries = list(handles.live.values())
    holding = {e.owner for e in entries if type(e) is not handles.HandleRef or e() is not None}
    for target in known():
        if not (target.index in reserved or target.is_open or target.names or target in holding):
            return target.index
    raise RemoteError(
        f"torch can tell at most {MAX_DEVICES} remote devices apart, and all are in use. "
        "Close a worker and drop its tensors and devices, or reuse a closed worker's name."
    )


def count() -> int:
    """A script for CUDA may use every device, so it is not shown those that we opened for calls."""
    shown = [t.index + 1 for t in known() if t.was_named or not TYPE.is_cuda]
    return max([len(cuda_map.devices()), *shown, *(index + 1 for index in _postponed)])


def announce_devices() -> None:
    """A thread that has not chosen a device gets the first one that is open."""
    if TYPE.is_cuda:  # Torch's fake tensors would replace a guard that has no devices.
        core().set_devices(max(1, count(), *[index + 1 for index in table]), 0)
    elif indices := sorted({*table, *_postponed}):
        usable = (index for index in indices if index not in table or table[index].is_open)
        core().set_devices(len(indices), next(usable, 0))


def index_of(device: Any = None) -> int:
    """For an index, a device or its name. None means the current device. No worker is reached."""
    if device is not None and not isinstance(device, int):
        parsed = torch.device(device)
        if parsed.type != TYPE.name:
            raise ValueError(f"expected a {TYPE.name} device, but got {parsed}")
        device = parsed.index
    index: int = core().current_device() if device is None else device
    if index not in table and index not in promised():
        names = {
            i: f"{TYPE.name}:{i} ({name}/{own})" for i, (name, own) in promised().items()
        } | table
        listed = ", ".join(map(str, names.values())) or "none"
        remedy = "Check CUDA_VISIBLE_DEVICES" if TYPE.is_cuda else "See RemoteDevice"
        raise RemoteError(f"there is no device {TYPE.name}:{index}. Known: {listed}. {remedy}.")
    return index


def resolve(device: Any = None) -> Target:
    if type(device) is int and device in table:
        return table[device]
    index = index_of(device)
    if index not in table:
        _postponed[index][1]() if index in _postponed else cuda_map.open(index)
    return table[index]


def open_sessions() -> list[Session]:
    return list(dict.fromkeys(target.session for target in known() if target.is_open))


@contextlib.contextmanager
def visiting(device: Any) -> Iterator[None]:
    earlier = core().current_device()
    try:
        if device is not None and device != -1:
            core().visit_device(index_of(device))
        yield
    finally:
        core().visit_device(earlier)
