"""Replacements for parts of torch. Each takes what it replaces. Local tensors pass through."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import wrapt

from .. import internals
from ..compiler import backend
from ..errors import RemoteError
from ..kernels import autocast, composites, custom_ops
from ..links.rpc import link as rpc
from ..native.base import is_remote
from ..native.choice import is_compiled
from ..recovery import assignments
from ..runtime.asking import query
from ..runtime.device_module import devices
from ..tensors import targets
from ..tensors.storage import session_of
from ..tensors.targets import TYPE
from ..transfer import downloads, weight_cache
from ..transfer.modules import moving_module
from .patch import around


class Engine(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        threaded, sessions = internals.is_multithreading(), targets.open_sessions()
        accumulates = kwargs.get("accumulate_grad")
        if accumulates and args[3:4] == (True,):  # With create_graph, it replaces each `.grad`.
            for session in sessions:
                if session.has_unconfirmed_work and not session.thread().is_capturing:
                    session.synchronize()
        try:
            internals.set_multithreading(False)
            run = functools.partial(self.__wrapped__.run_backward, *args, **kwargs)
            result = assignments.during_backward(sessions if accumulates else [], run)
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
        for session in sessions:  # An optimizer takes long to its first op.
            session.try_flush()
        return result


@around
def format_values(original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    options = internals.print_options
    if tensor.device.type != TYPE.name or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return original(tensor, *args, **kwargs)
    tensor, edge, threshold = tensor.detach(), options.edgeitems, options.threshold
    if tensor.numel() <= threshold:
        return original(tensor.cpu(), *args, **kwargs)
    corners = tensor
    for dim in reversed(range(tensor.dim())):  # A view of both ends. One more item makes the dots.
        if tensor.size(dim) > 2 * edge + 1:
            ends = corners.unfold(dim, edge + 1, tensor.size(dim) - edge - 1)
            corners = ends.movedim(-1, dim + 1)
    shown = corners.cpu().reshape([n if n <= 2 * edge + 1 else 2 * edge + 2 for n in tensor.shape])
    try:
        options.threshold = 0
        return original(shown, *args, **kwargs)
    finally:
        options.threshold = threshold


@around
def move_module(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return original(module, *args, **kwargs)
    action = functools.partial(original, module, *args, **kwargs)
    return moving_module(module, functools.partial(assignments.moving, module, action))


@around
def load_file(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    loaded = weight_cache.during(weight_cache.Load(), functools.partial(original, *args, **kwargs))
    for module in dict.values(loaded) if isinstance(loaded, dict) else [loaded]:
        if isinstance(module, torch.nn.Module):
            tensors = (*module.parameters(), *module.buffers())
            weight_cache.keep_loaded(weight_cache.ModuleLoad(module), tensors)
    return loaded


@around
def load_state(original: Any, module: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    load = weight_cache.ModuleLoad(module)
    keys = weight_cache.during(load, lambda: original(module, state_dict, *args, **kwargs))
    if isinstance(state_dict, dict):  # Another mapping may read its values anew.
        unused = set(keys.unexpected_keys)
        used = (value for key, value in dict.items(state_dict) if key not in unused)
        weight_cache.keep_loaded(load, used)
    return keys


def load_pretrained(original: Any) -> Any:
    @around
    def load(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        action = functools.partial(function, *args, **kwargs)
        return weight_cache.during(weight_cache.PretrainedLoad(), action)

    return classmethod(load(original.__func__))


@around
def flatten_parameters(original: Any, layer: Any) -> None:
    if not TYPE.is_cuda:
        original(layer)
    if not torch.compiler.is_compiling():
        composites.pack_recurrent_weights(layer)


@around
def synchronize(original: Any, device: Any = None) -> None:
    if device is None or isinstance(device, int) or is_remote(device):
        return devices.synchronize(device)
    original(device)


@around
def define_custom_op(original: Any, definition: Any, *args: Any, **kwargs: Any) -> None:
    original(definition, *args, **kwargs)
    custom_ops.route(definition)


@around
def compile_on_worker(original: Any, inductor: Any, graph: Any, inputs: Any, **named: Any) -> Any:
    values = [*inputs, *(node.meta.get("example_value") for node in graph.graph.nodes)]
    if not any(
        isinstance(value, torch.Tensor) and value.device.type == TYPE.name for value in values
    ):
        return original(inductor, graph, inputs, **named)
    options = inductor.config | (named.get("config_patches") or {})
    return backend.backend(graph, inputs, options=options | {"compiler": "inductor"})


@around
def count_steps_on_device(original: Any, variable: Any, *args: Any) -> None:
    for group in variable.value.param_groups:
        are_new = (is_remote(p.device) and p not in variable.value.state for p in group["params"])
        if "capturable" in group and all(are_new):
            group["capturable"] = True
    original(variable, *args)


@around
def adjust_loss_options(original: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
    if is_remote(device := kwargs.get("device")):
        # For CUDA it would ask the client's own GPU whether to sum in float32. Recent ones do.
        on_cpu = original(options, *args, **kwargs | {"device": torch.device("cpu")})
        options = dataclasses.replace(options, acc_dtype=on_cpu.acc_dtype)
        kwargs["device"] = targets.resolve(device).device
    return original(options, *args, **kwargs)


@around
def clear_autocast_cache(original: Any) -> None:
    original()
    autocast.clear_cache()


@around
def close_rpc_workers(original: Any, *args: Any, **kwargs: Any) -> Any:
    rpc.before_shutdown()
    return original(*args, **kwargs)


@around
def refuse_export(original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(tensor, torch.Tensor) and tensor.device.type == TYPE.name:
        raise BufferError(
            "a remote tensor has no memory here to share through DLPack. "
            "Export tensor.cpu(), or do it inside dev.run()."
        )
    return original(tensor, *args, **kwargs)


@around
def swap_bytes(original: Any, storage: Any, *args: Any) -> None:
    if storage.device.type != TYPE.name:
        original(storage, *args)
    else:
        original(copy := storage.cpu(), *args)
        storage.copy_(copy)


def device_capability(_: Any) -> Any:
    def get_device_capability(device: Any = None, /) -> dict[str, Any]:
        return {"supported_dtypes": set(query("supported_dtypes", device))}

    return get_device_capability


@around
def validate_flex_device(original: Any, first: Any, *others: Any) -> None:
    if first.device.type != TYPE.name:
        original(first, *others)


@around
def start_profiler(original: Any, profile: Any, *args: Any, **kwargs: Any) -> None:
    original(profile, *args, **kwargs)
    if profile.use_device == TYPE.name:
        profile.kineto_activities = {torch.profiler.ProfilerActivity.CPU}
        profile.profiler_kind = (
            internals.PROFILING_BY_MARKS[TYPE.name] if is_compiled() else internals.PROFILING
        )


@around
def explain_missing_gpu(original: Any) -> None:
    try:
        original()
    except (AssertionError, RuntimeError) as error:
        error.args = (
            f'{error}\n["cuda" means a GPU of this machine. For a remote one, write .to(dev), '
            "or start the script with `remotedev run`.]",
        )
        raise


@functools.cache
def _warn_of_cuda_autocast() -> None:
    warnings.warn(
        'torch.autocast("cuda") does not apply to remote tensors, so they keep their precision. '
        'Use torch.autocast(dev.type), which is torch.autocast("remote").',
        stacklevel=3,
    )


# TorchScript compiles these two, so they have real signatures and no wrapping.


def autocast_init(original: Any) -> Any:
    def __init__(
        self: Any,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        cache_enabled: Any = None,
    ) -> None:
        if device_type == TYPE.name and dtype is None and not torch.is_autocast_enabled(TYPE.name):
            dtype = autocast.default_dtype() if targets.table else None
        original(self, device_type, dtype, enabled, cache_enabled)
        self.meant_for_cuda = device_type == "cuda" and enabled

    return __init__


def autocast_enter(original: Any) -> Any:
    def __enter__(self: Any) -> Any:
        if getattr(self, "meant_for_cuda", False) and not torch.compiler.is_compiling():
            _warn_of_cuda_autocast()
        autocast.cover_new_libraries()
        return original(self)

    return __enter__


def keep_counts_here(load: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(load)
    def load_state_dict(optimizer: torch.optim.Optimizer, /, *args: Any, **kwargs: Any) -> None:
        load(optimizer, *args, **kwargs)
        is_stock = type(optimizer).step.__module__.startswith("torch.optim.")
        if not is_stock or isinstance(optimizer, torch.optim.ASGD):  # Those may want them there.
            return
        places = [
            (state, name)
            for group in optimizer.param_groups
            if not any(map(group.get, ("capturable", "fused", "differentiable")))
            for state in filter(None, map(optimizer.state.get, group["params"]))
            for name in ("step", "mu_product")
            if isinstance(state.get(name), torch.Tensor) and session_of(state[name])
        ]
        counts = [state[name] for state, name in places]
        here = downloads.expecting(counts, lambda: [count.cpu() for count in counts])
        for (state, name), count in zip(places, here, strict=True):
            state[name] = count

    return load_state_dict
