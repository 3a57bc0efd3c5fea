"""`torch.remote`, after `torch.cuda`. A `device` of None means the current device."""

from typing import Any

import torch

from ..native.choice import core as _core
from ..tensors import targets as _targets
from ..wire.messages import QueryDevice as _QueryDevice
from . import services as _services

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
    return _core().current_device()


def set_device(device: Any) -> None:
    _core().choose_device(_targets.resolve(device).index)


device = _targets.visiting


def synchronize(device: Any = None) -> None:
    """Wait for one device's worker or, with no argument, for every worker."""
    if device is not None:
        return _targets.resolve(device).session.synchronize()
    due = (t.session for t in _targets.table if t.is_open or t.session.loss_is_news)
    sessions = list(dict.fromkeys(due))
    for session in sessions:
        session.flush()
    for session in sessions:
        session.synchronize()


def manual_seed(seed: int) -> None:
    _services.set_random(current_device(), 0, "seed", int(seed))


def manual_seed_all(seed: int) -> None:
    _targets.seed_for_new_devices = int(seed)
    for target in _targets.table:
        _services.set_random(target.index, 0, "seed", int(seed))


def seed() -> None:
    manual_seed(torch.Generator().seed())


def seed_all() -> None:
    manual_seed_all(torch.Generator().seed())


def get_rng_state(device: Any = None) -> torch.Tensor:
    """The state is empty for a closed worker, so that saving every device's still works."""
    target = _targets.resolve(device)
    if not target.is_open:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return _services.get_random_state(target.index, 0)


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    target = _targets.resolve(device)
    if not isinstance(new_state, torch.Tensor) or new_state.dtype != torch.uint8:
        raise TypeError("an RNG state must be a torch.ByteTensor")
    if state := new_state.tolist():
        _services.set_random_state(target.index, 0, state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: list[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def _query(question: str, device: Any) -> Any:
    target = _targets.resolve(device)
    return target.session.ask(_QueryDevice(str(target.device), question))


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
