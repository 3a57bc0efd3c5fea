"""Every attribute of torch or another library that remotedev replaces, and why.

CUDA mode adds the rows of `cuda_mode/table.py`.
"""

from functools import cache, partial
from typing import Any

from ..native import fallback
from ..native.base import TYPE
from ..native.choice import core, is_compiled
from ..recovery import assignments, optimizers
from ..runtime import device_module
from ..transfer import peer_copies
from ..triton import launching, presence, tuning
from . import distributed, replacements, saving, sharing
from .libraries import (
    accelerate,
    bitsandbytes,
    downloading,
    generation,
    lightning,
    moves,
    offloading,
    peft,
    safetensors,
    transformers,
    ultralytics,
)
from .patch import Patch, around, constant


def _from_device_module(name: str, reason: str, ours: str = "", **details: Any) -> Patch:
    function = getattr(device_module, ours or name)
    return Patch(f"torch.accelerator:{name}", reason, constant(function), **details)


def _in_lightning(target: str) -> str:
    return f"lightning.pytorch.{target} pytorch_lightning.{target}"


def _in_fabric(target: str) -> str:
    return f"lightning.fabric.{target} lightning_fabric.{target}"


def _in_fallback() -> bool:
    return not is_compiled()


_ForRemote = partial(Patch, applies=lambda: not TYPE.is_cuda)
_ForStorage = partial(Patch, applies=lambda: TYPE.is_cuda or _in_fallback())
_ON_THE_WORKER = "the memory is the worker's"
_ONE_BY_ONE = "it would wait for each tensor that it downloads"
_ALWAYS_ZERO = "the fallback's guard always answers device 0"
_NO_ALLOCATOR = "the fallback has no allocator, and torch does not ask for CUDA's"
_Fallback = partial(Patch, applies=_in_fallback)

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
        "torch.nn:Module._apply",
        "a model moves through the cache, or with one wait",
        replacements.move_module,
    ),
    Patch(
        "torch.nn:Module.load_state_dict",
        "what it uploads is weights, for the worker's cache",
        replacements.load_state,
    ),
    Patch(
        "torch.serialization:load",
        "the worker's cache may have what it uploads",
        replacements.load_file,
    ),
    Patch(
        "transformers.modeling_utils:PreTrainedModel.from_pretrained",
        "what it uploads is weights, for the worker's cache",
        replacements.load_pretrained,
    ),
    Patch(
        "accelerate.utils.modeling:set_module_tensor_to_device",
        "what it uploads is weights, for the worker's cache",
        offloading.load_tensor,
    ),
    Patch(
        "accelerate.hooks:CpuOffload.init_hook",
        "these weights will come back, so they need not be downloaded",
        offloading.offload_module,
    ),
    Patch(
        "diffusers.hooks.group_offloading:ModuleGroup.onload_",
        "what it uploads is weights, which will come back",
        offloading.load_group,
    ),
    Patch(
        "diffusers.hooks.group_offloading:ModuleGroup.offload_",
        _ONE_BY_ONE,
        offloading.offload_group,
    ),
    Patch(
        "torch.optim:Optimizer.load_state_dict",
        "counts that were loaded onto the device would be read on every step",
        replacements.keep_counts_here,
    ),
    Patch(
        "torch.nn:RNNBase.flatten_parameters",
        "torch packs weights for cuDNN only if they are on a local GPU",
        replacements.flatten_parameters,
    ),
    Patch(
        "torch.serialization:save",
        "a late error or a lost worker must not cost the earlier file",
        saving.atomically,
    ),
    Patch(
        "torch.serialization:location_tag",
        "saving asks for all of its storages at once",
        saving.note_storages,
    ),
    Patch(
        "torch:UntypedStorage.cpu",
        "torch's own queues an op for each storage, which would end the reading ahead",
        saving.storage_to_cpu,
    ),
    Patch(
        "torch:Tensor.__dlpack__ torch.utils.dlpack:to_dlpack",
        "another library would take a handle for a pointer",
        replacements.refuse_export,
    ),
    Patch(
        "torch:UntypedStorage._share_fd_cpu_ torch:UntypedStorage._share_filename_cpu_ "
        "torch:UntypedStorage._share_cuda_",
        "multiprocessing's own error would not name the limit",
        sharing.refuse_storage,
    ),
    Patch(
        "multiprocessing.reduction:ForkingPickler._extra_reducers",
        "a DataLoader's batch can be copied, and any other tensor's error must reach the program",
        sharing.reducers,
    ),
    Patch(
        "torch:UntypedStorage._byteswap",
        "it would take a handle for a pointer",
        replacements.swap_bytes,
    ),
    Patch(
        "torch.optim:Optimizer.profile_hook_step",
        "a step may have to be undone after a late error",
        partial(optimizers.guard_steps, peer_copies.spread_errors),
    ),
    Patch(
        "torch.optim.lr_scheduler:LRScheduler.__init_subclass__",
        "a scheduler's step may have to be undone after a late error",
        optimizers.guard_schedulers,
    ),
    Patch(
        "torch.optim.swa_utils:AveragedModel.update_parameters",
        "its count is on the CPU, and may have to be undone after a late error",
        optimizers.guard_average,
    ),
    Patch(
        "torch:Tensor.__setattr__",
        "an assignment to .grad or .data may have to be undone after a late error",
        assignments.watch_setattr,
    ),
    Patch("torch:Tensor.__delattr__", "so may deleting .grad", assignments.watch_delattr),
    Patch("gc:freeze", "it hides the parameters that recovery looks for", assignments.watch_freeze),
    Patch(
        "torch.utils:swap_tensors",
        "it refuses a tensor to which recovery has a weak reference",
        assignments.untrack_swapped,
    ),
    Patch(
        "torch.amp:GradScaler._lazy_init_scale_growth_tracker torch.amp:GradScaler.unscale_ "
        "torch.amp:GradScaler.step torch.amp:GradScaler.update",
        "each may have to be undone after a late error",
        optimizers.guard_scaler,
    ),
    _ForRemote(
        "torch:autocast.__init__",
        "the default dtype depends on the worker's device",
        replacements.autocast_init,
    ),
    _ForRemote(
        "torch.cuda:_lazy_init",
        "where there is no local GPU, the error says how to reach a remote one",
        replacements.explain_missing_gpu,
    ),
    _ForRemote(
        "torch:autocast.__enter__", 'autocast("cuda") gets a warning', replacements.autocast_enter
    ),
    _ForRemote(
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
        "bitsandbytes.optim.optimizer:Optimizer8bit.get_state_buffer",
        "paged memory would be allocated on this machine",
        bitsandbytes.state_buffer,
    ),
    Patch(
        "torch.utils._triton:has_triton_package",
        "our stand-in for Triton cannot compile",
        lambda original: cache(lambda: not presence.is_offered and original()),
    ),
    Patch(
        "torch._dynamo.variables.builder:VariableBuilder._wrap",
        "Dynamo knows a Triton kernel only where this machine could run it",
        around(launching.wrap_for_dynamo),
    ),
    Patch(
        "triton.runtime.jit:JITFunction.run",
        "a kernel launched here would take handles for pointers",
        launching.forwarding,
    ),
    Patch(
        "triton.runtime.autotuner:Autotuner._bench",
        "timing from here would measure the link",
        around(tuning.bench),
    ),
    Patch(
        "triton.runtime.autotuner:Autotuner.check_disk_cache",
        "its key would describe this machine's GPU and compiler",
        around(tuning.check_disk_cache),
    ),
    _ForRemote(
        "torch._dynamo.variables.optimizer:OptimizerVariable._set_capturable",
        "it has a list of device types, and a count of steps on the CPU keeps a graph unfused",
        replacements.count_steps_on_device,
    ),
    Patch(
        "torch:_TorchCompileInductorWrapper.__call__",
        "Inductor here would generate code that reads handles",
        replacements.compile_on_worker,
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
    Patch(
        "torch.distributed.distributed_c10d:_new_process_group_helper",
        '"nccl" means our backend, and a group learns its device here',
        distributed.new_group,
    ),
    _from_device_module("empty_cache", _ON_THE_WORKER),
    _from_device_module("memory_stats", _ON_THE_WORKER),
    _from_device_module("reset_peak_memory_stats", _ON_THE_WORKER),
    _from_device_module("reset_accumulated_memory_stats", _ON_THE_WORKER),
    _from_device_module("get_memory_info", _ON_THE_WORKER, "mem_get_info"),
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
        "ultralytics.utils.nms:non_max_suppression",
        "its time limit would count the link's round trips, and drop detections",
        ultralytics.without_time_limit,
    ),
    Patch(
        "transformers.integrations.hub_kernels:kernelize",
        "a kernel from the hub would read handles, or refuse the device",
        transformers.kernelize,
    ),
    Patch(
        "transformers.generation.utils:GenerationMixin._sample",
        "it would wait after each token",
        generation.sample,
    ),
    Patch(
        "transformers.generation.utils:GenerationMixin._prepare_special_tokens",
        "it would wait twice, for values that it has just uploaded",
        generation.prepare_tokens,
    ),
    Patch(
        "transformers.generation.utils:StopCheck.__call__",
        "the next steps are queued while its answer is on the way",
        generation.check_stop,
    ),
    Patch(
        "transformers.generation.utils:StopCheck.finish",
        "the steps that were queued after the stop are undone",
        generation.count_undone,
    ),
    Patch(
        "transformers.masking_utils:_ignore_causal_mask_sdpa",
        "it would wait at each token of a padded batch",
        generation.ignore_causal_mask,
    ),
    Patch(
        "transformers.masking_utils:create_bidirectional_mask",
        "it would wait at each token of an encoder-decoder",
        generation.bidirectional_mask,
    ),
    _ForRemote(
        "transformers.utils.import_utils:is_torch_bf16_gpu_available",
        "it has a list of device types",
        transformers.supports_bf16,
    ),
    _ForRemote(
        "transformers.trainer:Trainer.__init__",
        "it would move a remote model to this machine",
        transformers.start_trainer,
    ),
    _ForRemote(
        "transformers.trainer:Trainer._save_rng_state",
        "resuming needs the device's random state",
        transformers.save_rng_state,
    ),
    _ForRemote(
        "transformers.trainer:Trainer._load_rng_state",
        "resuming needs the device's random state",
        transformers.load_rng_state,
    ),
    Patch(
        "safetensors:safe_open",
        "it has a list of device types",
        safetensors.accept_remote_devices,
    ),
    Patch(
        # The last also serves those who have already imported the others under another name.
        "safetensors.torch:save safetensors.torch:save_file safetensors.torch:_flatten_as_ptr",
        _ONE_BY_ONE,
        downloading.all_of("tensors"),
    ),
    Patch(
        _in_fabric("utilities.optimizer:_optimizer_to_device"),
        _ONE_BY_ONE,
        downloading.all_of("optimizer", lambda optimizer: optimizer.state),
    ),
    _ForRemote(
        "transformers.pipelines.base:Pipeline.__init__",
        "it would move a remote model to this machine",
        transformers.start_pipeline,
    ),
    _ForRemote(
        "peft.utils.other:infer_device",
        "a local model's adapter would go to a worker and back",
        peft.infer_device,
    ),
    _ForRemote(
        _in_lightning("trainer.connectors.accelerator_connector:_AcceleratorConnector.__init__"),
        "its registry must have the accelerator before it is asked",
        lightning.start_connector,
    ),
    _ForRemote(
        _in_lightning("trainer.trainer:Trainer._run"),
        "it chooses a device before it has seen the model",
        lightning.run_trainer,
    ),
    _ForRemote(
        _in_lightning(
            "trainer.connectors.accelerator_connector:"
            "_AcceleratorConnector._check_and_init_precision"
        ),
        "it chooses a precision for the CPU before it has seen the model",
        lightning.choose_precision,
    ),
    _ForRemote(
        _in_fabric("connector:_Connector.__init__"),
        "it has a list of device types",
        lightning.start_fabric,
    ),
    _ForRemote(
        _in_fabric("connector:_Connector._check_and_init_precision"),
        "it takes any device that it does not know for CUDA",
        lightning.choose_fabric_precision,
    ),
    _ForRemote(
        "accelerate.state:PartialState.default_device",
        "older releases have a list of device types",
        accelerate.default_device,
    ),
    _ForRemote(
        "accelerate.checkpointing:save_accelerator_state",
        "older releases leave out the device's random state",
        accelerate.save_state,
    ),
    _ForRemote(
        "accelerate.checkpointing:load_accelerator_state",
        "older releases leave out the device's random state",
        accelerate.load_state,
    ),
    _ForRemote(
        "torch.nn:Module.to",
        "a library that knows no remote device would quietly move a model to this machine",
        moves.announce,
    ),
    Patch(
        "torch.autograd.profiler:profile.__init__",
        "it would look for a tracer of the device in this process",
        replacements.start_profiler,
    ),
    _from_device_module(
        "current_device_index", _ALWAYS_ZERO, ours="current_device", applies=_in_fallback
    ),
    _from_device_module("set_device_index", _ALWAYS_ZERO, ours="set_device", applies=_in_fallback),
    _from_device_module("device_index", _ALWAYS_ZERO, ours="device", applies=_in_fallback),
    _Fallback("torch:Tensor.new torch:Tensor.new_tensor", _ALWAYS_ZERO, fallback.on_own_device),
    _ForStorage("torch:UntypedStorage.__new__", _NO_ALLOCATOR, fallback.storage_constructor),
    _ForStorage("torch:UntypedStorage.new", _NO_ALLOCATOR, fallback.empty_storage),
    _ForStorage(
        "torch:UntypedStorage.resize_",
        _NO_ALLOCATOR,
        lambda native: fallback.storage_resize(core().services, native),
    ),
    _ForStorage(
        "torch.accelerator:empty_host_cache", _NO_ALLOCATOR, lambda _: lambda: None, since=(2, 12)
    ),
    _Fallback(
        "torch:Generator",
        "the fallback cannot give torch a generator",
        lambda native: fallback.generator_class(core(), native),
    ),
    Patch(
        "torch.distributed.distributed_c10d:_get_object_coll_device",
        "pickles start and end on this machine, whichever device is current",
        distributed.object_device,
    ),
    Patch(
        "torch.nn.parallel.distributed:DistributedDataParallel._ddp_init_helper",
        "its logger does not know which device it is for",
        distributed.note_logger,
    ),
    Patch(
        "torch.distributed:Logger.set_runtime_stats_and_log",
        "it would warn that it cannot time the device",
        distributed.log_times,
    ),
    Patch(
        "torch.distributed.tensor._random:_PhiloxState.offset",
        "it moves a GPU generator's offset, and a CPU worker's has none",
        distributed.random_offset,
    ),
]
