"""The messages of a Python call on a worker."""

from dataclasses import dataclass
from typing import Any, TypedDict

from .messages import Request, Results


class KeptGraph(TypedDict):
    token: int
    inputs: list[int]
    outputs: list[Any]
    masks: list[str] | None


class CallResults(Results):
    """Numbers are positions among the call's attachments."""

    changed: list[int | str]  # The arguments that went by value, and were changed in place.
    written: list[int]
    gradients: list[Any]
    requires_grad: list[Any]
    modules: list[Any]
    graph: KeptGraph | None
    cut_off: list[int]


@dataclass
class Call(Request[CallResults]):
    """A Python call. Its pickles refer to `attachments` by position."""

    is_op = True
    device: str
    function: int | str  # The handle of a pickle, or the name of a worker function.
    arguments: bytes
    attachments: list[tuple[Any, ...]]
    mirrors: list[tuple[int, Any, dict[int, Any]]]  # Handle, new state and gradients.
    grad_enabled: bool
    inference: bool
    autocast: Any  # A dtype, or None.
    watch_arguments: bool  # Whether to report changes to arguments that went by value.
    keep_result: bool  # Whether the result stays on the worker, whatever it is.


@dataclass
class CallAhead(Call):
    """One that reads no tensor, and whose reply may not be looked at for a while."""

    ignores_errors = True
