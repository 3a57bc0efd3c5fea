"""How a Triton kernel and its arguments are written down."""

from enum import Enum
from typing import Any, NamedTuple


class Tag(Enum):
    """What a pickle leaves to its reader. Each starts a tuple."""

    TENSOR = "tensor"  # The launch's next one.
    NUMBER = "number"  # Likewise.
    NAMED = "named"  # module, attribute
    NAMED_TUPLE = "named_tuple"  # name, fields
    MODULE = "module"  # name, members
    FUNCTION = "function"  # its place among the sources of this definition
    DEFINITION = "definition"  # its data


class Source(NamedTuple):
    """One jit function. A definition's data is a pickled list of these, with its kernel first."""

    kind: tuple[str, str]
    module: str
    qualified_name: str
    file: str
    line: int
    text: str
    annotations: dict[str, str]
    options: dict[str, Any]
    defaults: bytes
    scope: bytes


# The names of the last arguments, and then for each argument its tag or its pickle.
Form = tuple[tuple[str, ...], tuple[str | bytes, ...]]
