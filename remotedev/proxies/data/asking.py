"""Calls the functions of `worker/data`. It needs only a session, so it opens no device."""

import pickle
import pkgutil
from typing import Any, NamedTuple

from ...links.bootstrap import WORKER_PACKAGE
from ...protocol.values import Decoder
from ...session import reports
from ...session.connection import Ticket
from ...session.session import Session
from ...wire.calls import CallAhead


class WorkerFunction(NamedTuple):
    """Pickles as the function itself, which the client does not import."""

    name: str  # Such as "mirrors:write".

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (f"{WORKER_PACKAGE}.worker.data.{self.name}",)


def start(session: Session, name: str, *args: Any) -> Ticket:
    """The arguments and the result are plain data."""
    session.check()
    arguments = pickle.dumps(((WorkerFunction(name), *args), {}), 5)
    ticket = session.request(CallAhead("cpu", "call", arguments))
    session.flush()
    return ticket


def finish(session: Session, ticket: Ticket) -> Any:
    reply = session.wait(ticket, counted=False).value
    if error := reply["raised"]:
        raise session.decoding(reports.rebuild_error, error)
    return session.decoding(Decoder(ticket.blob).decode, reply["value"])


def ask(session: Session, name: str, *args: Any) -> Any:
    return finish(session, start(session, name, *args))
