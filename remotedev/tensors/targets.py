"""Which device of which worker each index of "remote:N" stands for."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ..errors import RemoteError
from ..native.base import TYPE as TYPE
from ..native.choice import core
from ..protocol.internals import torch_version
from ..session import leases
from ..session.session import Session
from ..wire.messages import OpenDevice

MAX_DEVICES = 128  # Torch keeps a device index in a signed byte.


class Target:
    """One device of one session. A worker that is started again gets new targets."""

    def __init__(self, index: int, session: Session, device: torch.device) -> None:
        self.index = index
        self.session = session
        self.device = device
        self.local = torch.device(TYPE, index)
        self.release = session.release
        self.has_our_torch = torch_version(session.facts.torch) == torch_version()
        self.names: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @property
    def is_open(self) -> bool:
        return not self.session.ended

    def __str__(self) -> str:
        return f"{self.local} ({self.session.name}/{self.device})"


class _ThreadState(threading.local):
    rehearsal: Any = None  # Stands in for every device while an op's outputs are predicted.


table: list[Target] = []
thread = _ThreadState()
seed_for_new_devices: int | None = None
_lock = threading.RLock()


def target_for(session: Session, device: torch.device) -> Target:
    """A worker's name and device keep their index, so a `RemoteDevice` survives reconnecting."""
    with _lock:
        same = (t for t in table if (t.session.name, t.device) == (session.name, device))
        earlier = next(same, None)
        if earlier and earlier.session is session:
            return earlier
        target = Target(earlier.index if earlier else _unused_index(), session, device)
        if earlier:
            target.names = earlier.names
        seed = torch.initial_seed() if seed_for_new_devices is None else seed_for_new_devices
        session.submit(OpenDevice(str(device), seed))
        table[target.index : target.index + 1] = [target]
        announce_devices()
        return target


def _unused_index() -> int:
    if len(table) < MAX_DEVICES:
        return len(table)
    holding = {entry.owner for entry in list(leases.live.values()) if entry() is not None}
    for target in table:
        if not (target.is_open or target.names or target in holding):
            return target.index
    raise RemoteError(
        f"torch can tell at most {MAX_DEVICES} remote devices apart, and all are in use. "
        "Close a worker and drop its tensors and devices, or reuse a closed worker's name."
    )


def announce_devices() -> None:
    """A thread that has not chosen a device gets the first one that is open."""
    if table:
        core().set_devices(len(table), next((each.index for each in table if each.is_open), 0))


def resolve(device: Any = None) -> Target:
    """The target for an index, a device or its name. None means the current device."""
    if device is not None and not isinstance(device, int):
        parsed = torch.device(device)
        if parsed.type != TYPE:
            raise ValueError(f"expected a remote device, but got {parsed}")
        device = parsed.index
    index = core().current_device() if device is None else device
    if not 0 <= index < len(table):
        known = ", ".join(map(str, table)) or "none"
        raise RemoteError(f"there is no device remote:{index}. Known: {known}. See RemoteDevice.")
    return table[index]


def open_sessions() -> list[Session]:
    return list(dict.fromkeys(target.session for target in table if target.is_open))


@contextlib.contextmanager
def visiting(device: Any) -> Iterator[None]:
    earlier = core().current_device()
    try:
        if device is not None and device != -1:
            core().visit_device(resolve(device).index)
        yield
    finally:
        core().visit_device(earlier)
