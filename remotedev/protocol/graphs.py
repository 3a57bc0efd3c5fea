"""Graphs from `torch.compile` as plain data, which any version of Python can rebuild."""

import importlib
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch

from .names import OpName, find_op


def _target(name: str) -> Any:
    namespace, function, _ = OpName.of(name)
    if namespace in ("operator", "math", "torch"):
        return getattr(importlib.import_module(namespace), function)
    return find_op(name)


def build(
    nodes: list[tuple[Any, ...]], replaced: Mapping[str, Any] = MappingProxyType({})
) -> torch.fx.GraphModule:
    """Each node is (kind, target, args, kwargs), and `{"node": n}` refers to an earlier one."""
    graph = torch.fx.Graph()
    made: list[torch.fx.Node] = []

    def resolve(value: Any) -> Any:
        if isinstance(value, dict):
            return made[value["node"]]
        return type(value)(map(resolve, value)) if isinstance(value, (list, tuple)) else value

    for kind, name, args, kwargs in nodes:
        target = (
            replaced.get(name.removesuffix(".default")) or _target(name)
            if kind == "call_function"
            else name
        )
        named = {key: resolve(value) for key, value in kwargs.items()}
        made.append(graph.create_node(kind, target, resolve(args), named))
    return torch.fx.GraphModule(torch.nn.Module(), graph)
