"""Runs the graphs that `torch.compile` sent, as they are or through Inductor."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from ...protocol import internals
from ...protocol.graphs import build
from ...wire.messages import DefineGraph
from . import old_kernels


class CompiledGraph:
    def __init__(self, definition: DefineGraph) -> None:
        self._definition = definition

    @cached_property
    def run(self) -> Callable[..., Any]:
        """One callable for all of the graph's templates, so that new sizes need no new code."""
        options, static_dims = self._definition.inductor, self._definition.static_dims
        forward: Callable[..., Any] = build(
            self._definition.nodes, old_kernels.replacements()
        ).forward
        if options is None:
            return forward
        # fallback_random keeps the device's one random stream.
        options = {"fallback_random": True} | options
        compiled = torch.compile(forward, dynamic=static_dims is not None, options=options)

        def run(*inputs: Any) -> Any:
            if static_dims is not None:
                pairs = zip(inputs, static_dims, strict=True)
                inputs = tuple(internals.fix_sizes(x, dims) if dims else x for x, dims in pairs)
            outputs = compiled(*inputs)
            if options.get("triton.cudagraphs"):  # Its next replay overwrites what it returned.
                return [x.clone() if torch.is_tensor(x) else x for x in outputs]
            return outputs

        return run
