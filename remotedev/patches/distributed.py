"""What `torch.distributed` needs replaced. Our backend is also what "nccl" means in CUDA mode."""

import functools
import hashlib
import inspect
import weakref
from typing import Any

import torch

from .. import internals
from ..distributed import passes
from ..distributed.backend import NAME
from ..native.base import TYPE
from ..recovery.undo import Undo
from .patch import Patch, apply, around

_GPU_STATE_BYTES = 16
_TWISTER_START, _TWISTER_WORDS = 24, 624  # In a CPU generator's state. A seed has too few bits.
_REBUILD = "Make the model again, and load a checkpoint"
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
        _patch_models()
        name, c10d = "nccl" if asked == "undefined" else asked, torch.distributed.distributed_c10d
        internals.rename_group_backend(group, name)
        c10d._world.pg_backend_config[group] = str(c10d.BackendConfig(c10d.Backend(name)))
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
        passes.watch_replica(model)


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


@around
def _fsdp2_forward(original: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
    if state._is_root and passes.is_next_forward(state._device):
        record, shared = passes.of(state._comm_ctx), state._state_ctx
        was_cut_short = shared.post_backward_final_callback_queued
        if was_cut_short and not hasattr(state, "_reset_iter_state"):
            raise passes.cannot_go_on("FSDP2 of this version", _REBUILD)
        if was_cut_short or record.has_failed:
            _reset_fsdp2(state)
            record.restart()
    return original(state, *args, **kwargs)


def _reset_fsdp2(root: Any) -> None:
    """Drops what it has gathered, and the unreduced gradients, which `zero_grad` cannot reach."""
    if hasattr(root, "_reset_iter_state"):
        root._reset_iter_state()
    for state in root._state_ctx.all_states:
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for group in filter(None, groups):
            group._to_sharded()
            group._partial_reduce_output = None
            for each in group.fsdp_params:
                each.unsharded_accumulated_grad = each.grad_offload_event = None
                if hasattr(each, "_unsharded_param"):
                    each._unsharded_param.grad = None


@around
def _fsdp2_gathered(original: Any, group: Any) -> None:
    is_gathering = group._all_gather_result is not None
    original(group)
    if is_gathering:
        passes.if_spoiled(group.device, passes.of(group.comm_ctx).fail)


@around
def _fsdp2_backward(original: Any, group: Any, *args: Any) -> None:
    original(group, *args)
    record = passes.of(group.comm_ctx)
    record.is_accumulating |= not (group.reduce_grads and group.all_reduce_grads)
    passes.if_spoiled(group.device, record.fail)


@around
def _fsdp1_init(original: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    if model.compute_device.type == TYPE.name:
        model.limit_all_gathers = False


@around
def _fsdp1_forward(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if model._is_root and passes.is_next_forward(model.compute_device):
        if vars(model).get("_post_backward_callback_queued"):
            raise passes.cannot_go_on("FSDP1", _REBUILD)
        if (record := passes.of(model._exec_order_data)).has_failed:
            record.restart()
    result = original(model, *args, **kwargs)
    passes.if_spoiled(model.compute_device, functools.partial(_reshard_fsdp1, weakref.ref(model)))
    return result


def _reshard_fsdp1(reference: Any, undo: Undo) -> None:
    """Otherwise it would go on with the weights that it has failed to gather."""
    handle = None if (model := reference()) is None else model._handle
    if handle and handle.uses_sharded_strategy and not handle.needs_unshard():
        whole = handle._get_padded_unsharded_flat_param()
        if undo.has_failed(whole) or undo.unwritten.keys() & undo.handles(whole):
            handle.reshard(free_unsharded_flat_param=True)
            handle.post_reshard()
            handle._prefetched = False


@around
def _fsdp1_backward(original: Any, state: Any, *args: Any) -> None:
    original(state, *args)
    record = passes.of(state._exec_order_data)
    record.is_accumulating |= not state._sync_gradients
    passes.if_spoiled(state.compute_device, record.fail)


@around
def _ddp_forward(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and (record := passes.of(model)).has_failed:
        record.restart()
    try:
        return original(model, *args, **kwargs)
    except RuntimeError as error:
        if "unmarked_param_indices" in str(error):  # Its reducer's own assertion.
            raise passes.cannot_go_on("DDP", "Wrap the module in DDP again") from error
        raise


@around
def _zero_grad(original: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        passes.end_accumulation()
    return original(*args, **kwargs)


_FSDP2 = "torch.distributed.fsdp._fully_shard._fsdp_"
_RESTARTS = "a pass that a late error spoiled must not reach the next"
_NOTES = "a late error may spoil its result"
_PATCHES = [
    Patch("torch.nn.parallel:DistributedDataParallel._pre_forward", _RESTARTS, _ddp_forward),
    Patch(f"{_FSDP2}state:FSDPState._pre_forward", _RESTARTS, _fsdp2_forward),
    Patch(f"{_FSDP2}param_group:FSDPParamGroup.wait_for_unshard", _NOTES, _fsdp2_gathered),
    Patch(f"{_FSDP2}param_group:FSDPParamGroup.post_backward", _NOTES, _fsdp2_backward),
    Patch(
        "torch.distributed.fsdp:FullyShardedDataParallel.__init__",
        "its rate limiter would raise a late error in mid-pass, and a worker frees memory in order",
        _fsdp1_init,
    ),
    Patch("torch.distributed.fsdp:FullyShardedDataParallel.forward", _RESTARTS, _fsdp1_forward),
    Patch("torch.distributed.fsdp._runtime_utils:_post_backward_hook", _NOTES, _fsdp1_backward),
    Patch(
        "torch.optim:Optimizer.zero_grad torch.nn:Module.zero_grad",
        "it gives up the gradients that a late error may have cost",
        _zero_grad,
    ),
]


@functools.cache
def _patch_models() -> None:
    """A program with no group on a remote device is spared these."""
    apply(_PATCHES)
