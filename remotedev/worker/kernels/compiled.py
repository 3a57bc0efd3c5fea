"""Runs the graphs that the client split and sent, as they are or through Inductor."""

from collections.abc import Callable
from copy import deepcopy
from functools import cached_property
from typing import Any

import torch

from ...protocol import compiling
from ...protocol.graphs import build
from ...protocol.tensors import meta_of
from ...wire.messages import DefineGraph
from . import old_kernels


class CompiledGraph:
    def __init__(self, definition: DefineGraph) -> None:
        self._definition = definition

    @cached_property
    def run(self) -> Callable[..., Any]:
        """One callable for all of the graph's templates, so that new sizes need no new code."""
        definition = self._definition
        if definition.inductor is None:
            return build(definition.nodes, old_kernels.replacements()).forward
        compile_graph = compiling.inductor_compile()
        graph = build(definition.nodes, old_kernels.replacements())
        # fallback_random keeps the device's one random stream.
        options = {"fallback_random": True} | definition.inductor
        if any(graph.children()):  # Dynamo cannot trace flex attention's ops again.
            options["triton.cudagraphs"] = False
            return _for_each_layout(lambda inputs: compile_graph(deepcopy(graph), inputs, options))
        static_dims, replays = definition.static_dims, options.get("triton.cudagraphs")
        compiled = torch.compile(graph.forward, dynamic=static_dims is not None, options=options)
        in_place = set(definition.static_inputs if replays else ())

        def marked(position: int, value: Any) -> Any:
            dims, address = static_dims[position] if static_dims else [], position in in_place
            return (
                compiling.marked_static(value, dims, address=address) if dims or address else value
            )

        def run(*inputs: Any) -> Any:
            outputs = compiled(*map(marked, range(len(inputs)), inputs))
            if replays:  # The next replay overwrites what this one returned.
                return [x.clone() if torch.is_tensor(x) else x for x in outputs]
            return outputs

        return run


def _for_each_layout(compile_for: Callable[[list[Any]], Any]) -> Callable[..., Any]:
    compiled: dict[Any, Any] = {}

    def run(*inputs: Any) -> Any:
        key = tuple(meta_of(x) if torch.is_tensor(x) else x for x in inputs)
        if key not in compiled:
            compiled[key] = compile_for(list(inputs))
        return compiled[key](*inputs)

    return run
