"""One rank of a group, as its client sees it. Collectives are queued like any op."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..protocol.tensors import meta_of
from ..session.connection import Ticket
from ..tensors.storage import address_of, owner_of
from ..tensors.targets import Target
from ..wire.messages import Collective

_numbers = itertools.count(1)


class Rank:
    def __init__(self, target: Target, ticket: Ticket) -> None:
        self.target, self.handle = target, ticket.handle
        self._ticket = ticket  # The worker leaves the group when this dies.

    def command(
        self,
        name: str,
        source: Tensor | None = None,
        result: Tensor | None = None,
        *,
        is_fresh: bool = False,
        parts: Sequence[Tensor] = (),
        overlaps: bool = False,
        posted_at: int | None = None,
        **details: Any,
    ) -> Collective:
        """The tensors are dense, and on this member's device."""
        self.target.session.refuse_in_capture("a collective")
        places: list[Any] = []
        for tensor in source, result, *parts:
            if tensor is not None:
                owner_of(tensor).session.check()
            places.append(None if tensor is None else (address_of(tensor), meta_of(tensor)))
        number = next(_numbers) if overlaps else 0
        source_place, result_place, *rest = places
        return Collective(
            self.handle,
            name,
            source_place,
            result_place,
            is_fresh,
            details,
            rest,
            number,
            posted_at,
        )

    def run(self, *arguments: Any, **details: Any) -> int:
        """Returns the number by which to wait for it, or 0 if there is no need."""
        session = self.target.session
        session.submit(command := self.command(*arguments, **details))
        session.flush()  # The other ranks may be waiting.
        session.throttle()
        return command.number
