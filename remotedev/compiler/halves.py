"""Splits a graph into its forward and backward passes here, and ships each one."""

import functools
import itertools
import warnings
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
from ..protocol.internals import aten, memory_of, unsafe_view
from ..protocol.tensors import TensorMeta, extent, is_dense, meta_of
from ..protocol.trees import tensors_in
from ..tensors import storage, targets
from ..tensors.targets import TYPE, Target
from ..wire.messages import DefineGraph
from . import graphs
from .graphs import CannotShip

_reasons_given: set[str] = set()


@dataclass
class _View:
    """An output that shares the memory of an input, or of another output."""

    of_input: bool
    index: int
    offset: int  # In bytes, from that tensor's first element.
    meta: TensorMeta


def split(graph: fx.GraphModule, inputs: Sequence[Any], inductor: dict[str, Any] | None) -> Any:
    if inductor is None:
        return internals.aot_backend(functools.partial(_compile, None))(graph, inputs)
    # A CUDA graph would keep activations in memory of its own, and they are the client's tensors.
    for_training = functools.partial(_compile, inductor | {"triton.cudagraphs": False})
    return internals.aot_as_inductor(for_training, functools.partial(_compile, inductor))(
        graph, inputs
    )


def op_by_op(function: Callable[..., Any], reason: str) -> Callable[..., Any]:
    if reason not in _reasons_given:
        _reasons_given.add(reason)
        warnings.warn(
            f"a graph of torch.compile runs op by op on the remote device, because it {reason}. "
            "The results are the same, but nothing is fused. To compile it on the worker, call "
            "torch.compile inside dev.run().",
            stacklevel=1,
        )
    return function


def _compile(inductor: dict[str, Any] | None, graph: fx.GraphModule) -> Callable[..., Any]:
    # Tracing assumed the strides of no particular device, so a view may need a copy on this one.
    for node in graph.graph.nodes:
        if node.target in (aten.view.default, unsafe_view):
            node.target = aten.reshape.default
    graph.recompile()
    values = tensors_in([node.meta.get("val") for node in graph.graph.nodes])
    if all(value.device.type != TYPE.name for value in values):
        return graph
    results = [node.meta.get("val") for node in graph.graph.output_node().all_input_nodes]
    try:
        return _Shipped(graph, graphs.device_of(values, results).index, inductor)
    except CannotShip as reason:
        return op_by_op(graph, str(reason))


class _Shipped:
    def __init__(self, graph: fx.GraphModule, index: int, inductor: dict[str, Any] | None) -> None:
        self._index, self._inductor = index, inductor
        self._graph, self._constants = graphs.with_constants_as_inputs(graph)
        _require_atens_ops(graph)
        self._nodes = graphs.as_data(self._graph, device := targets.resolve(index).device)
        self._written = graphs.written_inputs(self._graph.graph)
        self._static_dims = _static_dims(self._graph.graph)
        self._static_inputs = internals.static_inputs()
        self._passed_on = _passed_on(self._graph.graph)
        if any(self._graph.children()):
            if device.type != "cuda" or inductor is None or self._static_dims is not None:
                raise CannotShip(
                    "calls flex_attention, which needs Inductor, a GPU and fixed shapes"
                )
        self._kernels: dict[Target, Callable[..., Any]] = {}

    def _kernel(self, target: Target) -> Callable[..., Any]:
        operator = Operator(
            None,
            predictor=functools.partial(_predict, self._nodes, target),
            written=self._written,
            setting_groups=ALL_GROUPS,
            is_large=True,
        )
        operator.name = target.session.new_handle(operator)
        details = self._inductor, self._static_dims, self._static_inputs
        target.session.submit(DefineGraph(operator.name, self._nodes, *details))
        self._kernels = {target: kernel_for(operator)}
        return self._kernels[target]

    def __call__(self, *inputs: Any) -> list[Any]:
        target = targets.resolve(self._index)
        inputs = (*inputs, *self._constants)
        outputs = list((self._kernels.get(target) or self._kernel(target))(*inputs))
        for position, output in enumerate(outputs):
            if position in self._passed_on:  # Backward must see a later assignment to its `.data`.
                outputs[position] = inputs[self._passed_on[position]]
            elif type(output) is _View:
                base = (inputs if output.of_input else outputs)[output.index]
                start = base.storage_offset() * base.itemsize + output.offset
                offset = start // output.meta[0].itemsize
                view = storage.tensor_over(target, base.untyped_storage(), offset, output.meta)
                # It shares the base's version counter, so autograd notices an edit of either.
                outputs[position] = base.detach()
                outputs[position].data = view
        return outputs


def _passed_on(graph: fx.Graph) -> dict[int, int]:
    """For each output that is one of the input tensors itself, the position of that input."""
    sources = enumerate(graph.find_nodes(op="placeholder"))
    tensors = {node: n for n, node in sources if isinstance(node.meta.get("val"), Tensor)}
    returned: Any = graph.output_node().args[0]
    return {n: tensors[node] for n, node in enumerate(returned) if node in tensors}


def _require_atens_ops(graph: fx.GraphModule) -> None:
    for node in graph.graph.nodes:
        if getattr(node.target, "namespace", "aten") not in ("aten", "prims"):
            if not str(node.target).startswith("flex_attention"):
                raise CannotShip(f"calls {node.target}")


def _static_dims(graph: fx.Graph) -> list[list[int]] | None:
    """Each input's dimensions of fixed size. None if nothing about the inputs can vary."""
    inputs = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    sizes = [x.shape if isinstance(x, Tensor) else () for x in inputs]
    if not any(isinstance(n, torch.SymInt) for n in (*inputs, *itertools.chain(*sizes))):
        return None
    return [[dim for dim, size in enumerate(each) if isinstance(size, int)] for each in sizes]


def _predict(nodes: list[Any], target: Target, args: Sequence[Any], _: Any) -> list[Any]:
    fakes: list[Tensor] = []
    outputs = list(prediction.with_fakes(build(nodes).forward, target.device.type, args, {}, fakes))
    positions = [position for position, arg in enumerate(args) if isinstance(arg, Tensor)]
    bases = {
        memory_of(fake): (True, position) for position, fake in zip(positions, fakes, strict=True)
    }
    for position, output in enumerate(outputs):
        if isinstance(output, Tensor) and _is_whole(output):
            bases.setdefault(memory_of(output), (False, position))
    for position, output in enumerate(outputs):
        if isinstance(output, Tensor):
            base = bases.get(memory_of(output), (False, position))
            if base != (False, position):
                outputs[position] = _View(
                    *base, int(output.storage_offset()) * output.itemsize, meta_of(output)
                )
    return outputs


def _is_whole(tensor: Tensor) -> bool:
    meta = meta_of(tensor)
    plain = is_dense(*meta[1:3]) and not any(meta[3:])
    return plain and extent(meta) == tensor.untyped_storage().nbytes()
