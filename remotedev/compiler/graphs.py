"""Writes a traced graph as the plain data that `protocol.graphs.build` reads."""

from typing import Any

import torch
from torch import Tensor, fx

from .. import internals
from ..protocol.internals import aten
from ..tensors.targets import TYPE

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
_FLEX_ATTENTION = "flex_attention", "flex_attention_backward"


class CannotShip(Exception):
    """The graph has a part that only the client can run. The message follows "it"."""


def with_constants_as_inputs(graph: fx.GraphModule) -> tuple[fx.GraphModule, list[Tensor]]:
    copy, constants = fx.Graph(), []
    moved: dict[fx.Node, Any] = {}
    for kind in ("placeholder", "get_attr"):
        for node in graph.graph.find_nodes(op=kind):
            if kind == "get_attr":
                if isinstance(value := getattr(graph, node.target), fx.GraphModule):
                    continue
                if type(value) is not Tensor:
                    raise CannotShip(f"holds a {type(value).__name__}")
                constants.append(value)
            moved[node] = copy.placeholder(node.name)
            moved[node].meta = node.meta
    copy.output(copy.graph_copy(graph.graph, moved))
    return fx.GraphModule(graph, copy), constants


def written_inputs(graph: fx.Graph) -> tuple[int, ...]:
    """Tracing leaves each change to an input as a `copy_` at the end."""
    inputs = list(graph.find_nodes(op="placeholder"))
    written = []
    for node in graph.nodes:
        if hasattr(node.target, "overloadpacket") and internals.schema_of(node.target).is_mutable:
            changed: Any = node.args[0]
            if node.target is not aten.copy_.default or changed not in inputs:
                raise CannotShip(f"calls {node.target}")
            if changed.meta["val"].is_cpu:
                raise CannotShip("changes a tensor on the CPU")
            written.append(inputs.index(changed))
    return tuple(written)


def as_data(module: fx.GraphModule, device: torch.device) -> list[tuple[Any, ...]]:
    positions = {node: position for position, node in enumerate(module.graph.nodes)}

    def plain(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return {"node": positions[value]}
        if isinstance(value, dict):
            return {"items": plain(list(value.items()))}
        if isinstance(value, (list, tuple)):
            return (list if isinstance(value, list) else tuple)(map(plain, value))
        if isinstance(value, torch.device):
            return device if value.type == TYPE.name else value
        if not isinstance(value, _CONSTANTS):
            raise CannotShip(f"holds a {type(value).__name__}")
        return value

    def target_of(node: fx.Node) -> Any:
        if node.op != "get_attr":
            return _name_of(node.target) if node.op == "call_function" else str(node.target)
        if not isinstance(inner := getattr(module, str(node.target)), fx.GraphModule):
            raise CannotShip("has a constant tensor inside a function")
        return as_data(inner, device)

    return [
        (node.op, target_of(node), plain(node.args), {k: plain(v) for k, v in node.kwargs.items()})
        for node in module.graph.nodes
    ]


def _name_of(target: Any) -> str:
    namespace = getattr(target, "namespace", None)
    if namespace in ("aten", "prims") and hasattr(target, "overloadpacket"):
        return f"{namespace}::{target.__name__}"
    if namespace == "higher_order" and target.__name__ in _FLEX_ATTENTION:
        return f"{namespace}::{target.__name__}"
    module = {"_operator": "operator"}.get(target.__module__, target.__module__)
    if module not in ("operator", "math", "torch"):
        raise CannotShip(f"calls {target}")
    return f"{module}::{target.__name__}"
