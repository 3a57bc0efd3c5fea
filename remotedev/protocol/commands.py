"""The commands in a batch.

A batch is a pickled list, and each item is one of:

    handle                     free whatever has this handle
    (template, *values)        run a template; it ends with its outputs' handles, or with a ticket
    (name, *arguments)         run the worker's handler of that name
    [name, *arguments]         the same, for bookkeeping that is not counted as an op

The client picks every handle. The worker's copy of this package has another name, so the
records below cross as plain tuples.
"""

from enum import IntEnum
from typing import Any, NamedTuple

from .tensors import Layout

# The client waits once this much is unconfirmed. The worker confirms every eighth of it.
WINDOW_COMMANDS = 8192
WINDOW_BYTES = 32 << 20


class Slot(IntEnum):
    """How a template gets one argument. A slot is `(kind, detail)`."""

    CONSTANT = 0  # detail: the value
    VALUE = 1  # the call's next value
    TENSOR = 2  # detail: a Layout; the next value is an address
    HOST_TENSOR = 3  # detail: (dtype, shape); the next value is the bytes of a CPU tensor
    LIST = 4  # detail: slots
    PARTS = 5  # detail: (Form, slots); a sparse or nested tensor
    OBJECT = 6  # the next value is the handle of something that is not a tensor


class Template(NamedTuple):
    """An op with everything that stays the same from call to call."""

    op: Any  # "namespace::name.overload", the name of a worker function, or an object's handle
    device: str
    args: list[tuple[int, Any]]
    kwargs: dict[str, tuple[int, Any]]
    written: list[int | str]  # The positions or names of the arguments that it changes.
    overwrites: bool  # Whether it ignores what they held.
    # (position among the flattened results, layout, opaque). None: describe them in a reply.
    outputs: list[tuple[int, Layout, bool]] | None


class Call(NamedTuple):
    """A Python call. Its pickles refer to `attachments` by position."""

    device: str
    function: int | str  # The handle of a pickle, or the name of a worker function.
    arguments: bytes
    attachments: list[tuple[Any, ...]]
    grad_enabled: bool
    inference: bool
    autocast: Any  # A dtype, or None.
    watch_arguments: bool  # Whether to report changes to arguments that went by value.
    keep_result: bool  # Whether the result stays on the worker, whatever it is.


class GradRole(IntEnum):
    NONE = 0
    LEAF = 1
    INTERIOR = 2
