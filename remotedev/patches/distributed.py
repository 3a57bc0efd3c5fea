"""What `torch.distributed` needs replaced. Our backend is also what "nccl" means in CUDA mode."""

import contextlib
import inspect
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from .. import internals
from ..distributed.backend import NAME
from ..native.base import TYPE
from ..tensors import targets
from .patch import around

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
    ours = (group or torch.distributed.group.WORLD).name() == NAME
    return "cpu" if ours else original(group)


@around
def note_logger(original: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    if model.device_type == TYPE.name:
        _untimed.add(model.logger)


@around
def log_times(original: Any, logger: Any) -> None:
    if logger not in _untimed:
        original(logger)


@contextlib.contextmanager
def _own_stream(spec: Any, generator: Any) -> Iterator[None]:
    """Every rank draws the same seed, and each shard adds its position."""
    module, mesh = getattr(torch, TYPE.name), spec.mesh
    shared = torch.Generator().set_state(
        generator.get_state() if generator else module.get_rng_state()
    )
    seed, position = int(torch.randint(1 << 62, (), generator=shared, device="cpu")), 0
    for placement, place, size in zip(
        spec.placements, mesh.get_coordinate(), mesh.shape, strict=True
    ):
        if not (placement.is_replicate() or placement.is_partial()):
            position = position * size + place
    earlier = module.get_rng_state() if generator else shared.get_state()
    module.set_rng_state(torch.Generator().manual_seed(seed + position).get_state())
    try:
        yield
    finally:
        module.set_rng_state(earlier)
        if generator:
            generator.set_state(shared.get_state())


@around
def random_region(original: Any, tracker: Any, spec: Any, generator: Any = None) -> Any:
    is_cpu = spec.mesh.device_type == TYPE.name and targets.resolve(None).device.type == "cpu"
    if is_cpu and tracker.distribute_region_enabled:
        return _own_stream(spec, generator)
    return original(tracker, spec, generator)
