"""`torch.compile(model, backend="remote")`: each graph goes to the worker once, then runs by id."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from .. import internals
from ..ops.dispatch import kernel_for
from ..ops.meta import prediction
from ..ops.operators import ALL_GROUPS, Operator
from ..protocol.graphs import build
from ..protocol.internals import aten, storage_identity, unsafe_view
from ..protocol.tensors import TensorMeta, extent, is_dense, meta_of
from ..protocol.trees import tensors_in
from ..tensors import storage, targets
from ..tensors.targets import TYPE, Target
from ..wire.messages import DefineGraph

_COMPILERS = (None, "inductor")
_CONSTANTS = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    torch.dtype,
    torch.layout,
    torch.memory_format,
)


class _CannotShip(Exception):
    """The graph has a part that only the client can run."""


@dataclass
class _View:
    """An output that shares the memory of an input, or of another output."""

    of_input: bool
    index: int
    offset: int  # In bytes, from that tensor's first element.
    meta: TensorMeta


def backend(
    graph: fx.GraphModule, inputs: Sequence[Any], *, options: Any = None, mode: Any = None
) -> Any:
    options = dict(options or {})
    compiler = options.pop("compiler", "inductor" if mode else None)  # Modes are Inductor's.
    if compiler not in _COMPILERS or (options and not compiler):
        raise ValueError(
            'backend="remote" takes one option, {"compiler": "inductor"}, and with that one '
            f"Inductor's own. It got {options or compiler!r}"
        )
    inductor = internals.inductor_options(mode, options) if compiler else None
    if any(str(node.target).startswith("streams.") for node in graph.graph.nodes):
        return graph.forward  # Streams and events live on the client, so the ops go one by one.
    return internals.aot_backend(lambda traced, _: _compile(traced, inductor))(graph, inputs)


def _compile(graph: fx.GraphModule, inductor: dict[str, Any] | None) -> Callable[..., Any]:
    # Tracing assumed the strides of no particular device, so a view may need a copy on this one.
    for node in graph.graph.nodes:
        if node.target in (aten.view.default, unsafe_view):
            node.target = aten.reshape.default
    graph.recompile()
    try:
        return _Shipped(graph, inductor)
    except _CannotShip:
        return graph  # Its ops stream one by one, which is as right, and only slower.


class _Shipped:
    def __init__(self, graph: fx.GraphModule, inductor: dict[str, Any] | None) -> None:
        values = tensors_in([node.meta.get("val") for node in graph.graph.nodes])
        # CPU scalars can ride along as inputs.
        devices = {value.device for value in values if value.dim() or not value.is_cpu}
        if len(devices) != 1 or next(iter(devices)).type != TYPE.name:
            raise _CannotShip
        self._index = devices.pop().index
        self._inductor = inductor
        self._graph, self._constants = _with_constants_as_inputs(graph)
        self._nodes = _as_data(self._graph.graph, targets.resolve(self._index).device)
        returned = self._graph.graph.output_node().all_input_nodes
        if any(getattr(node.meta.get("val"), "is_cpu", False) for node in returned):
            raise _CannotShip
        self._kernels: dict[Target, Callable[..., Any]] = {}

    def _kernel(self, target: Target) -> Callable[..., Any]:
        operator = Operator(
            None,
            predictor=functools.partial(_predict, self._nodes, target),
            setting_groups=ALL_GROUPS,
            is_large=True,
        )
        operator.name = target.session.new_handle(operator)
        static_dims = _static_dims(self._graph.graph)
        target.session.submit(DefineGraph(operator.name, self._nodes, self._inductor, static_dims))
        self._kernels = {target: kernel_for(operator)}
        return self._kernels[target]

    def __call__(self, *inputs: Any) -> list[Any]:
        target = targets.resolve(self._index)
        inputs = (*inputs, *self._constants)
        outputs = list((self._kernels.get(target) or self._kernel(target))(*inputs))
        for position, output in enumerate(outputs):
            if type(output) is _View:
                base = (inputs if output.of_input else outputs)[output.index]
                start = base.storage_offset() * base.itemsize + output.offset
                offset = start // output.meta[0].itemsize
                outputs[position] = storage.tensor_over(
                    target, base.untyped_storage(), offset, output.meta
                )
        return outputs


def _with_constants_as_inputs(graph: fx.GraphModule) -> tuple[fx.GraphModule, list[Tensor]]:
    copy, constants = fx.Graph(), []
    moved: dict[fx.Node, Any] = {}
    for kind in ("placeholder", "get_attr"):
        for node in graph.graph.find_nodes(op=kind):
            moved[node] = copy.placeholder(node.name)
            moved[node].meta = node.meta
            if kind == "get_attr":
                constants.append(getattr(graph, node.target))
    if not all(type(constant) is Tensor for constant in constants):
        raise _CannotShip
    copy.output(copy.graph_copy(graph.graph, moved))
    return fx.GraphModule(torch.nn.Module(), copy), constants


def _static_dims(graph: fx.Graph) -> list[list[int]] | None:
    """Each input's dimensions of fixed size. None if nothing about the inputs can vary."""
    inputs = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    sizes = [x.shape if isinstance(x, Tensor) else () for x in inputs]
    if not any(isinstance(n, torch.SymInt) for n in (*inputs, *itertools.chain(*sizes))):
        return None
    return [[dim for dim, size in enumerate(each) if isinstance(size, int)] for each in sizes]


def _as_data(graph: fx.Graph, device: torch.device) -> list[tuple[Any, ...]]:
    positions = {node: position for position, node in enumerate(graph.nodes)}

    def plain(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return {"node": positions[value]}
        if isinstance(value, (list, tuple)):
            return (list if isinstance(value, list) else tuple)(map(plain, value))
        if isinstance(value, torch.device):
            return device if value.type == TYPE.name else value
        if not isinstance(value, _CONSTANTS):
            raise _CannotShip
        return value

    return [
        (node.op, _name_of(node), plain(node.args), {k: plain(v) for k, v in node.kwargs.items()})
        for node in graph.nodes
    ]


def _name_of(node: fx.Node) -> str:
    target: Any = node.target
    if node.op != "call_function":
        return str(target)
    if getattr(target, "namespace", None) in ("aten", "prims") and hasattr(
        target, "overloadpacket"
    ):
        return f"{target.namespace}::{target.__name__}"
    module = {"_operator": "operator"}.get(target.__module__, target.__module__)
    if module not in ("operator", "math", "torch"):
        raise _CannotShip
    return f"{module}::{target.__name__}"


def _predict(nodes: list[Any], target: Target, args: Sequence[Any], _: Any) -> list[Any]:
    fakes: list[Tensor] = []
    outputs = list(prediction.with_fakes(build(nodes).forward, target.device.type, args, {}, fakes))
    positions = [position for position, arg in enumerate(args) if isinstance(arg, Tensor)]
    bases = {
        _memory(fake): (True, position) for position, fake in zip(positions, fakes, strict=True)
    }
    for position, output in enumerate(outputs):
        if isinstance(output, Tensor) and _is_whole(output):
            bases.setdefault(_memory(output), (False, position))
    for position, output in enumerate(outputs):
        if isinstance(output, Tensor):
            base = bases.get(_memory(output), (False, position))
            if base != (False, position):
                outputs[position] = _View(
                    *base, int(output.storage_offset()) * output.itemsize, meta_of(output)
                )
    return outputs


def _memory(tensor: Tensor) -> int:
    return storage_identity(tensor.untyped_storage())


def _is_whole(tensor: Tensor) -> bool:
    meta = meta_of(tensor)
    plain = is_dense(*meta[1:3]) and not any(meta[3:])
    return plain and extent(meta) == tensor.untyped_storage().nbytes()
