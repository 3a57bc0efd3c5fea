"""Autograd on the worker. A token tensor owns each graph, so the client frees it as any other."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ...protocol import internals
from ...protocol.trees import leaves_of


@dataclass
class Graph:
    leaves: list[torch.Tensor]
    # Edges, not tensors: an output that the client has dropped should not be kept for its sake.
    edges: list[GradientEdge | None]
    versions: tuple[int, ...]  # Of the leaves, when it was made.
    # The inputs whose `.data` the client watches. A later call may move a parameter, so each
    # comes with the data that it had.
    watched: list[tuple[torch.Tensor, torch.Tensor | None]]
    # A higher-order graph runs through the first one, so only their tokens' deaths may free them.
    is_shared: bool = False


def token_for(
    leaves: list[Any], outputs: Sequence[Any], device: torch.device, saved: list[Any] | None = None
) -> torch.Tensor:
    token = torch.empty(1, dtype=torch.uint8, device=device)
    edges = [_edge(output) for output in outputs]
    watched = [(x, x.data if _may_move(x) else None) for x in (leaves if saved is None else saved)]
    vars(token.untyped_storage())["graph"] = Graph(leaves, edges, _versions(leaves), watched)
    return token


def _may_move(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.nn.Parameter and tensor.layout is torch.strided


def _versions(tensors: list[torch.Tensor]) -> tuple[int, ...]:
    return tuple([0 if each.is_inference() else internals.version_of(each) for each in tensors])


@contextlib.contextmanager
def _as_if_unedited(graph: Graph) -> Iterator[None]:
    """The client has checked the leaves for edits. Only it can tell those made through `.data`."""
    versions = zip(graph.leaves, graph.versions, _versions(graph.leaves), strict=True)
    edited = [(leaf, then, now) for leaf, then, now in versions if then != now]
    leaves, earlier, present = zip(*edited, strict=True) if edited else ((), (), ())
    internals.set_versions(leaves, earlier)
    try:
        yield
    finally:
        internals.set_versions(leaves, present)


@contextlib.contextmanager
def _swapped(graph: Graph, data: Sequence[torch.Tensor | None]) -> Iterator[None]:
    """Autograd reads a saved input as it is now, so it sees an assignment to its `.data`."""
    swaps = []
    for (tensor, earlier), new in zip(graph.watched, data or repeat(None), strict=False):
        if new is None and earlier is not None and not tensor.is_set_to(earlier):
            new = earlier
        if new is not None:
            swaps.append((tensor, tensor.data, new))
    try:
        for tensor, _, new in swaps:
            tensor.data = new
        yield
    finally:
        for tensor, old, _ in swaps:
            tensor.data = old


def _edge(output: torch.Tensor | None) -> GradientEdge | None:
    return get_gradient_edge(output) if output is not None and output.requires_grad else None


def reach(leaves: list[torch.Tensor], outputs: list[torch.Tensor]) -> tuple[list[int], bool]:
    """For each output, a bit mask of the leaves it depends on, and whether that tells it all.

    It does not if Python code in the graph decides what gradients there are, or if one is sparse.
    """
    bits = {id(leaf): 1 << index for index, leaf in enumerate(leaves)}
    masks: dict[Any, int] = {None: 0}
    predictable = True
    stack: list[tuple[Any, Any]] = [(output.grad_fn, None) for output in outputs]
    while stack:
        node, parents = stack.pop()
        if parents is not None:
            for parent, _ in parents:
                masks[node] |= masks[parent]
        elif node not in masks:
            parents = node.next_functions
            if not parents:
                masks[node] = bits.get(id(getattr(node, "variable", None)), 0)
                continue
            masks[node] = 0
            is_python = isinstance(node, torch.autograd.function.BackwardCFunction)
            if is_python or internals.makes_sparse_gradient(node):
                predictable = False
            stack.append((node, parents))
            stack += [(parent, None) for parent, _ in parents]
    return [masks[output.grad_fn] for output in outputs], predictable


def forward(
    find: Callable[[str], Callable[..., Any]],
    name: str,
    positions: tuple[tuple[int, ...], tuple[int, ...]],
    autocast: torch.dtype | None,
    *args: Any,
    **kwargs: Any,
) -> list[Any]:
    """Run a composite op whole.

    `positions` are among its flattened arguments: of those that need a gradient, and of the other
    parameters.
    """
    needs_grad, frozen = positions
    flat = [item for arg in args for item in (arg if isinstance(arg, list) else [arg])]
    for position in needs_grad:
        flat[position] = flat[position].detach().requires_grad_()
    items = iter(flat)
    rebuilt = [[next(items) for _ in a] if isinstance(a, list) else next(items) for a in args]
    with torch.autocast(args[0].device.type, autocast) if autocast else contextlib.nullcontext():
        outputs = list(leaves_of(find(name)(*rebuilt, **kwargs)))
    if not needs_grad:
        return outputs
    leaves = [flat[position] for position in needs_grad]
    token = token_for(leaves, outputs, outputs[0].device, [*leaves, *(flat[n] for n in frozen)])
    return [*(output.detach() for output in outputs), token]


def backward(
    token: torch.Tensor,
    gradients: list[Any],
    keep_graph: bool,
    expected: tuple[Any, ...],
    tracked: tuple[int, ...] | None,
    op: str | None,
    *new_data: torch.Tensor | None,
) -> list[Any]:
    """The gradient of each leaf. `expected` is true for those that the client counts on.

    With `tracked`, the positions of the gradients that need gradients themselves, this pass is
    recorded too, and its token comes last. `op` names the op that made the graph, if just one did.
    """
    graph: Graph = vars(token.untyped_storage())["graph"]
    with _as_if_unedited(graph), _swapped(graph, new_data):
        return _backward(graph, token.device, gradients, keep_graph, expected, tracked, op)


def _backward(
    graph: Graph,
    device: torch.device,
    gradients: list[Any],
    keep_graph: bool,
    expected: tuple[Any, ...],
    tracked: tuple[int, ...] | None,
    op: str | None,
) -> list[Any]:
    for position in tracked or ():
        gradients[position] = gradients[position].detach().requires_grad_()
    pairs = [(e, g) for e, g in zip(graph.edges, gradients, strict=True) if e and g is not None]
    roots, seeds = [edge for edge, _ in pairs], [gradient for _, gradient in pairs]
    if tracked is not None:
        found: Sequence[Any] = [None] * len(graph.leaves)
        if pairs:
            found = torch.autograd.grad(
                roots, graph.leaves, seeds, create_graph=True, allow_unused=True
            )
        leaves = graph.leaves + [gradients[position] for position in tracked]
        detached = [None if gradient is None else gradient.detach() for gradient in found]
        higher = token_for(leaves, found, device)
        graph.is_shared = vars(higher.untyped_storage())["graph"].is_shared = True
        return [*detached, higher]
    if op and pairs:  # Accumulating would copy each gradient into the layout of its leaf.
        keep = keep_graph or graph.is_shared
        with torch.autograd.set_multithreading_enabled(False):  # Waking a thread takes longer.
            found = internals.run_backward(roots, seeds, keep, graph.leaves)
        each = zip(found, graph.leaves, strict=True)
        return [torch.zeros_like(leaf) if gradient is None else gradient for gradient, leaf in each]
    # Not autograd.grad, which reentrant checkpointing refuses.
    earlier = [leaf.grad for leaf in graph.leaves]
    try:
        for leaf in graph.leaves:
            leaf.grad = None
        if pairs:
            internals.run_backward(roots, seeds, keep_graph or graph.is_shared, [])
        for leaf, is_expected in zip(graph.leaves, expected, strict=False):
            if is_expected and leaf.grad is None:
                leaf.grad = torch.zeros_like(leaf)
        return [leaf.grad for leaf in graph.leaves]
    finally:
        for leaf, gradient in zip(graph.leaves, earlier, strict=True):
            leaf.grad = gradient
