"""Runs the graphs that `torch.compile` sent, as they are or through Inductor."""

from typing import Any

import torch

from ..protocol import internals
from ..protocol.graphs import build


class CompiledGraph:
    def __init__(self, nodes: list[tuple[Any, ...]], compiler: str | None) -> None:
        self._nodes = nodes
        self._compiler = compiler

    def specialise(self) -> Any:
        """A callable for one template, whose inputs always have the same shapes and strides."""
        if self._compiler is None:
            return build(self._nodes).forward
        compiled: dict[Any, Any] = {}

        def run(*inputs: Any) -> Any:
            # Inductor's code assumes the alignment that it saw, and bakes in floats.
            key = tuple(x.data_ptr() % 16 if torch.is_tensor(x) else x for x in inputs)
            if key not in compiled:
                compiled[key] = internals.compile_with_inductor(build(self._nodes), list(inputs))
            return compiled[key](*inputs)

        return run
