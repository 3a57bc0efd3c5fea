"""Sends and receives. A note goes first, on Gloo, with the size or the sender's error.

NCCL holds a GPU until both ends have launched. So there the receiver answers the note, and only
then does either launch.
"""

import itertools
import time
from collections import deque
from typing import Any

import torch
from torch import Tensor

from ...wire.messages import ErrorReport
from .member import Member, Refused, as_bytes, note, read_note

_MOST_UNSENT_BYTES = 256 << 20
_ANSWER_TAG = 2**31 - 1


class Outbox:
    """A send does not wait for the receiver, so two ranks may send to each other first."""

    def __init__(self) -> None:
        self._unsent: deque[tuple[Any, int]] = deque()
        self._unanswered: dict[int, Any] = {}
        self._numbers = itertools.count()

    def send(
        self, member: Member, data: Tensor | None, error: ErrorReport | None, peer: int, tag: int
    ) -> None:
        """`data` is a copy that nothing else writes."""
        member.require_peers([peer])
        copy = as_bytes(data) if data is not None else torch.empty(0)
        number, nbytes = next(self._numbers), len(copy)
        works = [member.gloo.send([note([member.report(error), nbytes, number])], peer, tag)]
        if member.nccl:
            self._unanswered[number] = works[0], copy, member.nccl.mark()
            job = member.aside(peer, lambda: self._serve_answer(member, peer))
        else:
            works += [member.gloo.send([copy], peer, tag)] if nbytes else []
            job = member.aside(peer, lambda: [work.wait() for work in works])
        self._unsent.append((job, nbytes))
        self.flush(member, _MOST_UNSENT_BYTES)

    def _serve_answer(self, member: Member, peer: int) -> None:
        """Tags let the receiver take them in any order, so it says which it wants."""
        member.gloo.recv([answer := torch.zeros(2, dtype=torch.int64)], peer, _ANSWER_TAG).wait()
        number, is_wanted = answer.tolist()
        noting, data, ready = self._unanswered.pop(number)
        noting.wait()
        if is_wanted:
            end = member.nccl.launch(lambda e: e.send([data], 1, 0), ready, (member.rank, peer))
            while not end.query():
                time.sleep(0.0005)

    def flush(self, member: Member, allowed_bytes: int = -1) -> None:
        unsent = self._unsent
        while unsent and (
            unsent[0][0].done() or sum(n for _, n in list(unsent)[:-1]) > allowed_bytes
        ):
            member.result(unsent.popleft()[0], range(member.size))


def receive(member: Member, result: Tensor | None, peer: int, tag: int) -> Any:
    """With no `result`, the message is dropped. Returns the event that ends NCCL's work."""
    ready = member.nccl and member.nccl.mark()

    def job() -> Any:
        member.gloo.recv([heard := note(None)], peer, tag).wait()
        error, nbytes, number = read_note(heard)
        into = as_bytes(result) if result is not None and 0 < nbytes == result.nbytes else None
        end = None
        if member.nccl:
            member.gloo.send([torch.tensor([number, into is not None])], peer, _ANSWER_TAG).wait()
            if into is not None:
                end = member.nccl.launch(lambda e: e.recv([into], 0, 0), ready, (peer, member.rank))
        elif nbytes:
            into = torch.empty(nbytes, dtype=torch.uint8) if into is None else into
            member.gloo.recv([into], peer, tag).wait()
        return error, nbytes, end

    member.require_peers([peer])
    error, nbytes, end = member.result(member.aside("receiving", job), [peer])
    if error:
        raise Refused(error)
    if result is not None and nbytes != result.nbytes:
        raise RuntimeError(
            f"rank {peer} sent {nbytes} bytes, and the tensor given to recv "
            f"holds {result.nbytes}. Use the same shape and dtype on both."
        )
    return end
