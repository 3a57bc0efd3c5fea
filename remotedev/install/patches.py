"""Every attribute of torch or another library that remotedev replaces, and why."""

import sys
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from types import ModuleType
from typing import Any, NamedTuple

import wrapt

from .. import internals
from ..kernels import optimizers, saving
from ..native import fallback
from ..native.choice import core, is_compiled
from ..protocol.internals import OLDEST_TORCH, torch_version
from . import device_module, replacements
from .libraries import lightning, peft, safetensors, transformers


class Patch(NamedTuple):
    targets: str  # Each is "module:attribute". It is replaced once the module has been imported.
    reason: str
    replace: Callable[[Any], Any]
    since: tuple[int, int] = OLDEST_TORCH  # The first version of torch that has it.
    only_in_fallback: bool = False


def _by_our_own(name: str, reason: str, ours: str = "", **details: Any) -> Patch:
    function = getattr(device_module, ours or name)
    return Patch(f"torch.accelerator:{name}", reason, lambda _: function, **details)


def _in_lightning(target: str) -> str:
    return f"lightning.pytorch.{target} pytorch_lightning.{target}"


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
        "torch.serialization:save",
        "a late error must not cost the earlier file",
        saving.checked,
    ),
    Patch(
        "torch:Tensor.__dlpack__ torch.utils.dlpack:to_dlpack",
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
    _by_our_own("memory_stats", _ON_THE_WORKER),
    _by_our_own("reset_peak_memory_stats", _ON_THE_WORKER),
    _by_our_own("reset_accumulated_memory_stats", _ON_THE_WORKER),
    _by_our_own("get_memory_info", _ON_THE_WORKER, "mem_get_info"),
    Patch(
        "torch.accelerator:get_device_capability",
        "the dtypes are the worker's",
        replacements.device_capability,
    ),
    Patch(
        "torch.nn.attention.flex_attention:_validate_device",
        "it has a list of device types",
        replacements.validate_flex_device,
    ),
    Patch(
        "transformers.integrations.hub_kernels:kernelize",
        "a kernel from the hub would read handles, or refuse the device",
        transformers.kernelize,
    ),
    Patch(
        "transformers.utils.import_utils:is_torch_bf16_gpu_available",
        "it has a list of device types",
        transformers.supports_bf16,
    ),
    Patch(
        "transformers.trainer:Trainer.__init__",
        "it would move a remote model to this machine",
        transformers.start_trainer,
    ),
    Patch(
        "transformers.trainer:Trainer._save_rng_state",
        "resuming needs the device's random state",
        transformers.save_rng_state,
    ),
    Patch(
        "transformers.trainer:Trainer._load_rng_state",
        "resuming needs the device's random state",
        transformers.load_rng_state,
    ),
    Patch(
        "safetensors:safe_open",
        "it has a list of device types",
        safetensors.teach_safe_open,
    ),
    Patch(
        "transformers.pipelines.base:Pipeline.__init__",
        "it would move a remote model to this machine",
        transformers.start_pipeline,
    ),
    Patch(
        "peft.utils.other:infer_device",
        "a local model's adapter would go to a worker and back",
        peft.infer_device,
    ),
    Patch(
        _in_lightning("trainer.connectors.accelerator_connector:_AcceleratorConnector.__init__"),
        "its registry must have the accelerator before it is asked",
        lightning.start_connector,
    ),
    Patch(
        _in_lightning("trainer.trainer:Trainer._run"),
        "it chooses a device before it has seen the model",
        lightning.run_trainer,
    ),
    Patch(
        "lightning.fabric.fabric:Fabric._move_model_to_device",
        "it would quietly move a remote model to this machine",
        lightning.move_for_fabric,
    ),
    Patch(
        "torch.accelerator.graphs:Graph.__new__",
        "torch's own error would not name the remedy",
        replacements.refuse_graphs,
        since=(2, 12),
    ),
    Patch(
        "torch.autograd.profiler:profile.__init__",
        "it would look for a tracer of the device in this process",
        replacements.start_profiler,
    ),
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
        return  # What a library no longer has needs no patch. The tests say when that happens.
    setattr(owner, name, replacement := replace(original))
    if not parents:  # Other modules may have imported it by name.
        for other in list(sys.modules.values()):
            if issubclass(type(other), ModuleType) and other not in internals.HOLDING_ORIGINALS:
                names = object.__getattribute__(other, "__dict__")  # A lazy one must not load.
                if names.get(name) is original:
                    names[name] = replacement


def apply() -> None:
    for patch in PATCHES:
        if torch_version() >= patch.since and not (patch.only_in_fallback and is_compiled()):
            for target in patch.targets.split():
                module, _, path = target.partition(":")
                wrapt.register_post_import_hook(partial(_replace, path, patch.replace), module)
