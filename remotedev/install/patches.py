"""Every attribute of torch that remotedev replaces, and why."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from types import ModuleType
from typing import Any, NamedTuple

import wrapt

from ..kernels import optimizers, saving
from ..native import fallback
from ..native.choice import core
from ..protocol.internals import OLDEST_TORCH, torch_version
from . import device_module, replacements


class Patch(NamedTuple):
    targets: str  # Each is "module:attribute". It is replaced once the module has been imported.
    reason: str
    replace: Callable[[Any], Any]
    since: tuple[int, int] = OLDEST_TORCH  # The first version of torch that has it.
    only_in_fallback: bool = False


def _by_our_own(name: str, reason: str, *, ours: str = "", only_in_fallback: bool = False) -> Patch:
    function = getattr(device_module, ours or name)
    target = f"torch.accelerator:{name}"
    return Patch(target, reason, lambda _: function, only_in_fallback=only_in_fallback)


_ON_THE_WORKER = "the memory is the worker's"
_ALWAYS_ZERO = "the fallback's guard always answers device 0"
_NO_ALLOCATOR = "the fallback has no allocator"
_Fallback = partial(Patch, only_in_fallback=True)

PATCHES = [
    Patch(
        "torch.autograd:Variable._execution_engine",
        "backward's own threads would not see Ctrl-C, and are counted before all devices exist",
        replacements.Engine,
    ),
    Patch(
        "torch._tensor_str:_tensor_str",
        "printing fetches what it shows in one wait",
        replacements.format_values,
    ),
    Patch(
        "torch.nn:Module._apply", "a model moves with one progress bar", replacements.move_module
    ),
    Patch(
        "torch.nn:RNNBase.flatten_parameters",
        "torch packs weights for cuDNN only if they are on a local GPU",
        replacements.flatten_parameters,
    ),
    Patch(
        "torch:save torch.serialization:save",
        "a late error must not cost the earlier file",
        saving.checked,
    ),
    Patch(
        "torch:Tensor.__dlpack__ torch:to_dlpack torch.utils.dlpack:to_dlpack",
        "another library would take a handle for a pointer",
        replacements.refuse_export,
    ),
    Patch(
        "torch:UntypedStorage._share_fd_cpu_ torch:UntypedStorage._share_filename_cpu_",
        "multiprocessing's own error would not name the limit",
        replacements.refuse_sharing,
    ),
    Patch(
        "torch:UntypedStorage._byteswap",
        "it would take a handle for a pointer",
        replacements.swap_bytes,
    ),
    Patch(
        "torch.optim:Optimizer.profile_hook_step", "a step is a transaction", optimizers.guard_steps
    ),
    Patch(
        "torch.optim.lr_scheduler:LRScheduler.__new__",
        "a scheduler is undone with its optimizer's step",
        optimizers.note_schedulers,
    ),
    Patch(
        "torch.amp:GradScaler._lazy_init_scale_growth_tracker torch.amp:GradScaler.unscale_ "
        "torch.amp:GradScaler.step torch.amp:GradScaler.update",
        "each is a transaction",
        optimizers.guard_scaler,
    ),
    Patch(
        "torch:autocast.__init__",
        "the default dtype depends on the worker's device",
        replacements.autocast_init,
    ),
    Patch(
        "torch:autocast.__enter__", 'autocast("cuda") gets a warning', replacements.autocast_enter
    ),
    Patch("torch:autocast.__exit__", 'autocast("cuda") gets a warning', replacements.autocast_exit),
    Patch(
        "torch:clear_autocast_cache",
        "torch's own cache of cast weights is out of reach",
        replacements.clear_autocast_cache,
    ),
    Patch(
        "torch.nn:LinearCrossEntropyOptions._adjust",
        "it picks a precision by device type",
        replacements.adjust_loss_options,
        since=(2, 13),
    ),
    Patch(
        "torch._library.custom_ops:CustomOpDef._register_to_dispatcher",
        "a body for every device should run on the worker if it can",
        replacements.define_custom_op,
    ),
    Patch(
        "torch:_TorchCompileInductorWrapper.__call__",
        "Inductor here would generate code that reads handles",
        replacements.compile_on_worker,
    ),
    Patch(
        "torch._dynamo.backends.registry:_lazy_import",
        'the entry point for backend="remote" exists only where the package is installed',
        replacements.offer_backend,
    ),
    Patch(
        "torch.distributed.rpc.api:_finalize_shutdown torch.distributed.rpc:TensorPipeAgent.join",
        "shutting down would wait for ever for the call that a relay holds",
        replacements.close_rpc_workers,
    ),
    Patch(
        "torch.accelerator:synchronize",
        "with no device, it waits for every worker",
        replacements.synchronize,
    ),
    _by_our_own("empty_cache", _ON_THE_WORKER),
    _by_our_own("memory_allocated", _ON_THE_WORKER),
    _by_our_own("max_memory_allocated", _ON_THE_WORKER),
    _by_our_own("memory_reserved", _ON_THE_WORKER),
    _by_our_own("max_memory_reserved", _ON_THE_WORKER),
    _by_our_own("reset_peak_memory_stats", _ON_THE_WORKER),
    _by_our_own("get_memory_info", _ON_THE_WORKER, ours="mem_get_info"),
    _by_our_own("current_device_index", _ALWAYS_ZERO, ours="current_device", only_in_fallback=True),
    _by_our_own("set_device_index", _ALWAYS_ZERO, ours="set_device", only_in_fallback=True),
    _by_our_own("device_index", _ALWAYS_ZERO, ours="device", only_in_fallback=True),
    _Fallback("torch:Tensor.new torch:Tensor.new_tensor", _ALWAYS_ZERO, fallback.on_own_device),
    _Fallback("torch:UntypedStorage.__new__", _NO_ALLOCATOR, fallback.storage_constructor),
    _Fallback("torch:UntypedStorage.new", _NO_ALLOCATOR, fallback.empty_storage),
    _Fallback(
        "torch:UntypedStorage.resize_",
        _NO_ALLOCATOR,
        lambda native: fallback.storage_resize(core(), native),
    ),
    _Fallback(
        "torch.accelerator:empty_host_cache", _NO_ALLOCATOR, lambda _: lambda: None, since=(2, 12)
    ),
    _Fallback(
        "torch:Generator",
        "the fallback cannot give torch a generator",
        lambda native: fallback.generator_class(core(), native),
    ),
]


def _replace(path: str, replace: Callable[[Any], Any], module: ModuleType) -> None:
    parents, _, name = path.rpartition(".")
    try:
        owner = attrgetter(parents)(module) if parents else module
        original = getattr(owner, name)
    except AttributeError:
        return  # What torch no longer has needs no patch. The tests say when that happens.
    setattr(owner, name, replace(original))


def apply() -> None:
    is_fallback = isinstance(core(), fallback.FallbackCore)
    for patch in PATCHES:
        if torch_version() >= patch.since and (is_fallback or not patch.only_in_fallback):
            for target in patch.targets.split():
                module, _, path = target.partition(":")
                wrapt.register_post_import_hook(partial(_replace, path, patch.replace), module)
