"""Writes a traced graph as the plain data that `protocol.graphs.build` reads."""

import contextlib
import pickle
import re
from typing import Any

import torch
from torch import Tensor, fx

from .. import internals
from ..errors import RemoteError
from ..protocol import compiling
from ..protocol.graphs import find_target
from ..protocol.internals import aten, schema_of
from ..protocol.names import ANY_OVERLOAD
from ..protocol.trees import tensors_in
from ..tensors.targets import TYPE
from ..triton.sources import write_for_graph

_CONSTANTS = (
    type(None),
    type(...),
    bool,
    int,
    float,
    complex,
    str,
    torch.dtype,
    torch.layout,
    torch.memory_format,
)
_EVERYWHERE = "torch", "_operator", "math", "builtins"


class CannotShip(Exception):
    """The graph has a part that only the client can run. The message follows "it"."""


def all_nodes(graph: fx.GraphModule) -> list[fx.Node]:
    """Those of its inner graphs too."""
    inner = (each for each in graph.modules() if isinstance(each, fx.GraphModule))
    return [node for module in inner for node in module.graph.nodes]


def device_of(values: list[Any], results: list[Any]) -> torch.device:
    """CPU scalars can ride along as inputs."""
    devices = {x.device for x in tensors_in(values) if x.dim() or not x.is_cpu}
    kinds = [device.type for device in devices]
    if kinds != [TYPE.name] or any(x.is_cpu for x in tensors_in(results)):
        raise CannotShip("computes on more than one device")
    return devices.pop()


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
        if hasattr(node.target, "overloadpacket") and schema_of(node.target).is_mutable:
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
        if isinstance(value, slice):
            return {"slice": plain([value.start, value.stop, value.step])}
        if isinstance(value, (list, tuple)):
            return (list if isinstance(value, list) else tuple)(map(plain, value))
        if isinstance(value, torch.device):
            return device if value.type == TYPE.name else value
        if not isinstance(value, _CONSTANTS):
            raise CannotShip(f"holds a {type(value).__name__}")
        return value

    def target_of(node: fx.Node) -> Any:
        if node.op == "call_module":
            raise CannotShip(f"calls the module {node.target}")
        if node.op != "get_attr":
            return _name_of(node.target) if node.op == "call_function" else str(node.target)
        if not isinstance(inner := getattr(module, str(node.target)), fx.GraphModule):
            raise CannotShip("has a constant tensor inside a function")
        return as_data(inner, device)

    def named(node: fx.Node) -> dict[str, Any]:
        kwargs = {key: plain(value) for key, value in node.kwargs.items()}
        return _with_kernel(kwargs) if "kernel_idx" in kwargs else kwargs

    return [(node.op, target_of(node), plain(node.args), named(node)) for node in positions]


def _with_kernel(launch: dict[str, Any]) -> dict[str, Any]:
    """A launch names its Triton kernel and its constants by their numbers in this process."""
    table = compiling.triton_table()
    kernel = table.get_kernel(launch["kernel_idx"])
    constants = table.get_constant_args(launch["constant_args_idx"])
    try:
        return launch | {
            "kernel_idx": {"triton": ("kernel", write_for_graph(kernel))},
            "constant_args_idx": {"triton": ("constants", write_for_graph(constants))},
        }
    except (RemoteError, pickle.PicklingError, AttributeError) as error:
        raise CannotShip(f"cannot be sent: {error}") from None


def _name_of(target: Any) -> str:
    if namespace := getattr(target, "namespace", None):
        return f"{namespace}::{target.__name__}"
    if packet := internals.name_of_packet(target):
        return f"{packet}.{ANY_OVERLOAD}"
    name = getattr(target, "__name__", "")
    for place in f"{getattr(target, '__module__', '')}:", "torch:", "torch:Tensor.", "torch.cuda:":
        if re.split("[.:]", place)[0] in _EVERYWHERE:
            with contextlib.suppress(AttributeError, ImportError, ValueError):
                if find_target(place + name) is target:
                    return place + name
    raise CannotShip(f"calls {target}")
