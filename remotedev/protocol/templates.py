"""A template is an op with all that stays the same from call to call."""

from enum import IntEnum
from typing import Any, NamedTuple

import torch

from .tensors import TensorMeta


class Slot(IntEnum):
    """How a template gets one argument. A slot is `(kind, detail)`."""

    CONSTANT = 0  # detail: the value
    VALUE = 1  # the call's next value
    TENSOR = 2  # detail: a TensorMeta; the next value is an address
    HOST_TENSOR = 3  # detail: (dtype, shape); the next value is the bytes of a CPU tensor
    LIST = 4  # detail: slots
    PARTS = 5  # detail: (SparseSpec, slots); a sparse or nested tensor
    OBJECT = 6  # the next value is the handle of something that is not a tensor


class Template(NamedTuple):
    op: Any  # "namespace::name.overload", the name of a worker function, or an object's handle
    device: str
    args: list[tuple[int, Any]]
    kwargs: dict[str, tuple[int, Any]]
    written: list[int | str]  # The positions or names of the arguments that it changes.
    overwrites: bool  # Whether it ignores what they held.
    autocast: torch.dtype | None  # For the ops that its kernel calls.
    # (position among the flattened results, meta, opaque). None: describe them in a reply.
    outputs: list[tuple[int, TensorMeta, bool]] | None
