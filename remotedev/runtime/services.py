"""What torch's C++ asks of a worker, through either core."""

import torch

from ..kernels import memory
from ..protocol.tensors import from_bytes
from ..session.handles import live
from ..tensors import storage, targets
from ..tensors.targets import Target
from ..wire.messages import GetRandom, RandomPart, SetRandom, ShareRandom
from . import events, profiling
from .asking import query

_DEFAULT_SEED = 67280421310721  # That of any new generator of torch's.
_SEEDS = 2**64  # C++ passes them as signed numbers.


def require_device(index: int) -> None:
    targets.index_of(index)


def synchronize(index: int) -> None:
    targets.resolve(index).session.synchronize()


def allocate(index: int, nbytes: int) -> torch.Tensor:
    return memory.allocate([nbytes], dtype=torch.uint8, device=targets.resolve(index).local)  # type: ignore[no-any-return]


def ask_plan_cache(index: int, action: str, arguments: list[int]) -> int:
    """cuFFT's. Any other device has room for no plans."""
    target = targets.resolve(index)
    if target.device.type != "cuda":
        return 0
    return query(f"torch._cufft_{action}", index, target.device.index, *arguments) or 0


resize_storage = memory.resize_storage
record_event = events.record_event
is_idle = events.is_idle
query_event = events.query_event
synchronize_event = events.synchronize_event
milliseconds_between = events.milliseconds_between
mark = profiling.mark
microseconds_between = profiling.microseconds_between


def new_generator(index: int) -> torch.Tensor:
    """A token: the worker keeps the generator under its storage's handle."""
    handles: list[int] = []
    token = storage.factory_for(targets.resolve(index), storage.bytes_meta(0)).make(handles)
    set_random(index, handles[0], "seed", _DEFAULT_SEED)
    return token


def _owner(index: int, handle: int) -> Target:
    return live[handle].owner if handle else targets.resolve(index)


def get_random(index: int, handle: int, part: RandomPart) -> int:
    target = _owner(index, handle)
    value = int(target.session.ask(GetRandom(str(target.device), handle or None, part)))
    return value - _SEEDS if value >= _SEEDS // 2 else value


def set_random(index: int, handle: int, part: RandomPart, value: int) -> None:
    if part == "seed" and index not in targets.table:  # As in a DataLoader's process.
        targets.seeds[index] = value % _SEEDS
        return
    target = _owner(index, handle)
    target.session.submit(SetRandom(str(target.device), handle or None, part, value % _SEEDS))


def share_random(index: int, source: int, destination: int) -> None:
    target = _owner(index, destination)
    if _owner(index, source) is not target:
        raise RuntimeError("only generators of the same device can share a state")
    target.session.submit(ShareRandom(str(target.device), source or None, destination or None))


def get_random_state(index: int, handle: int) -> torch.Tensor:
    """A closed worker's own is empty, so that saving every device's still works."""
    target = _owner(index, handle)
    if not (handle or target.is_open):
        return from_bytes(b"", torch.uint8, (0,))
    data = target.session.ask(GetRandom(str(target.device), handle or None, "state"))
    return from_bytes(data, torch.uint8, (len(data),))


def set_random_state(index: int, handle: int, state: list[int]) -> None:
    target = _owner(index, handle)
    if state or handle:
        target.session.submit(SetRandom(str(target.device), handle or None, "state", bytes(state)))
