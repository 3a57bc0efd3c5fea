"""Ships Dynamo's graph as it is, so that the worker compiles both passes as it would natively.

The activations stay with the worker's autograd, and the client's graph gets one node.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, fx

from .. import internals
from ..kernels import custom_ops, remote_autograd
from ..ops import settings
from ..ops.dispatch import kernel_for
from ..ops.meta.shape_rules import blank
from ..ops.operators import ALL_GROUPS, Operator
from ..protocol.graphs import Effects, Input
from ..protocol.internals import memory_of
from ..protocol.tensors import has_parts, without_overlap
from ..protocol.trees import tensors_in
from ..tensors import targets
from ..tensors.targets import TYPE, Target
from ..wire.messages import CompileWhole
from . import graphs, halves
from .graphs import CannotShip

_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_PLAIN = Tensor, torch.nn.Parameter


def _value(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


class Whole:
    def __init__(self, graph: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]):
        self._op_by_op, graph = graph.forward, deepcopy(graph)
        self._floats = _take_floats(graph.graph)
        nodes = graphs.all_nodes(graph)
        sources = list(graph.graph.find_nodes(op="placeholder"))
        (returned,) = graph.graph.output_node().args
        given, results = list(map(_value, sources)), list(map(_value, returned))  # type: ignore[arg-type]
        self._index = graphs.device_of(list(map(_value, nodes)), results).index
        _check(graph, nodes, given, results)
        self._symbols = [internals.symbolic(each) for each in given]
        self._results = [_describe(each) for each in results]
        self._expanded = any(isinstance(x, Tensor) and _expanded_dims(x) for x in results)
        self._inputs = list(map(_input, sources, inputs))
        self._options, self._settings = options, internals.compiler_settings()
        self._grad_enabled = torch.is_grad_enabled()
        is_autocast = torch.is_autocast_enabled(TYPE.name)
        self._autocast = torch.get_autocast_dtype(TYPE.name) if is_autocast else None
        target = targets.resolve(self._index)
        if is_autocast:
            _autocast_type(TYPE.name, True, target.device)
        self._modules = custom_ops.modules_defining(node.target for node in nodes)
        self._nodes = graphs.as_data(_for_worker(graph, target.device), target.device)
        self._kernels: dict[Target, Callable[..., Any]] = {}
        self._effects = self._compile(target)
        memory = [memory_of(each) if isinstance(each, Tensor) else None for each in given]
        for position in self._effects.written:
            if given[position].is_cpu or memory.count(memory[position]) > 1:
                raise CannotShip("changes an input that is on the CPU or shares its memory")

    def _compile(self, target: Target) -> Effects:
        settings.follow()
        settings.check(ALL_GROUPS)
        operator = Operator(None, predictor=self._predict, setting_groups=ALL_GROUPS, is_large=True)
        operator.name = target.session.new_handle(operator)
        request = CompileWhole(
            operator.name,
            self._nodes,
            list(map(tuple, self._inputs)),
            str(target.device),
            self._grad_enabled,
            self._autocast,
            self._options,
            self._settings,
            self._modules,
        )
        if isinstance(answer := target.session.ask(request), str):
            raise CannotShip(answer)
        effects = Effects(*answer)
        operator.written = tuple(effects.written)
        self._kernels = {target: kernel_for(operator)}
        return effects

    def _bindings(self, inputs: Sequence[Any]) -> dict[Any, int]:
        """Dynamo makes each size that may vary an input."""
        return {
            symbol: n
            for symbol, n in zip(self._symbols, inputs, strict=True)
            if type(n) in (int, float)
        }

    def _predict(self, inputs: Sequence[Any], _: Any) -> list[Tensor]:
        bindings, outputs = self._bindings(inputs), []
        for dtype, *layout in (each for each in self._results if type(each) is list):
            shape, strides = (tuple(_evaluate(n, bindings) for n in part) for part in layout)
            shape = tuple(
                min(n, 1) if not step else n for n, step in zip(shape, strides, strict=True)
            )
            strides = without_overlap((dtype, shape, strides, False, False))[2]
            outputs.append(blank(shape, dtype, strides))
        return [*outputs, blank((1,), torch.uint8)] if self._effects.leaves else outputs

    def __call__(self, *inputs: Any) -> list[Any]:
        if (target := targets.resolve(self._index)) not in self._kernels:
            self._effects = self._compile(target)
        effects = self._effects
        if effects.leaves and remote_autograd.offloads_saved_tensors():
            reason = "was compiled before the present hooks for saved tensors"
            return halves.op_by_op(self._op_by_op, reason)(*inputs)  # type: ignore[no-any-return]
        if self._floats:
            inputs = tuple(x.item() if n in self._floats else x for n, x in enumerate(inputs))
        with torch.no_grad():
            outputs = self._kernels[target](*inputs)
        internals.increment_versions([inputs[position] for position in effects.versioned])
        if effects.leaves:
            token, leaves = outputs.pop(), [inputs[position] for position in effects.leaves]
            tracked = [x if on else None for x, on in zip(outputs, effects.tracked, strict=True)]
            masks = [(1 << len(leaves)) - 1] * len(outputs)
            saved = [inputs[position] for position in effects.saved]
            graph = remote_autograd.RemoteGraph(token, leaves, tracked, masks, saved=saved)
            attached = remote_autograd.attach(graph)
            outputs = [x if y is None else y for x, y in zip(outputs, attached, strict=True)]
        torch.set_grad_enabled(effects.grad_enabled)
        if len(outputs) == len(self._results) and not self._expanded:
            return outputs  # type: ignore[no-any-return]
        tensors, bindings = iter(outputs), self._bindings(inputs)
        return [
            _expand(next(tensors), r[1], bindings) if type(r) is list else _evaluate(r, bindings)
            for r in self._results
        ]


def _take_floats(graph: fx.Graph) -> set[int]:
    """Dynamo passes a float that varies as a tensor. The worker's Dynamo wants the float."""
    found = set()
    for position, node in enumerate(graph.find_nodes(op="placeholder")):
        reads = list(node.users)
        if reads and all(read.target == "item" for read in reads):
            if isinstance(number := _value(reads[0]), torch.SymFloat) and number.node.has_hint():
                node.meta = node.meta | {"example_value": number}
                for read in reads:
                    read.replace_all_uses_with(node)
                    graph.erase_node(read)
                found.add(position)
    return found


def _expanded_dims(tensor: Tensor) -> list[int]:
    return [dim for dim, stride in enumerate(tensor.stride()) if type(stride) is int and not stride]


def _expand(tensor: Tensor, sizes: list[Any], bindings: dict[Any, Any]) -> Tensor:
    shape = tuple(_evaluate(size, bindings) for size in sizes)
    return tensor if tensor.shape == shape else tensor.expand(shape)


def _check(graph: fx.GraphModule, nodes: list[fx.Node], given: Any, results: Any) -> None:
    if remote_autograd.offloads_saved_tensors() or any(
        "_checkpoint_context_fn" in getattr(module, "meta", ()) for module in graph.modules()
    ):
        raise CannotShip("has Python code that decides how activations are kept")
    if any(node.meta.get("unbacked_bindings") or node.target == "item" for node in nodes):
        raise CannotShip("reads a number from a tensor")
    if not all(isinstance(each, (Tensor, torch.SymInt, torch.SymFloat)) for each in given):
        raise CannotShip("takes more than tensors and sizes")
    if not all(each is None or isinstance(each, (Tensor, int, *_SYMBOLIC)) for each in results):
        raise CannotShip("returns more than tensors and numbers")
    for tensor in tensors_in([given, results]):
        if not internals.is_fake(tensor) or has_parts(tensor) or tensor.is_conj():
            raise CannotShip("takes or returns a tensor that is not plain")
    if any(tensor.is_cpu and tensor.requires_grad for tensor in tensors_in(given)):
        raise CannotShip("computes a gradient on the CPU")
    made = list(map(memory_of, tensors_in(results)))
    if len(set(made) - set(map(memory_of, tensors_in(given)))) < len(made):
        raise CannotShip("returns tensors that share memory")


def _describe(result: Any) -> Any:
    if not isinstance(result, Tensor):
        return internals.symbolic(result)
    layout = result.shape, result.stride()
    return [result.dtype, *([internals.symbolic(n) for n in part] for part in layout)]


def _evaluate(number: Any, bindings: dict[Any, int]) -> Any:
    if not hasattr(number, "subs"):
        return number
    value = number.subs(bindings)
    return bool(value) if value.is_Boolean else int(value) if value.is_Integer else float(value)


def _input(node: fx.Node, given: Any) -> Input:
    example = _value(node)
    if not isinstance(example, Tensor):
        return Input(None, internals.hint(example))
    if type(given) not in _PLAIN and not internals.is_fake(given):
        raise CannotShip(f"takes a {type(given).__name__}")
    shape, strides = (tuple(map(internals.hint, n)) for n in (example.shape, example.stride()))
    return Input(
        example.dtype,
        (shape, strides),
        is_cpu=example.is_cpu,
        requires_grad=given.requires_grad,
        static_dims=[dim for dim, size in enumerate(example.shape) if isinstance(size, int)],
        keeps_address=isinstance(given, torch.nn.Parameter) or internals.has_static_address(node),
    )


def _autocast_type(named: Any, enabled: Any, device: torch.device) -> str:
    """A CPU that stands in for CUDA has another policy."""
    if named != TYPE.name or (enabled and TYPE.is_cuda and device.type != "cuda"):
        raise CannotShip(f"uses the autocast of {named}")
    return device.type


def _spells_device(call: fx.Node) -> bool:
    is_spelled = any(type(each) in (str, int) for each in call.args)
    return call.target == "cuda" or (call.target in ("to", "type") and is_spelled)


def _for_worker(graph: fx.GraphModule, device: torch.device) -> fx.GraphModule:
    """Has it return only tensors, none expanded, and spell devices as the worker does."""
    output, returned = graph.graph.output_node(), []
    with graph.graph.inserting_before(output):
        for each in output.args[0]:  # type: ignore[union-attr]
            if isinstance(result := _value(each), Tensor):
                for dim in _expanded_dims(result):
                    each = graph.graph.call_function(torch.ops.aten.slice.Tensor, (each, dim, 0, 1))
                returned.append(each)
    output.args = (tuple(returned),)
    for node in graphs.all_nodes(graph):
        if node.target is internals.enter_autocast:
            named, dtype, enabled, *rest = node.args
            dtype = dtype or torch.get_autocast_dtype(TYPE.name)
            node.args = _autocast_type(named, enabled, device), dtype, enabled, *rest
        elif isinstance(result := _value(node), Tensor) and not result.is_cpu:
            if node.op == "call_method" and _spells_device(node):
                kept = {k: v for k, v in node.kwargs.items() if k in ("memory_format", "copy")}
                if sum(type(each) is bool for each in node.args) > 1:
                    kept["copy"] = node.args[-1]
                node.target, node.args = "to", (node.args[0], device, result.dtype)
                node.kwargs = kept
            elif isinstance(node.kwargs.get("device"), (str, int)):
                node.update_kwarg("device", device)
    return graph
