"""`torch.compile(model, backend="remote")`: each graph goes to the worker once, then runs by id."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from .. import internals
from . import graphs, halves
from .graphs import CannotShip
from .whole import Whole

_COMPILERS = (None, "inductor")


def backend(
    graph: fx.GraphModule, inputs: Sequence[Any], *, options: Any = None, mode: Any = None
) -> Any:
    options = dict(options or {})
    compiler = options.pop("compiler", "inductor" if mode else None)  # Modes are Inductor's.
    if compiler not in _COMPILERS or (options and not compiler):
        raise ValueError(
            'backend="remote" takes one option, {"compiler": "inductor"}, and with that one '
            f"Inductor's own. It got {options or compiler!r}"
        )
    inductor = internals.inductor_options(mode, options) if compiler else None
    targets = [str(node.target) for node in graphs.all_nodes(graph)]
    if any(target.startswith("streams.") for target in targets):
        return halves.op_by_op(graph.forward, "uses a stream or an event")
    refusal = "launches a Triton kernel"
    if inductor is not None:
        try:
            return Whole(graph, inputs, inductor)
        except CannotShip as reason:
            refusal += f" and {reason}"
    if any(target.startswith("triton_kernel_wrapper") for target in targets):
        return halves.op_by_op(graph.forward, refusal)
    return halves.split(graph, inputs, inductor)
