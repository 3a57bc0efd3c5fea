"""`torch.remote`, after `torch.cuda`. A `device` of None means the current device."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from . import targets as _targets
from .generators import state_from_bytes as _from_bytes
from .generators import state_to_bytes as _to_bytes

# Without this, checkpointing would not save and restore the devices' random streams.
_initialized = True


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    """How many indices have been given out, those of closed workers included."""
    return len(_targets.table)


def current_device() -> int:
    return _targets.current_index()


def set_device(device: Any) -> None:
    _targets.thread.current = _targets.resolve(device).index


@contextlib.contextmanager
def device(device: Any) -> Iterator[None]:
    earlier = _targets.thread.current
    try:
        if device is not None and device != -1:
            set_device(device)
        yield
    finally:
        _targets.thread.current = earlier


def synchronize(device: Any = None) -> None:
    """Wait for one device's worker or, with no argument, for every worker."""
    if device is not None:
        return _targets.resolve(device).session.synchronize()
    due = (t.session for t in _targets.table if t.is_open or t.session.connection.loss_is_news)
    sessions = list(dict.fromkeys(due))
    for session in sessions:
        session.flush()
    for session in sessions:
        session.synchronize()


def manual_seed(seed: int) -> None:
    _seed(_targets.resolve(), seed)


def manual_seed_all(seed: int) -> None:
    _targets.seed_for_new_devices = int(seed)
    for target in _targets.table:
        _seed(target, seed)


def _seed(target: _targets.Target, seed: int) -> None:
    target.session.note("seed", str(target.device), int(seed))


def seed() -> None:
    manual_seed(torch.Generator().seed())


def seed_all() -> None:
    manual_seed_all(torch.Generator().seed())


def get_rng_state(device: Any = None) -> torch.Tensor:
    """The state is empty for a closed worker, so that saving every device's still works."""
    target = _targets.resolve(device)
    if not target.is_open:
        return _from_bytes(b"")
    return _from_bytes(target.session.ask("get_rng_state", str(target.device)))


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    target = _targets.resolve(device)
    if state := _to_bytes(new_state):
        target.session.note("set_rng_state", str(target.device), state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: list[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def _query(question: str, device: Any) -> Any:
    target = _targets.resolve(device)
    return target.session.ask("query", str(target.device), question)


def memory_allocated(device: Any = None) -> int:
    """Bytes held by tensors. On a CPU worker, by those that the client has handles to."""
    return int(_query("memory_allocated", device))


def max_memory_allocated(device: Any = None) -> int:
    """On a CPU worker, the peak resident size of its process."""
    return int(_query("max_memory_allocated", device))


def memory_reserved(device: Any = None) -> int:
    return int(_query("memory_reserved", device))


def max_memory_reserved(device: Any = None) -> int:
    return int(_query("max_memory_reserved", device))


def reset_peak_memory_stats(device: Any = None) -> None:
    _query("reset_peak_memory_stats", device)


def mem_get_info(device: Any = None) -> tuple[int, int]:
    free, total = _query("mem_get_info", device)
    return free, total


def empty_cache() -> None:
    for target in _targets.table:
        if target.is_open:
            _query("empty_cache", target.index)


def get_device_name(device: Any = None) -> str:
    return str(_query("get_device_name", device))


def is_bf16_supported() -> bool:
    return bool(_query("is_bf16_supported", None))


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]
