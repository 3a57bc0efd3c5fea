"""Which devices there are, and what they are like."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from ...native.choice import core
from ...tensors import targets
from ..asking import asking, query

__all__ = """can_device_access_peer clock_rate current_device device device_count device_of
    get_amp_supported_dtype get_arch_list get_device_capability get_device_name
    get_device_properties has_half init is_available is_bf16_supported is_initialized
    is_tf32_supported power_draw set_device synchronize temperature utilization""".split()

# Each queues what a device, or with None every device, has been asked for but not sent.
deferred_work: list[Callable[[targets.Target | None], None]] = []

has_half = True
clock_rate = asking("clock_rate")
get_arch_list = asking("get_arch_list")
get_device_capability = asking("get_device_capability")
get_device_name = asking("get_device_name")
is_tf32_supported = asking("is_tf32_supported")
power_draw = asking("power_draw")
temperature = asking("temperature")
utilization = asking("utilization")


class device:
    """Makes a device current inside a `with` block. None and negative numbers change nothing."""

    def __init__(self, device: Any) -> None:
        is_none = device is None or (isinstance(device, int) and device < 0)
        self.idx = -1 if is_none else targets.index_of(getattr(device, "idx", device))

    def __enter__(self) -> None:
        self.prev_idx = exchange_device(self.idx)

    def __exit__(self, *_: object) -> None:
        exchange_device(self.prev_idx)


def exchange_device(index: int) -> int:
    if index < 0:
        return -1
    earlier = core().current_device()
    core().visit_device(index)
    return earlier


def init() -> None:
    """A device is ready once its `RemoteDevice` exists."""


def is_available() -> bool:
    return targets.count() > 0


_was_chosen = False


def is_initialized() -> bool:
    """As with CUDA, `set_device` counts. A device mesh would otherwise choose again."""
    return _was_chosen or bool(targets.table)


def device_count() -> int:
    """How many indices have been given out, those of closed workers included."""
    return targets.count()


def current_device() -> int:
    return core().current_device()


def set_device(device: Any) -> None:
    global _was_chosen
    if not isinstance(device, int) or device >= 0:
        core().choose_device(targets.index_of(device))
        _was_chosen = True


class device_of(device):
    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device if obj.device.type == targets.TYPE.name else None)


def synchronize(device: Any = None) -> None:
    """Wait for one device's worker or, with no argument, for every worker."""
    for queue in deferred_work:
        queue(None if device is None else targets.resolve(device))
    if device is not None:
        return targets.resolve(device).session.synchronize()
    due = (t.session for t in targets.known() if t.is_open or t.session.loss_is_news)
    sessions = list(dict.fromkeys(due))
    for session in sessions:
        session.flush()
    for session in sessions:
        session.synchronize()


def get_device_properties(device: Any = None) -> SimpleNamespace:
    return SimpleNamespace(**query("get_device_properties", device))


def can_device_access_peer(device: Any, peer_device: Any) -> bool:
    one, other = targets.resolve(device), targets.resolve(peer_device)
    if one.session is not other.session or {one.device.type, other.device.type} != {"cuda"}:
        return False
    return bool(query("can_device_access_peer", device, one.device, other.device))


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return bool(query("is_bf16_supported", None, *[] if including_emulation else [False]))


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]
