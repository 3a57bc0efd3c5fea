"""Composite ops that torch would take apart, although the worker's device has a better kernel."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import internals
from ..ops.dispatch import generic, kernel_for
from ..ops.meta import shape_rules
from ..ops.operators import ALL_GROUPS, Operator
from ..ops.redirects import NATIVE_KERNEL, call
from ..protocol.internals import aten
from ..protocol.names import find_op
from ..protocol.tensors import has_parts
from ..protocol.trees import tensors_in
from ..tensors import targets
from . import norms, remote_autograd

Kernel = Callable[..., Any]

_HALF_PRECISION = torch.float16, torch.bfloat16, torch.complex32
RECURRENT = [
    f"{op}.{form}" for op in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")
]

_PICKING_ONE = "max", "min", "median", "nanmedian"
# Ops that come apart differently on a GPU, forward or backward, and the calls for which they do.
DEVICE_SPECIFIC: dict[str, Callable[..., bool]] = {
    "batch_norm": lambda *_: True,
    "rms_norm": lambda *_: True,
    "grid_sampler": lambda x, _, *modes: x.dim() == 4 and modes == (0, 0, True),  # cuDNN has these.
    "group_norm": lambda x, *_: not x.is_contiguous(),
    **dict.fromkeys(
        [*_PICKING_ONE, "renorm"], lambda x, *_: x.requires_grad and torch.is_grad_enabled()
    ),
    **{
        f"fft_{inverse}{kind}fft{dims}": lambda x, *_: x.dtype in _HALF_PRECISION
        for inverse, kind, dims in itertools.product(("", "i"), ("", "r", "h"), ("", "2", "n"))
    },
}


def _predict_composite(args: Sequence[Any], _: Any) -> Any:
    """For calls that this does not cover, the worker is asked once for each shape."""
    name, (needs_grad, _), _, x, *rest = args
    token = [shape_rules.blank((1,), torch.uint8)] * bool(needs_grad)
    if name in _PICKING_ONE and x.numel():
        return [shape_rules.blank((), x.dtype), *token]
    if name == "grid_sampler" and rest[0].dim() == 4 and rest[0].shape[::3] == (len(x), 2):
        return [shape_rules.blank((*x.shape[:2], *rest[0].shape[1:3]), x.dtype), *token]
    parameters = tensors_in(rest)
    if name == "batch_norm" and x.dim() > 1 and x.numel() > x.shape[1]:
        shape = x.shape[1:2]
    elif name == "group_norm" and x.dim() > 1 and rest[0] > 0 and x.shape[1] % rest[0] == 0:
        shape = x.shape[1:2]
    elif name == "rms_norm" and rest[0] and list(x.shape[-len(rest[0]) :]) == rest[0]:
        shape = tuple(rest[0])
    else:
        return None
    if any(p.shape != shape for p in parameters):
        return None
    return [shape_rules.like(x), *token]


def _composite_operator(written: tuple[int, ...]) -> Kernel:
    return kernel_for(
        Operator(
            "forward",
            written=written,
            predictor=_predict_composite,
            learnable=True,
            setting_groups=ALL_GROUPS,
            takes_host_tensors=True,
        )
    )


_forward_of_library = kernel_for(Operator("forward", always_waits=True, setting_groups=ALL_GROUPS))
_forward = _composite_operator(())
_forward_with_statistics = _composite_operator((6, 7))


def worker_type(tensor: Tensor) -> str:
    return targets.resolve(tensor.device.index).device.type


def is_ordinary(tensors: list[Tensor]) -> bool:
    """False while something traces or transforms the call, which needs to see its parts."""
    if internals.transforms_active() or internals.in_forward_ad() or internals.tracing_state():
        return False
    wrapped = internals.Key.Python, internals.Key.Functionalize
    return not any(has_parts(t) or any(map(internals.keys_of(t).has, wrapped)) for t in tensors)


def decomposed(name: str, /, *args: Any, **kwargs: Any) -> Any:
    key = internals.Key.CompositeImplicitAutograd
    return internals.call_kernel(find_op(name), key, *args, **kwargs)


def can_run_composite(name: str, args: Sequence[Any]) -> bool:
    tensors = tensors_in(args)
    # Only the batch sizes of a packed sequence belong on the CPU.
    placed = [t for t in tensors if not (name.endswith(".data") and t is args[1])]
    return is_ordinary(tensors) and len({tensor.device for tensor in placed}) == 1


def run_composite(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Have the worker run the op as one, and keep its graph there."""
    if not can_run_composite(name, args):
        return decomposed(name, *args, **kwargs)
    flat = [item for arg in args for item in (arg if isinstance(arg, list) else [arg])]
    tracked = {
        position: item
        for position, item in enumerate(flat)
        if isinstance(item, Tensor) and item.requires_grad and torch.is_grad_enabled()
    }
    frozen = {
        position: item
        for position, item in enumerate(flat if tracked else ())  # Only backward reads them.
        if type(item) is torch.nn.Parameter and position not in tracked
    }
    enabled = torch.is_autocast_enabled(targets.TYPE.name)
    autocast = torch.get_autocast_dtype(targets.TYPE.name) if enabled else None
    kernel = _forward_with_statistics if name == "batch_norm" and args[5] else _forward
    if "::" in name:  # Nothing says what the shapes of another library's results depend on.
        kernel = _forward_of_library
    outputs = internals.with_grad_mode(
        False, kernel, name, (tuple(tracked), tuple(frozen)), autocast, *args, **kwargs
    )
    if tracked:
        *outputs, token = outputs
        masks = [(1 << len(tracked)) - 1] * len(outputs)
        graph = remote_autograd.RemoteGraph(
            token, [*tracked.values()], outputs, masks, op=name, frozen=[*frozen.values()]
        )
        outputs = remote_autograd.attach(graph)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def recurrent(name: str) -> Kernel:
    return lambda *args: run_composite(name, *args)


_pack = kernel_for(
    Operator("pack_recurrent_weights", written=(0,), always_waits=True, setting_groups=ALL_GROUPS)
)


def pack_recurrent_weights(layer: Any) -> None:
    """cuDNN wants a layer's weights in one buffer, or else it copies them on every call."""
    weights = internals.recurrent_weights(layer) or []
    if not all(isinstance(w, Tensor) and w.device.type == targets.TYPE.name for w in weights):
        return
    if len({(w.device, w.dtype) for w in weights}) != 1 or worker_type(weights[0]) != "cuda":
        return
    if not is_ordinary(weights) or len({w.data_ptr() for w in weights}) != len(weights):
        return
    if (
        len({w.untyped_storage().data_ptr() for w in weights}) == 1
        and weights[1].storage_offset() == weights[0].numel()
    ):
        return  # Many models ask for this on every call.
    per_layer = (4 if layer.bias else 2) + bool(layer.proj_size)
    sizes = layer.input_size, layer.hidden_size, layer.proj_size, layer.num_layers
    shape = per_layer, *sizes, layer.batch_first, bool(layer.bidirectional)
    internals.with_grad_mode(False, _pack, weights, layer.mode, *shape)


def widening_softmax(name: str) -> Kernel:
    """CUDA's kernel turns half precision into float32 by itself."""
    fused = find_op(f"_{name.removesuffix('.int')}")

    def kernel(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
        widens = dtype is torch.float32 and x.dtype is torch.float16 and not has_parts(x)
        if widens and worker_type(x) == "cuda":
            return call(fused, x, dim, True)
        if widens:  # Torch would ask the same of anything that says it is CUDA.
            return call(fused, call(aten.to.dtype, x, torch.float32), dim, False)
        return NATIVE_KERNEL

    return kernel


def device_specific(name: str) -> Kernel:
    """On a CPU, torch's usual kernel leads to the very ops that a local run uses."""
    differs = DEVICE_SPECIFIC[name]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        on_gpu = not args[0].is_cpu and worker_type(args[0]) != "cpu"
        if on_gpu and differs(*args) and can_run_composite(name, args):
            streamed = worker_type(args[0]) == "cuda" and name in norms.AS_ONE_OP
            if streamed and (result := norms.AS_ONE_OP[name](*args, **kwargs)) is not None:
                return result
            return run_composite(name, *args, **kwargs)
        return NATIVE_KERNEL

    return kernel


def convolution(*args: Any) -> Any:
    """The tracer records only the `_convolution` that torch's own kernel for this op calls."""
    if internals.tracing_state():
        return internals.call_kernel(
            find_op("convolution"), internals.Key.CompositeExplicitAutograd, *args
        )
    return generic("aten::convolution")(*args)


def dropout(x: Tensor, p: float, train: bool) -> Any:
    """Torch takes any remote device for a GPU, whose fused dropout rounds differently."""
    if not (train and 0 < p < 1 and x.numel()) or has_parts(x) or worker_type(x) != "cpu":
        return NATIVE_KERNEL
    noise = call(aten.bernoulli_.float, call(aten.empty_like.default, x), 1 - p)
    return call(aten.mul.Tensor, x, call(aten.div_.Scalar, noise, 1 - p))


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def lstm_cell(x: Tensor, h: Tensor, cell: Tensor, x_bias: Any = None, h_bias: Any = None) -> Any:
    gates = _biased(h, h_bias) + _biased(x, x_bias)
    enter, forget, candidate, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def gru_cell(x: Tensor, h: Tensor, state: Tensor, x_bias: Any = None, h_bias: Any = None) -> Any:
    x_reset, x_keep, x_new = _biased(x, x_bias).chunk(3, 1)
    h_reset, h_keep, h_new = _biased(h, h_bias).chunk(3, 1)
    new = (x_new + h_new * (h_reset + x_reset).sigmoid()).tanh()
    return (state - new) * (h_keep + x_keep).sigmoid() + new, new


# Torch calls these on every remote device, although only CUDA has their kernels and gradients.
ONLY_ON_CUDA: dict[str, Kernel] = {
    "_thnn_fused_lstm_cell": lstm_cell,
    "_thnn_fused_gru_cell": gru_cell,
    "_fused_rms_norm": partial(decomposed, "_fused_rms_norm"),
}


def unless_on_cuda(fused: Kernel, formula: Kernel) -> Kernel:
    def kernel(*args: Any) -> Any:
        is_fused = worker_type(args[0]) == "cuda" and not internals.in_forward_ad()
        return (fused if is_fused else formula)(*args)

    return kernel
