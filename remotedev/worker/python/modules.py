"""Keeps a module in step with the client's `RemoteModule`, which mirrors its tree."""

from typing import Any

import torch
from torch import nn

from ...protocol import internals
from ...protocol.internals import own_buffers, own_children, own_parameters
from ...protocol.tensors import GradRole
from ...protocol.values import class_name
from .. import jobs
from ..results import Results, methods_of, placement
from ..store import Store
from . import kept
from .inputs import Location, handles_in, parameter_at, tensor_at


def _overrides(module: nn.Module, name: str) -> bool:
    return not getattr(type(module), name).__module__.startswith("torch.nn.modules")


def _extra_repr(module: nn.Module) -> str:
    try:
        return module.extra_repr()
    except AttributeError:  # An edit of several steps is half done.
        return ""


class Mirrored:
    def __init__(self, module: nn.Module) -> None:
        self.nodes: list[nn.Module] = []
        self.numbers: dict[int, int] = {}
        self.tensors: list[tuple[torch.Tensor, int]] = []  # With each one's GradRole.
        self.handles: list[int] = []
        self._attributes: dict[int, list[str]] = {}  # Plain tensors that the client owns, by node.
        # If a job has had it since the last call: its fingerprint then, and its tensors' places.
        self.before_job: tuple[list[Any], list[Any]] | None = None
        self._number(module)

    def _number(self, module: nn.Module) -> int:
        if id(module) not in self.numbers:
            self.numbers[id(module)] = len(self.nodes)
            self.nodes.append(module)
        return self.numbers[id(module)]

    def _own_tensors(self, node: nn.Module) -> dict[str, torch.Tensor]:
        found = {name: vars(node).get(name) for name in self._attributes.get(id(node), ())}
        return {name: value for name, value in found.items() if isinstance(value, torch.Tensor)}

    def fingerprint(self) -> list[Any]:
        """Changes when a call switches a mode, or replaces a tensor or a child."""
        return [
            (
                node.training,
                *map(id, own_parameters(node).values()),
                *map(id, own_buffers(node).values()),
                *map(id, own_children(node).values()),
                *map(id, self._own_tensors(node).values() if self._attributes else ()),
            )
            for node in self.nodes
        ]

    def snapshot(self) -> tuple[list[Any], list[Any]]:
        return self.fingerprint(), [placement(tensor) for tensor, _ in self.tensors]

    def join_job(self) -> None:
        """For a proxy that is made while a job has the module, and so may soon be out of date."""
        tables = (own(node) for node in self.nodes for own in (own_parameters, own_buffers))
        found = {id(each): each for table in tables for each in table.values() if each is not None}
        roles = GradRole.NONE.value, GradRole.LEAF.value
        self.tensors = [(each, roles[each.requires_grad]) for each in found.values()]
        self.before_job = self.snapshot()

    def follow(self, store: Store, nodes: list[Any], tensors: list[tuple[Location, int]]) -> None:
        """Take the client's modes and tensors."""
        made: dict[int, torch.Tensor] = {}
        taken: set[int] = set()

        def tensor_for(index: int, current: Any, is_parameter: bool) -> torch.Tensor:
            if index not in made:
                location = tensors[index][0]
                current = None if id(current) in taken else current  # The client has untied it.
                if is_parameter:
                    made[index] = parameter_at(store, location, current)
                else:
                    made[index] = tensor_at(store, location)
                    if current is not None and placement(current) == placement(made[index]):
                        made[index] = current if current.is_leaf else made[index]
                taken.add(id(made[index]))
            return made[index]

        for number, training, unsaved, *groups, attributes in nodes:
            node = self.nodes[number]
            node.training = training
            internals.unsaved_buffers(node).clear()
            internals.unsaved_buffers(node).update(unsaved)
            for name in self._attributes.pop(id(node), ()):
                vars(node).pop(name, None)
            for name, index in attributes:
                vars(node)[name] = tensor_for(index, None, False)
                self._attributes.setdefault(id(node), []).append(name)
            for own, wanted in zip((own_parameters(node), own_buffers(node)), groups, strict=True):
                is_parameter = own is own_parameters(node)
                updated = {
                    name: None if index is None else tensor_for(index, own.get(name), is_parameter)
                    for name, index in wanted
                }
                own.clear()
                own.update(updated)
                for name in updated:  # A plain attribute would hide it.
                    vars(node).pop(name, None)
        self.tensors = [(made[index], role) for index, (_, role) in enumerate(tensors)]
        self.handles = [handle for location, _ in tensors for handle in handles_in(location)]

    def unbind(self) -> None:
        """Let go of the memory, because the client has moved the tensors elsewhere."""
        root = self.nodes[0]
        if jobs.is_in_job(*root.parameters()) or any(root is each for each in kept.values.values()):
            return
        for tensor in (*self.nodes[0].parameters(), *self.nodes[0].buffers()):
            tensor.grad = None
            if tensor.layout is torch.strided:
                tensor.data = tensor.new_empty(0)

    def describe(self, results: Results) -> list[Any]:
        methods: dict[str, list[str]] = {}
        nodes = []
        for node in self.nodes[0].modules():
            own = {**own_parameters(node), **own_buffers(node)}
            if any(map(nn.parameter.is_lazy, own.values())):
                raise ValueError(
                    "a RemoteModule cannot have uninitialised parameters. "
                    "Call the lazy module once before wrapping it."
                )
            kind = ".".join(class_name(type(node)))
            if kind not in methods:
                methods[kind] = methods_of(node)
            custom_state = any(internals.state_hooks(node)) or any(
                _overrides(node, name) for name in internals.STATE_METHODS
            )
            children = own_children(node).items()
            nodes.append(
                {
                    "number": self._number(node),
                    "kind": kind,
                    "classes": [class_name(base) for base in type(node).__mro__],
                    "training": node.training,
                    "parameters": results.encode(dict(own_parameters(node))),
                    "buffers": results.encode(dict(own_buffers(node))),
                    "tensors": results.encode(self._own_tensors(node)),
                    "unsaved": sorted(internals.unsaved_buffers(node)),
                    "children": {k: None if v is None else self._number(v) for k, v in children},
                    "custom_train": _overrides(node, "train"),
                    "custom_state": custom_state,
                    "extra_repr": _extra_repr(node),
                }
            )
        return [nodes, methods]
