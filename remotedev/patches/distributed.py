"""What `torch.distributed` needs replaced. Our backend is also what "nccl" means in CUDA mode."""

import hashlib
import inspect
import weakref
from typing import Any

import torch

from .. import internals
from ..distributed.backend import NAME
from ..native.base import TYPE
from .patch import around

_GPU_STATE_BYTES = 16
_TWISTER_START, _TWISTER_WORDS = 24, 624  # In a CPU generator's state. A seed has too few bits.
_untimed: weakref.WeakSet[Any] = weakref.WeakSet()  # The loggers of DDP on remote devices.


@around
def new_group(original: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    asked = str(call.arguments["backend"])
    named = {part.rpartition(":")[2] for part in asked.split(",")}
    aliases = {NAME, "nccl", "undefined"} if TYPE.is_cuda else {NAME}
    is_gloo = asked == "gloo" or f"{TYPE.name}:gloo" in asked
    if not (is_gloo or named & aliases):
        return original(*args, **kwargs)
    device = call.arguments.pop("device_id", None)
    call.arguments["backend"] = torch.distributed.Backend(NAME)
    group, store = original(*call.args, **call.kwargs)
    if store is not None:  # This rank is in it.
        internals.rename_group_backend(group, "nccl" if asked == "undefined" else asked)
        if "gloo" in named:
            group.host = internals.gloo_for_cpu(group, store, call.arguments["timeout"])
        group.is_gloo = is_gloo
        if not is_gloo:
            group.settle_on(device)
    return group, store


@around
def object_device(original: Any, group: Any = None) -> Any:
    chosen = group or torch.distributed.group.WORLD
    return "cpu" if chosen and chosen.name() == NAME else original(group)


@around
def note_logger(original: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    if model.device_type == TYPE.name:
        _untimed.add(model.logger)


@around
def log_times(original: Any, logger: Any) -> None:
    if logger not in _untimed:
        original(logger)


def random_offset(original: Any) -> property:
    """DTensor gives each shard an offset. For a CPU, each offset names a state of its own."""

    def get(self: Any) -> Any:
        is_gpus = len(self.state) == _GPU_STATE_BYTES
        return original.fget(self if is_gpus else type(self)(self.state[:_GPU_STATE_BYTES] * 0))

    def put(self: Any, offset: Any) -> None:
        if len(self.state) == _GPU_STATE_BYTES:
            return original.fset(self, offset)  # type: ignore[no-any-return]
        origin = vars(self).setdefault("origin", bytes(self.state.tolist()))
        drawn = hashlib.shake_256(origin + b"%d" % int(offset)).digest(4 * _TWISTER_WORDS)
        words = torch.frombuffer(bytearray(drawn), dtype=torch.uint32).long().view(torch.uint8)
        seed = int.from_bytes(origin[:8], "little")
        self.state.copy_(torch.Generator("cpu").manual_seed(seed).get_state())
        self.state[_TWISTER_START : _TWISTER_START + len(words)] = words

    return property(get, put)
