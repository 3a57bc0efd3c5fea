"""Operators by name: "namespace::packet.overload"."""

from typing import Any, NamedTuple

import torch

ANY_OVERLOAD = "*"


class OpName(NamedTuple):
    namespace: str
    packet: str
    overload: str

    @classmethod
    def of(cls, name: str) -> "OpName":
        """A name with no namespace is ATen's."""
        namespace, _, rest = name.rpartition("::")
        packet, _, overload = rest.partition(".")
        return cls(namespace or "aten", packet, overload)


def find_op(name: str) -> Any:
    namespace, packet, overload = OpName.of(name)
    found = getattr(getattr(torch.ops, namespace), packet)
    return found if overload == ANY_OVERLOAD else getattr(found, overload or "default")
