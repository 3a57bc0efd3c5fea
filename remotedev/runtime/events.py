"""Events, recorded on the worker. Torch's C++ holds each as a token tensor."""

from typing import Any, NamedTuple

import torch

from .. import internals
from ..native.base import sample_of
from ..session.connection import Ticket
from ..tensors import targets
from ..tensors.targets import Target
from ..wire.messages import QueryEvent, RecordEvent


class _Event(NamedTuple):
    target: Target
    ticket: Ticket | None  # Its reply says that the worker has got that far, and when.


def token_for(value: Any) -> torch.Tensor:
    token = sample_of(torch.uint8)
    vars(token)["value"] = value
    return token


def record_event(index: int, is_timed: bool) -> torch.Tensor:
    target = targets.resolve(index)
    if internals.backward_pass() != -1 and not is_timed:  # Autograd's own, which nothing reads.
        return token_for(_Event(target, None))
    ticket = target.session.request(RecordEvent(str(target.device)))
    target.session.throttle()
    return token_for(_Event(target, ticket))


def _ask(event: _Event, question: Any, other: Ticket | None = None) -> Any:
    assert event.ticket
    request = QueryEvent(event.ticket.handle, question, other.handle if other else None)
    return event.target.session.ask(request)


def query_event(token: torch.Tensor) -> bool:
    target, ticket = event = vars(token)["value"]
    if ticket is None:
        ticket = target.session.request(RecordEvent(str(target.device)))
        event = vars(token)["value"] = _Event(target, ticket)
    if not target.session.has_replied(ticket):
        return False
    return target.device.type == "cpu" or bool(_ask(event, "query"))


def synchronize_event(token: torch.Tensor) -> None:
    event: _Event = vars(token)["value"]
    target, ticket = event
    if ticket is None:
        return target.session.synchronize()
    if target.device.type != "cpu":
        return _ask(event, "synchronize")  # type: ignore[no-any-return]
    _, has_error = target.session.answer(ticket)
    if has_error:  # It may have been raised since, so the worker has the last word.
        target.session.synchronize()


def milliseconds_between(start: torch.Tensor, end: torch.Tensor) -> float:
    first, last = vars(start)["value"], vars(end)["value"]
    if first.target is not last.target:
        raise RuntimeError("both events must be recorded on the same device of the same worker")
    synchronize_event(end)
    if first.target.device.type != "cpu":
        return float(_ask(first, "elapsed_time", last.ticket))
    session = first.target.session
    return float(1000 * (session.answer(last.ticket)[0] - session.answer(first.ticket)[0]))


_probes: dict[int, tuple[Any, torch.Tensor]] = {}  # By device index.


def is_idle(index: int) -> bool:
    """Asking again uses the same event, unless more work has been queued."""
    target = targets.resolve(index)
    work = target, target.session.stats()["ops"]
    if _probes.get(index, (None,))[0] != work:
        _probes[index] = work, record_event(index, True)
    if not target.session.has_unconfirmed_work:  # The answer is then only a round trip away.
        target.session.answer(vars(_probes[index][1])["value"].ticket)
    return query_event(_probes[index][1])
