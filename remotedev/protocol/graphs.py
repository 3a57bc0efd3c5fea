"""Graphs from `torch.compile` as plain data, which any version of Python can rebuild."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from . import internals
from .names import OpName, find_op


class Input(NamedTuple):
    """Of a graph that is sent whole."""

    dtype: torch.dtype | None  # None for a size.
    example: Any  # A size, or a tensor's shape and strides.
    is_cpu: bool = False
    requires_grad: bool = False
    static_dims: Sequence[int] = ()
    keeps_address: bool = False


class Effects(NamedTuple):
    """What compiling showed about such a graph. Numbers are positions among its inputs."""

    written: list[int]
    versioned: list[int]  # Those of them whose writes autograd counts.
    leaves: list[int]  # Those that get a gradient.
    saved: list[int]  # Those that the backward pass reads.
    tracked: list[bool]  # For each output, whether it needs a gradient.
    grad_enabled: bool  # Afterwards.


def find_target(name: str) -> Any:
    """An operator as "namespace::name", or a function as "module:name"."""
    if "::" not in name:
        return pkgutil.resolve_name(name)
    namespace, function, _ = OpName.of(name)
    return internals.higher_order_op(function) if namespace == "higher_order" else find_op(name)


def build(
    nodes: list[tuple[Any, ...]],
    replaced: Mapping[str, Any] = MappingProxyType({}),
    read: Callable[..., Any] | None = None,
) -> torch.fx.GraphModule:
    """Each node is (kind, target, args, kwargs), and `{"node": n}` refers to an earlier one.

    The target of a `get_attr` is the nodes of an inner graph. `read` makes what a launch of a
    Triton kernel refers to.
    """
    graph, root = torch.fx.Graph(), torch.nn.Module()
    made: list[torch.fx.Node] = []

    def resolve(value: Any) -> Any:
        match value:
            case {"node": position}:
                return made[position]
            case {"items": items}:
                return dict(resolve(items))
            case {"slice": parts}:
                return slice(*resolve(parts))
            case {"triton": parts} if read:
                return read(*parts)
        return type(value)(map(resolve, value)) if isinstance(value, (list, tuple)) else value

    for kind, name, args, kwargs in nodes:
        if kind == "get_attr":
            root.add_module(target := f"inner{len(made)}", build(name, replaced, read))
        elif kind == "call_function":
            target = replaced.get(name.removesuffix(".default")) or find_target(name)
        else:
            target = name
        named = {key: resolve(value) for key, value in kwargs.items()}
        made.append(graph.create_node(kind, target, resolve(args), named))
    return torch.fx.GraphModule(root, graph)
