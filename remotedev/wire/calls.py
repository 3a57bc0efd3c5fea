"""The messages of a Python call on a worker."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from .messages import ErrorReport, Request, Results

# What comes back: the value, a proxy of it whatever it is, a proxy only if it is a module, or at
# once a job that will have it.
Result = Literal["value", "proxy", "mirror", "job"]


class KeptGraph(TypedDict):
    token: int
    inputs: list[int]
    frozen: list[int]  # The parameters among the other inputs.
    outputs: list[Any]
    masks: list[str] | None


class Changes(TypedDict):
    """What a call did to the objects that went by value."""

    made: list[Any]  # New containers, as [kind, detail]. Edits fill them.
    edits: list[Any]  # Each is [object, kind, *details].
    lost: list[str]  # Changes that cannot be brought back, in words.


class CallResults(Results):
    """Numbers are positions among the call's attachments."""

    changes: Changes | None
    streams: Any  # The new states of the global random streams that it drew from.
    raised: ErrorReport | None  # Its exception, if it changed something first.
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
    attachments: list[tuple[Any, ...]] = field(default_factory=list)
    # Handle, new state and gradients.
    mirrors: list[tuple[int, Any, dict[int, Any]]] = field(default_factory=list)
    grad_enabled: bool = False
    inference: bool = False
    autocast: Any = None  # A dtype, or None.
    watch: bool = False  # Whether to report changes to what went by value.
    result: Result = "value"
    streams: dict[str, bytes] = field(default_factory=dict)  # Pickled states, by module.
    # What has hooks that only the client can run: tensors by position, and (mirror, node) pairs.
    hooked: list[Any] = field(default_factory=list)


@dataclass
class CallAhead(Call):
    """One that reads no tensor, and whose reply may not be looked at for a while."""

    ignores_errors = True
