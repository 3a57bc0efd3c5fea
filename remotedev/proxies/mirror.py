"""Keeps a tree of `RemoteModule`s in step with the real module on the worker.

The client owns the modes and the tensors, and sends them with a call when they have changed.
The worker describes the tree again when a call has changed it.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..errors import RemoteError
from ..protocol.internals import (
    has_global_module_hooks,
    module_hooks,
    own_buffers,
    own_children,
    own_parameters,
    unsaved_buffers,
)
from ..protocol.tensors import GradRole
from ..tensors.storage import session_of
from ..tensors.targets import Target
from .attributes import Copies
from .calls import CallReply
from .pickling import Packer, location_of


def _tables(node: nn.Module) -> tuple[Any, ...]:
    return own_parameters(node), own_buffers(node), own_tensors(node)


def own_tensors(node: nn.Module) -> dict[str, Tensor | None]:
    """Tensors that are neither parameters nor buffers, yet are in the client's autograd graph."""
    found: dict[str, Tensor | None] = vars(node)["_tensors"]
    return found


def place_of(tensor: Tensor | None) -> Any:
    """Changes with a remote tensor's memory, its shape or its need of a gradient."""
    if tensor is None or not session_of(tensor):
        return None
    return location_of(tensor), tensor.requires_grad


class Mirror:
    """Every node holds this, and this holds no node, so dropping the last one frees the module."""

    def __init__(self, target: Target, make_node: Callable[["Mirror", int], nn.Module]) -> None:
        self.target = target
        self.handle = 0
        self.draws = False  # Whether its code names `random` or `numpy.random`.
        self.classes: dict[int, tuple[type, list[str]]] = {}  # Assigned ones, and their members.
        self.copies = Copies()
        self.facts: dict[int, dict[str, Any]] = {}
        self.methods: dict[str, frozenset[str]] = {}
        self._make_node = make_node
        self._nodes: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._order: list[int] = []
        self._sent: Any = None
        self._agreed: Any = None  # The outline at which both ends were last the same.

    def node(self, number: int) -> Any:
        node = self._nodes.get(number)
        if node is None:
            node = self._nodes[number] = self._make_node(self, number)
        return node

    def known_node(self, number: int) -> nn.Module:
        node = self._nodes.get(number)
        if node is None:
            raise RemoteError(
                "the call returned a part of a RemoteModule that is no longer in it, or whose "
                "root was dropped. Keep the root, or return the data that you need."
            )
        return node

    def live_nodes(self) -> list[tuple[int, nn.Module]]:
        found = ((number, self._nodes.get(number)) for number in self._order)
        return [(number, node) for number, node in found if node is not None]

    def refresh(self, reply: CallReply, description: list[Any]) -> Any:
        """Returns the root."""
        described, methods = description
        self.methods |= {kind: frozenset(names) for kind, names in methods.items()}
        self.facts |= {facts["number"]: facts for facts in described}
        nodes = {facts["number"]: self.node(facts["number"]) for facts in described}
        originals = {id(reply.inputs[i]): tensor for i, tensor in reply.packer.originals.items()}
        for facts in described:
            node = nodes[facts["number"]]
            vars(node)["training"] = facts["training"]
            for own, name in zip(_tables(node), ("parameters", "buffers", "tensors"), strict=True):
                tensors = reply.decode(facts.pop(name))
                own.clear()
                own.update({key: originals.get(id(t), t) for key, t in tensors.items()})
            own_children(node).clear()
            own_children(node).update({k: nodes.get(n) for k, n in facts["children"].items()})
            unsaved_buffers(node).clear()
            unsaved_buffers(node).update(facts["unsaved"])
        self._order = list(nodes)
        self.distrust_worker()
        self._agreed = self._outline()
        return nodes[0]

    def _outline(self) -> list[Any]:
        return [
            (
                node.training,
                [(k, id(t), place_of(t)) for own in _tables(node) for k, t in own.items()],
            )
            for _, node in self.live_nodes()
        ]

    def has_unsent_edits(self) -> bool:
        return bool(self._outline() != self._agreed) or self.copies.are_edited()

    def distrust_worker(self) -> None:
        self._sent = None

    def hooked_nodes(self) -> list[tuple[int, nn.Module]]:
        """Those with code on the client that a call on the worker would pass by."""
        nodes = self.live_nodes()
        return [
            (n, node) for n, node in nodes if any(module_hooks(node)) or "forward" in vars(node)
        ]

    def check_hooks(self, caller: nn.Module) -> None:
        hooked = [node for _, node in self.hooked_nodes() if node is not caller]
        if any(node is part for node in hooked for part in caller.modules()) or (
            has_global_module_hooks() and own_children(caller)
        ):
            raise RemoteError(
                "a child of a RemoteModule has a hook or a replaced forward, as after pruning or "
                "weight norm. It would never run, because the whole call happens on the worker. "
                "Make that change before wrapping, or on the worker with dev.run(change, module)."
            )

    def _check_children(self, number: int, node: nn.Module) -> None:
        children, known = own_children(node), self.facts[number]["children"]
        if list(children) != list(known) or any(
            child is not self._nodes.get(known[name]) for name, child in children.items()
        ):
            raise RemoteError(
                "the table of a RemoteModule's children was edited directly, which its worker "
                "cannot follow. Assign the child as an attribute, or use add_module()."
            )

    def outgoing(self, packer: Packer) -> tuple[int, Any, dict[int, Any]]:
        """The handle, the state if the worker's differs, and the gradients. Adds to the inputs."""
        numbers: dict[int, int] = {}
        tensors: list[Tensor] = []

        def numbered(own: dict[str, Tensor | None]) -> list[tuple[str, int | None]]:
            for tensor in own.values():
                if tensor is not None and id(tensor) not in numbers:
                    numbers[id(tensor)] = len(tensors)
                    tensors.append(tensor)
            return [(name, numbers.get(id(tensor))) for name, tensor in own.items()]

        nodes = []
        for number, node in self.live_nodes():
            self._check_children(number, node)
            unsaved = sorted(unsaved_buffers(node))
            nodes.append((number, node.training, unsaved, *map(numbered, _tables(node))))
        located, gradients = [], {}
        for index, tensor in enumerate(tensors):
            copy = (
                tensor
                if tensor.device == self.target.local
                else packer.on_worker(tensor, self.target)
            )
            if copy is not tensor:
                packer.originals[len(packer.inputs)] = tensor
                if not isinstance(tensor, nn.Parameter):  # Batch norm's writes leave no trace.
                    packer.always_returned.add(len(packer.inputs))
            packer.inputs.append(copy)
            role = GradRole.LEAF if tensor.requires_grad else GradRole.NONE
            located.append((location_of(copy), role.value))
            if packer.sends_gradients and (gradient := packer.gradient_of(tensor, copy)):
                gradients[index] = gradient
        state, sent = (nodes, located), self._sent
        if state == sent:
            return self.handle, None, gradients
        self._sent, self._agreed = state, self._outline()
        return self.handle, state, gradients
