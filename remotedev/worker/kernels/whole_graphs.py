"""Compiles a graph that Dynamo traced on the client, with its backward pass, as torch does."""

import contextlib
import importlib
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...protocol import compiling
from ...protocol.graphs import Effects, Input, build
from ...wire.messages import CompileWhole
from . import autograd, triton_sources


class _Compiled(Exception):
    """Ends the first call, whose inputs have no values."""


def _traced_through(graph: torch.fx.GraphModule) -> Callable[..., Any]:
    """Dynamo only adds its guards. It cannot trace some of its own ops again."""

    @torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
    def opaque(*inputs: Any) -> Any:
        return graph.forward(*inputs)

    def outer(*inputs: Any) -> Any:
        return opaque(*inputs)

    # Dynamo keeps only a few versions of each code object.
    return types.FunctionType(outer.__code__.replace(), globals(), closure=outer.__closure__)


class WholeGraph:
    name = "compiled graph"

    def __init__(self, request: CompileWhole) -> None:
        self._request, self._device = request, torch.device(request.device)
        self._inputs = [Input(*each) for each in request.inputs]
        self._replays = request.options.get("triton.cudagraphs") and self._device.type == "cuda"
        self._positions: dict[int, int] = {}  # By identity, of the inputs of the call under way.
        self._effects: Effects | None = None

    def compile(self) -> tuple[Any, ...] | str:
        """Its effects, or why the client has to split the graph itself."""
        is_dynamic = any(each.dtype is None for each in self._inputs)
        try:
            for module in self._request.modules:
                with contextlib.suppress(ImportError):
                    importlib.import_module(module)
            graph = build(self._request.nodes, read=triton_sources.read_for_graph)
            function = _traced_through(graph)
            self._function = torch.compile(function, backend=self._backend, dynamic=is_dynamic)
            first = torch.compile(
                function, backend=self._backend, dynamic=is_dynamic, fullgraph=True
            )
            self._is_first = True
            with contextlib.suppress(_Compiled):
                self._call(first, self._marked(list(map(self._stand_in, self._inputs))))
        except Exception as error:
            cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
            return f"does not compile on the worker ({cause})"
        self._is_first = False
        return (
            tuple(self._effects or ())
            or "changes or returns tensors in a way that autograd has to follow"
        )

    def _stand_in(self, described: Input) -> Any:
        if described.dtype is None:
            return described.example
        device = "cpu" if described.is_cpu else self._device
        tensor = torch.empty_strided(*described.example, dtype=described.dtype, device=device)
        if not tensor.dim():  # Dynamo reads a scalar on the CPU, such as a batch norm's count.
            return tensor.fill_(1)
        tensor.untyped_storage().resize_(0)
        return tensor

    def _marked(self, inputs: Sequence[Any]) -> list[Any]:
        marked = list(inputs)
        for position, described in enumerate(self._inputs):
            if described.dtype is not None:
                marked[position] = compiling.marked_static(
                    inputs[position], described.static_dims, address=described.keeps_address
                ).requires_grad_(described.requires_grad)
        return marked

    def _call(self, function: Callable[..., Any], inputs: list[Any]) -> Any:
        request, gpu = self._request, self._device.index if self._device.type == "cuda" else -1
        self._positions = {id(each): position for position, each in enumerate(inputs)}
        with torch.set_grad_enabled(request.grad_enabled), torch.cuda.device(gpu):
            if not request.autocast:
                return function(*inputs)
            with torch.autocast(self._device.type, request.autocast):
                return function(*inputs)

    def _backend(self, graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        request, positions = self._request, [self._positions.get(id(each)) for each in examples]
        compiled, effects = compiling.compile_whole(
            graph, examples, positions, request.options, request.settings
        )
        if self._is_first:
            self._effects = effects
        assert self._is_first or (effects and self._effects)
        # For other sizes Inductor may save more inputs than the client watches for edits.
        extra = set(effects.saved) - set(self._effects.saved) if effects and self._effects else ()

        def run(*inputs: Any) -> Any:
            if self._is_first:
                raise _Compiled
            if extra:
                pairs = zip(positions, inputs, strict=True)
                inputs = tuple(x.clone() if position in extra else x for position, x in pairs)
            return compiled(*inputs)

        return run

    def run(self, *given: Any) -> list[Tensor]:
        assert self._effects
        effects, inputs = self._effects, self._marked(given)
        outputs = list(self._call(self._function, inputs))
        # The next replay of a CUDA graph overwrites what this one returned.
        results = [x.detach().clone() if self._replays else x.detach() for x in outputs]
        if not effects.leaves:
            return results
        for position in effects.leaves:
            leaf = inputs[position]
            if self._replays:
                leaf.register_hook(torch.clone)
            if position not in effects.saved and not self._inputs[position].keeps_address:
                leaf.data = leaf.new_empty_strided(leaf.shape, [0] * leaf.dim())  # Lets it go.
        leaves, saved = ([inputs[n] for n in each] for each in (effects.leaves, effects.saved))
        return [*results, autograd.token_for(leaves, outputs, self._device, saved)]
