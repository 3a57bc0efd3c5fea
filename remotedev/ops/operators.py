"""What the generic path needs to know about an op, read from its schema."""

import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import internals
from ..native.base import TYPE
from ..protocol.internals import schema_of
from ..protocol.names import OpName, find_op
from . import tables

Predictor = Callable[[Sequence[Any], dict[str, Any]], Any]
ALL_GROUPS = ("matmul", "convolution", "attention")


@dataclass(eq=False)
class Operator:
    """An ATen op, or a function of the worker's own that travels the same way."""

    name: Any  # As in `Template.op`.
    op: Any = None
    base: str = ""  # An ATen op's name without namespace or overload.
    # The positions and names at which an int is data rather than a size or a mode.
    data_arguments: Container[int | str] = ()
    tensor_positions: frozenset[int] = frozenset()
    written: tuple[int | str, ...] = ()
    written_lists: tuple[int | str, ...] = ()  # Those of them whose versions the kernel counts.
    overwrites: bool = False
    calls_other_ops: bool = False  # Its kernel may, and autocast then applies to them.
    is_pointwise: bool = False  # And it writes to no argument.
    is_factory: bool = False  # It makes one tensor from none.
    mixes_into_self: bool = False  # It writes its first argument from other tensors.
    # For each result, the argument that it is, or None if it is new.
    returned: tuple[int | str | None, ...] | None = None
    always_waits: bool = False
    # Whether what the worker answered once holds for every call with the same signature.
    learnable: bool = False
    predictor: Predictor | None = None  # Returns None to have the worker asked.
    setting_groups: tuple[str, ...] = ()
    takes_host_tensors: bool = False
    crosses_devices: bool = False
    is_large: bool = False  # Worth a message of its own, so that the worker starts at once.

    @property
    def autocast(self) -> torch.dtype | None:
        """The dtype under which its kernel would run now."""
        is_on = self.calls_other_ops and torch.is_autocast_enabled(TYPE.name)
        return torch.get_autocast_dtype(TYPE.name) if is_on else None

    @property
    def is_out_variant(self) -> bool:
        return any(isinstance(key, str) for key in self.written)


def _is_written(argument: Any) -> bool:
    return bool(argument.alias_info and argument.alias_info.is_write)


def _holds(argument: Any, *kinds: str) -> bool:
    return any(kind in str(argument.type) for kind in kinds)


@functools.cache
def operator_named(name: str) -> Operator:
    op = find_op(name)
    schema = schema_of(op)
    is_aten = OpName.of(name).namespace == "aten"
    base = OpName.of(name).packet if is_aten else ""
    arguments = {
        argument.name if argument.kwarg_only else position: argument
        for position, argument in enumerate(schema.arguments)
    }
    undeclared = tables.UNDECLARED_WRITES.get(base, ())
    written = tuple(k for k, a in arguments.items() if _is_written(a) or a.name in undeclared)
    data = frozenset(key for key, a in arguments.items() if _holds(a, "Tensor", "number"))

    def argument_returned(result: Any) -> int | str | None:
        if not _is_written(result):
            return None
        aliases = result.alias_info.before_set
        declared = (key for key in written if _is_written(arguments[key]))
        return next(key for key in declared if arguments[key].alias_info.before_set == aliases)

    tensors = [key for key, a in arguments.items() if _holds(a, "Tensor")]
    returns_data = any(not _holds(result, "Tensor") for result in schema.returns)
    groups = (groups for pattern, groups in tables.SETTING_GROUPS if pattern.search(base))
    return Operator(
        name=name,
        op=op,
        base=base,
        data_arguments=() if base in tables.SHAPED_BY_NUMBERS else data,
        tensor_positions=frozenset(key for key in tensors if isinstance(key, int)),
        written=written,
        written_lists=tuple(
            key
            for key in written
            if _holds(arguments[key], "List") and tables.BUMPING_VERSIONS.match(base)
        ),
        calls_other_ops=is_aten
        and bool(tensors)
        and not returns_data
        and not internals.has_kernel(name, "CompositeExplicitAutogradNonFunctional"),
        is_pointwise=torch.Tag.pointwise in op.tags and not written and is_aten,
        is_factory=not tensors and "device" in arguments,
        mixes_into_self=written == (0,) and tensors[1:] != [] and not _holds(arguments[0], "List"),
        overwrites=base in tables.OVERWRITING or (is_aten and _only_fills_outputs(written)),
        returned=tuple(map(argument_returned, schema.returns)),
        always_waits=base in tables.ALWAYS_WAIT
        or base.startswith(("quantize_", "_make_per_"))
        or (returns_data and base not in tables.OPAQUE_OUTPUTS)
        or any(r.alias_info and not r.alias_info.is_write for r in schema.returns),
        learnable=is_aten and torch.Tag.dynamic_output_shape not in op.tags,
        setting_groups=next(groups, ()) if is_aten else ALL_GROUPS,
        takes_host_tensors=not is_aten or bool(tables.TAKING_HOST_TENSORS.match(base)),
        crosses_devices=base == "copy_",
    )


def _only_fills_outputs(written: tuple[int | str, ...]) -> bool:
    return bool(written) and all(
        key not in ("grad_scale", "found_inf") and isinstance(key, str) for key in written
    )
