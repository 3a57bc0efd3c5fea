"""One rank of a group, as its client sees it. Collectives are queued like any op."""

from typing import Any

from torch import Tensor

from ..protocol.tensors import meta_of
from ..session.connection import Ticket
from ..tensors.storage import address_of, owner_of
from ..tensors.targets import Target
from ..wire.messages import Collective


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
        **details: Any,
    ) -> Collective:
        """The tensors are dense, and on this member's device."""
        self.target.session.refuse_in_capture("a collective")
        places = []
        for tensor in source, result:
            if tensor is not None:
                owner_of(tensor).session.check()
            places.append(None if tensor is None else (address_of(tensor), meta_of(tensor)))
        return Collective(self.handle, name, places[0], places[1], is_fresh, details)

    def run(self, *arguments: Any, **details: Any) -> None:
        session = self.target.session
        session.submit(self.command(*arguments, **details))
        session.flush()  # The other ranks may be waiting.
        session.throttle()
