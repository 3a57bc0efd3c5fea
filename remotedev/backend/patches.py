"""Every change that remotedev makes to torch's Python code. Local tensors pass straight through."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import wrapt

from ..errors import RemoteError
from ..protocol.internals import private
from . import (
    autocast,
    custom_ops,
    device_module,
    generators,
    internals,
    progress,
    settings,
    targets,
)
from .targets import TYPE

Wrapper = Callable[[Any, Any, Any, Any], Any]
_WRAPPERS: dict[str, Wrapper] = {}


def _wraps(*names: str) -> Callable[[Wrapper], Wrapper]:
    def remember(wrapper: Wrapper) -> Wrapper:
        for name in names:
            private(name)
            _WRAPPERS[name] = wrapper
        return wrapper

    return remember


def _is_remote(device: Any) -> bool:
    return isinstance(device, (str, torch.device)) and torch.device(device).type == TYPE


class _Engine(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        # Torch counts one remote device, so its backward threads cannot serve the others.
        threaded = internals.is_multithreading()
        try:
            internals.set_multithreading(False)
            return self.__wrapped__.run_backward(*args, **kwargs)
        except RuntimeError as error:
            if "opt_ready_stream" not in str(error) and "opt_parent_stream" not in str(error):
                raise
            raise RemoteError(
                "torch cannot run backward on a local GPU in a process that has a remote device. "
                'Reach that GPU through a worker: remotedev.spawn("local"), then '
                'RemoteDevice("local/cuda:0").'
            ) from error
        finally:
            internals.set_multithreading(threaded)


def _new_storage(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Torch would call the device's allocator, and there is none."""
    if not _is_remote(kwargs.get("device")):
        return _native_new_storage(cls, *args, **kwargs)
    options: dict[str, Any] = {"dtype": torch.uint8, "device": kwargs["device"]}
    contents = args[0] if args else kwargs.get("size", 0)
    make: Any = torch.empty if isinstance(contents, int) else torch.tensor
    return make(contents, **options).untyped_storage()


_native_new_storage = private("torch._C.StorageBase.__new__")


def _on_own_device(name: str) -> Callable[..., Any]:
    """These constructors ask the device guard for an index, and ours can only say 0."""
    native = getattr(torch.Tensor, name)

    @functools.wraps(native)
    def construct(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.is_cpu or self.device.type != TYPE or kwargs.get("device") is not None:
            return native(self, *args, **kwargs)
        if name == "new" and self.layout is not torch.strided:
            return native(self, *args, **kwargs)
        if name == "new" and not args:
            return self.new_empty(0)
        if name == "new" and torch.is_storage(args[0]):
            return self.new_empty(0).set_(args[0])
        if name == "new" and len(args) == 1 and torch.is_tensor(args[0]):
            return args[0].view_as(args[0])
        return native(self, *args, **kwargs | {"device": self.device})

    return construct


@_wraps("torch.UntypedStorage.new")
def _empty_storage(wrapped: Any, storage: Any, args: Any, kwargs: Any) -> Any:
    remote = storage.device.type == TYPE
    return torch.UntypedStorage(0, device=storage.device) if remote else wrapped(*args, **kwargs)


@_wraps("torch.UntypedStorage.resize_")
def _resize_storage(wrapped: Any, storage: Any, args: Any, kwargs: Any) -> Any:
    if storage.device.type == TYPE:
        raise NotImplementedError(
            "remote devices do not support resizing a storage. Use Tensor.resize_ or Tensor.set_."
        )
    return wrapped(*args, **kwargs)


@_wraps("torch._tensor_str._tensor_str")
def _format_values(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Fetch the values that are shown, in one round trip."""
    tensor, *rest = args
    options = internals.print_options
    if tensor.device.type != TYPE or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return wrapped(*args, **kwargs)
    tensor, edge, threshold = tensor.detach(), options.edgeitems, options.threshold
    if tensor.numel() <= threshold:
        return wrapped(tensor.cpu(), *rest, **kwargs)
    corners = tensor
    for dim in reversed(range(tensor.dim())):  # A view of both ends. One more item makes the dots.
        if tensor.size(dim) > 2 * edge + 1:
            corners = corners.unfold(dim, edge + 1, tensor.size(dim) - edge - 1).movedim(
                -1, dim + 1
            )
    shown = corners.cpu().reshape([n if n <= 2 * edge + 1 else 2 * edge + 2 for n in tensor.shape])
    try:
        options.threshold = 0
        return wrapped(shown, *rest, **kwargs)
    finally:
        options.threshold = threshold


@_wraps("torch.nn.Module._apply")
def _move_module(wrapped: Any, module: Any, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return wrapped(*args, **kwargs)
    with progress.module_transfer(module):
        return wrapped(*args, **kwargs)


@_wraps("torch.accelerator.synchronize")
def _synchronize(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
    device = args[0] if args else kwargs.get("device")
    if device is None or isinstance(device, int) or _is_remote(device):
        return device_module.synchronize(device)
    wrapped(*args, **kwargs)


@_wraps("torch._library.custom_ops.CustomOpDef._register_to_dispatcher")
def _define_custom_op(wrapped: Any, definition: Any, args: Any, kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    custom_ops.route(definition)


@_wraps("torch._TorchCompileInductorWrapper.__call__")
def _compile(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Inductor here would generate code that reads our addresses, so the worker compiles."""
    graph, inputs = args[:2]
    values = [*inputs, *(node.meta.get("example_value") for node in graph.graph.nodes)]
    if any(isinstance(value, torch.Tensor) and value.device.type == TYPE for value in values):
        from ..proxies.compile import backend

        return backend(graph, inputs, options={"compiler": "inductor"})
    return wrapped(*args, **kwargs)


def _as_on_the_worker(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """For Python code in torch that picks a precision by device type."""
    if _is_remote(kwargs.get("device")):
        kwargs = kwargs | {"device": targets.resolve(kwargs["device"]).device}
    return wrapped(*args, **kwargs)


if hasattr(torch.nn, "LinearCrossEntropyOptions"):
    _wraps("torch.nn.LinearCrossEntropyOptions._adjust")(_as_on_the_worker)


def _patch_autocast() -> None:
    """With plain functions, because Dynamo and TorchScript look at this class."""
    kind: Any = torch.autocast
    initialise, enter, leave = kind.__init__, kind.__enter__, kind.__exit__

    def __init__(
        self: Any,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        cache_enabled: Any = None,
    ) -> None:
        if device_type == TYPE and dtype is None and not torch.is_autocast_enabled(TYPE):
            dtype = autocast.default_dtype() if targets.table else None
        initialise(self, device_type, dtype, enabled, cache_enabled)
        self.meant_for_cuda = device_type == "cuda" and enabled

    def __enter__(self: Any) -> Any:
        settings.thread.cuda_autocasts += getattr(self, "meant_for_cuda", False)
        return enter(self)

    def __exit__(self: Any, *details: Any) -> Any:
        settings.thread.cuda_autocasts -= getattr(self, "meant_for_cuda", False)
        if torch.autocast_decrement_nesting() == 0:
            autocast.clear_cache()
        torch.autocast_increment_nesting()
        return leave(self, *details)

    kind.__init__, kind.__enter__, kind.__exit__ = __init__, __enter__, __exit__


_ACCELERATOR_FUNCTIONS = {
    "current_device_index": device_module.current_device,
    "set_device_index": device_module.set_device,
    "empty_cache": device_module.empty_cache,
    "memory_allocated": device_module.memory_allocated,
    "max_memory_allocated": device_module.max_memory_allocated,
    "memory_reserved": device_module.memory_reserved,
    "max_memory_reserved": device_module.max_memory_reserved,
    "reset_peak_memory_stats": device_module.reset_peak_memory_stats,
    "get_memory_info": device_module.mem_get_info,
}
_variable = private("torch.autograd.Variable")
private("torch.autograd.Variable._execution_engine")


def apply() -> None:
    for name, wrapper in _WRAPPERS.items():
        owner, _, attribute = name.rpartition(".")
        wrapt.wrap_function_wrapper(private(owner), attribute, wrapper)
    _variable._execution_engine = _Engine(_variable._execution_engine)
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)  # type: ignore[method-assign]
    torch.Generator = generators.Generator  # type: ignore[misc]
    for name, function in _ACCELERATOR_FUNCTIONS.items():
        setattr(torch.accelerator, name, function)
    for name in ("new", "new_tensor"):
        setattr(torch.Tensor, name, _on_own_device(name))
    _patch_autocast()
