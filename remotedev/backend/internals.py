"""The private names of torch that the client uses. Those that it replaces are in `patches`."""

import contextlib
import ctypes
import logging
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from ..protocol.internals import private

F = TypeVar("F", bound=Callable[..., Any])

from_dlpack = private("torch._C._from_dlpack")
to_dlpack = private("torch._C._to_dlpack")
storage_at = private("torch._C._construct_storage_from_data_pointer")
generator_identity = private("torch._C.Generator._cdata").__get__
all_op_names = private("torch._C._dispatch_get_all_op_names")
has_kernel = private("torch._C._dispatch_has_kernel_for_dispatch_key")
ops_with_kernel = private("torch._C._dispatch_get_registrations_for_dispatch_key")
find_schema = private("torch._C._get_schema")
takes_numbers_as_tensors = private("torch._C._should_allow_numbers_as_tensors")
keys_of = private("torch._C._dispatch_keys")
transforms_active = private("torch._C._are_functorch_transforms_active")
keeps_graph = private("torch._C._autograd._get_current_graph_task_keep_graph")
saved_tensor_hooks = private("torch._C._autograd._top_saved_tensors_default_hooks")
set_multithreading = private("torch._C._set_multithreading_enabled")
is_multithreading = private("torch._C._is_multithreading_enabled")
make_subclass = private("torch.Tensor._make_subclass")
no_torch_function = private("torch._C._disabled_torch_function_impl")
custom_op_definitions = private("torch._library.custom_ops.OPDEFS")
set_up_backend = private("torch.utils.backend_registration._setup_privateuseone_for_python_backend")
backend_name = private("torch._C._get_privateuse1_backend_name")
PRIVATE_USE = private("torch._C._autograd.DeviceType.PrivateUse1")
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
flash_on_cpu = private("torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default")
flash_attention = private("torch.ops.aten._scaled_dot_product_flash_attention.default")
efficient_attention = private("torch.ops.aten._scaled_dot_product_efficient_attention.default")
cudnn_attention = private("torch.ops.aten._scaled_dot_product_cudnn_attention.default")

_ForceKeys = private("torch._C._ForceDispatchKeyGuard")
NoTorchFunction = private("torch._C.DisableTorchFunction")
_without_modes = private("torch.utils._python_dispatch._disable_current_modes")
_mode_count = private("torch._C._len_torch_dispatch_stack")
_frames = private("torch._C._dynamo.eval_frame")
_FrameAction = private("torch._C._dynamo.eval_frame._FrameAction")
_FrameExecStrategy = private("torch._C._dynamo.eval_frame._FrameExecStrategy")
_forward_ad = private("torch.autograd.forward_ad")
private("torch.autograd.forward_ad._current_level")

_USUAL_KEYS = KeySet(Key.BackendSelect) | KeySet(Key.ADInplaceOrView)
_AUTOCAST_KEYS = (
    KeySet(Key.AutocastCPU) | KeySet(Key.AutocastCUDA) | KeySet(Key.AutocastPrivateUse1)
)

schema_of = operator.attrgetter("_schema")
hooks_of = operator.attrgetter(
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
)


def find_op(name: str) -> Any:
    """The operator named "namespace::name.overload"."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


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
    # Library.impl would look every op up again, which makes registration three times slower.
    library.m.impl(name, key, kernel, with_keyset)


@contextlib.contextmanager
def plain_dispatch(*, inference: bool = False) -> Iterator[None]:
    """Set aside the caller's modes, transforms and autocast."""
    with (
        _without_modes() if _mode_count() else contextlib.nullcontext(),
        NoTorchFunction(),
        torch.inference_mode() if inference else contextlib.nullcontext(),
        _ForceKeys(_USUAL_KEYS, _AUTOCAST_KEYS),
    ):
        yield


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


def aot_backend(compiler: Callable[..., Any]) -> Any:
    boxed = private("torch._functorch.aot_autograd.make_boxed_func")
    return private("torch._dynamo.backends.common.aot_autograd")(
        fw_compiler=lambda *graph: boxed(compiler(*graph))
    )


def register_compile_backend(name: str, backend: Callable[..., Any]) -> None:
    registry = private("torch._dynamo.backends.registry")
    if name not in registry.list_backends(()):
        registry.register_backend(backend, name)


def remove_library(library: Any) -> None:
    library._destroy()


def fall_through(library: Any, key: str) -> None:
    library.m.fallback_fallthrough(key)


def registered_guard() -> int:
    """The address of the C++ device guard for our device type."""
    library = ctypes.CDLL(private("torch._C.__file__"))
    guards = (ctypes.c_void_p * 21).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    if int(PRIVATE_USE) != 20 or not guards[20]:
        raise ValueError("torch has renumbered its device types")
    return int(guards[20])
