"""The private names of torch that the client uses. `patches.table` has those it replaces."""

import contextlib
import ctypes
import logging
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils import backend_registration

from .protocol.internals import private

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

enter_autocast = private("torch.amp._enter_autocast")
from_dlpack = private("torch._C._from_dlpack")
to_dlpack = private("torch._C._to_dlpack")
NativeGenerator = private("torch._C.Generator")
increment_versions = private("torch._C._increment_version")
backward_pass = private("torch._C._current_graph_task_id")
tracing_state = private("torch._C._get_tracing_state")
is_view = private("torch.Tensor._is_view")
is_excluded = private("torch._C._dispatch_tls_is_dispatch_key_excluded")
allow_jit_fusion_on_gpus = private("torch._C._jit_override_can_fuse_on_gpu")
has_cuda = private("torch._C._has_cuda")
generator_identity = private("torch._C.Generator._cdata").__get__
has_kernel = private("torch._C._dispatch_has_kernel_for_dispatch_key")
ops_with_kernel = private("torch._C._dispatch_get_registrations_for_dispatch_key")
find_schema = private("torch._C._get_schema")
takes_numbers_as_tensors = private("torch._C._should_allow_numbers_as_tensors")
keys_after = private("torch._C._dispatch_keyset_full_after")
keys_of = private("torch._C._dispatch_keys")
transforms_active = private("torch._C._are_functorch_transforms_active")
keeps_graph = private("torch._C._autograd._get_current_graph_task_keep_graph")
saved_tensor_hooks = private("torch._C._autograd._top_saved_tensors_default_hooks")
set_multithreading = private("torch._C._set_multithreading_enabled")
is_multithreading = private("torch._C._is_multithreading_enabled")
make_subclass = private("torch.Tensor._make_subclass")
no_torch_function = private("torch._C._disabled_torch_function_impl")
custom_op_definitions = private("torch._library.custom_ops.OPDEFS")
set_up_python_backend = private(
    "torch.utils.backend_registration._setup_privateuseone_for_python_backend"
)
backend_name = private("torch._C._get_privateuse1_backend_name")
_DeviceType = private("torch._C._autograd.DeviceType")
PROFILING = private("torch._C._profiler.ProfilerState.KINETO")
PROFILING_BY_MARKS = {
    "remote": private("torch._C._profiler.ProfilerState.KINETO_PRIVATEUSE1_FALLBACK"),
    "cuda": private("torch._C._profiler.ProfilerState.KINETO_GPU_FALLBACK"),
}
Key = private("torch._C.DispatchKey")
KeySet = private("torch._C.DispatchKeySet")
ExcludeKeys = private("torch._C._ExcludeDispatchKeyGuard")
FakeTensor = private("torch._subclasses.fake_tensor.FakeTensor")
FakeTensorMode = private("torch._subclasses.fake_tensor.FakeTensorMode")
DATA_DEPENDENT = (
    private("torch._subclasses.fake_tensor.DynamicOutputShapeException"),
    private("torch._subclasses.fake_tensor.DataDependentOutputException"),
)
print_options = private("torch._tensor_str.PRINT_OPTS")
to_copy = private("torch.ops.aten._to_copy.default")
training_batch_norm = private("torch.ops.aten._batch_norm_with_update.default")
fused_rms_norm = private("torch.ops.aten._fused_rms_norm.default")
math_attention = private("torch.ops.aten._scaled_dot_product_attention_math.default")
flash_on_cpu = private("torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default")
flash_attention = private("torch.ops.aten._scaled_dot_product_flash_attention.default")
efficient_attention = private("torch.ops.aten._scaled_dot_product_efficient_attention.default")
cudnn_attention = private("torch.ops.aten._scaled_dot_product_cudnn_attention.default")

_set_grad_enabled = private("torch._C._set_grad_enabled")
NoTorchFunction = private("torch._C.DisableTorchFunction")
_frames = private("torch._C._dynamo.eval_frame")
_FrameAction = private("torch._C._dynamo.eval_frame._FrameAction")
_FrameExecStrategy = private("torch._C._dynamo.eval_frame._FrameExecStrategy")
_forward_ad = private("torch.autograd.forward_ad")
private("torch.autograd.forward_ad._current_level")


def device_type_code(key: str) -> int:
    return int(getattr(_DeviceType, key))


def call_kernel(op: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run the kernel that `op` has for one dispatch key."""
    return op._op_dk(key, *args, **kwargs)


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Under torch.compile, Dynamo would otherwise trace into a kernel that an eager op calls."""
    skip = _FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _FrameExecStrategy(skip, skip))


def breaks_graphs(function: F) -> F:
    """`torch.compiler.disable`, without the seconds that it takes to import the compiler."""
    hide_from_dynamo(function)
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg="a remote call")
    return function


def install_kernel(library: Any, name: str, key: str, kernel: Any, with_keyset: bool) -> None:
    if hasattr(kernel, "__code__"):
        hide_from_dynamo(kernel)
    # Library.impl would look every op up again, which makes registration three times slower.
    library.m.impl(name, key, kernel, with_keyset)


def name_device_type(name: str, module: Any) -> None:
    backend_registration.rename_privateuse1_backend(name)
    backend_registration.generate_methods_for_privateuse1_backend()
    private("torch._register_device_module")(name, module)


def with_grad_mode(enabled: bool, action: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Unlike `torch.no_grad`, no interrupt can leave this half done."""
    earlier = torch.is_grad_enabled()
    try:
        _set_grad_enabled(enabled)
        return action(*args, **kwargs)
    finally:
        _set_grad_enabled(earlier)


@contextlib.contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def in_forward_ad() -> bool:
    return bool(_forward_ad._current_level >= 0)


def custom_op_facts(definition: Any) -> tuple[str, str | None, bool]:
    """Its name, its module, and whether its Python body is meant for any device."""
    return definition._qualname, definition._init_fn.__module__, None in definition._backend_fns


def _boxing(compiler: Callable[..., Any]) -> Any:
    boxed = private("torch._functorch.aot_autograd.make_boxed_func")
    return lambda graph, _: boxed(compiler(graph))


def aot_backend(compiler: Callable[..., Any], **options: Any) -> Any:
    make = private("torch._dynamo.backends.common.aot_autograd")
    return make(fw_compiler=_boxing(compiler), **options)


def aot_as_inductor(for_training: Callable[..., Any], for_inference: Callable[..., Any]) -> Any:
    """Splits a graph as Inductor does: it recomputes what is cheap, and writes inputs in place."""
    partition = private("torch._functorch.partitioners.min_cut_rematerialization_partition")
    return aot_backend(
        for_training,
        inference_compiler=_boxing(for_inference),
        partition_fn=partial(partition, compiler="inductor"),
        decompositions=private("torch._inductor.decomposition.decompositions"),  # No random op.
        keep_inference_input_mutations=True,
    )


def static_inputs() -> list[int]:
    """Those of the graph being compiled that keep their address from call to call."""
    context = private("torch._guards.TracingContext").try_get()
    return list(context.fw_metadata.static_input_indices) if context and context.fw_metadata else []


def inductor_options(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """A mode as the options that it stands for. Refuses what Inductor does not know."""
    return dict(private("torch._TorchCompileInductorWrapper")(mode, options, None).config)


def compiler_settings() -> dict[str, dict[str, Any]]:
    """Those that the program has changed, and that are plain values."""
    return {
        name: {
            key: value
            for key, value in private(name)._get_dict(skip_default=True).items()
            if isinstance(value, (int, float, str))
        }
        for name in ("torch._inductor.config", "torch._functorch.config")
    }


def triton_variable(builder: Any, kernel: Any) -> Any:
    """What Dynamo traces a Triton kernel as."""
    builder.install_guards(private("torch._dynamo.guards.GuardBuilder").ID_MATCH)
    kind = private("torch._dynamo.variables.functions.TritonKernelVariable")
    return kind(kernel, None, None, source=builder.source)


def name_of_packet(target: Any) -> str | None:
    return getattr(target, "_qualified_op_name", None)


def has_static_address(placeholder: Any) -> bool:
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def is_fake(tensor: torch.Tensor) -> bool:
    return type(tensor) is private("torch._subclasses.FakeTensor")


def symbolic(number: Any) -> Any:
    """Sympy's expression for a number that may vary."""
    is_symbolic = isinstance(number, (torch.SymInt, torch.SymFloat, torch.SymBool))
    return number.node.expr if is_symbolic else None if torch.is_tensor(number) else number


def hint(number: Any) -> float:
    """Its value in the call that was traced."""
    kind = float if isinstance(number, torch.SymFloat) else int
    return kind(number.node.hint if hasattr(number, "node") else number)


def after_backward(callback: Callable[[], Any]) -> None:
    """Call it as the backward pass that is under way ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def gloo_for_cpu(group: Any, store: Any, timeout: Any) -> Any:
    """A group as torch makes one for "gloo". `group` gets its backend too, for torch's C++."""
    dist: Any = torch.distributed
    place, kind = (group.rank(), group.size()), dist.ProcessGroup.BackendType.GLOO
    backend = dist.ProcessGroupGloo(dist.PrefixStore("cpu/", store), *place, timeout=timeout)
    plain = dist.ProcessGroup(store, *place)
    for each in plain, group:
        each._set_default_backend(kind)
        each._register_backend(torch.device("cpu"), kind, backend)
    return plain


def rename_group_backend(group: Any, name: str) -> None:
    """What `get_backend` answers, and so what a subgroup asks for."""
    table = torch.distributed.distributed_c10d._world.pg_map
    table[group] = torch.distributed.Backend(name), table[group][1]


def remove_library(library: Any) -> None:
    library._destroy()


def fall_through(library: Any, key: str) -> None:
    library.m.fallback_fallthrough(key)


def registered_guard() -> int:
    """The address of the C++ device guard for our device type."""
    library = ctypes.CDLL(private("torch._C.__file__"))
    guards = (ctypes.c_void_p * 21).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    return guards[device_type_code("PrivateUse1")] or 0


def recurrent_weights(layer: Any) -> list[Any] | None:
    """None while the layer is still being built."""
    weights: list[Any] = layer._flat_weights
    return weights if len(weights) == len(layer._flat_weights_names) else None


def scale_of(scaler: Any) -> torch.Tensor | None:
    return getattr(scaler, "_scale", None)


# Patches leave these modules alone. Pickles find native classes in the first.
HOLDING_ORIGINALS = private("torch._C"), sys.modules[__name__]


def subclasses_of(base: type) -> list[Any]:
    """At any depth, and itself."""
    found: list[Any] = [base]
    for kind in found:
        found += [child for child in type.__subclasses__(kind) if child not in found]
    return found


def is_being_built(scheduler: Any) -> bool:
    """A scheduler's constructor takes its first step."""
    return bool(getattr(scheduler, "_is_initial", False))


def schedulers_in(scheduler: Any) -> list[Any]:
    inner = vars(scheduler).get("_schedulers", ())
    return [scheduler, *(found for each in inner for found in schedulers_in(each))]


def was_seeded() -> bool:
    """Whether `torch.manual_seed` has been called, which also leaves its seed with CUDA."""
    if torch.cuda.is_initialized():
        return torch.cuda.initial_seed() == torch.initial_seed()
    return private("torch.cuda._lazy_seed_tracker").manual_seed_all_cb is not None
