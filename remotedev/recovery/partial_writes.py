"""Notices a call that makes a tensor and then fills it, as `one_hot` does.

If the filling fails, a local program never gets the tensor. Ours has it, and must not read it.
"""

from typing import Any

from .. import internals
from ..protocol.tensors import HANDLE_MASK
from ..session.session import Session
from ..session.waits import user_frame
from ..wire.messages import Invalidate

_REMEMBERED = 8
sites: dict[int, Any] = {}  # Where in the program the newest blank tensors were made.


def _site() -> Any:
    frame = user_frame()
    return frame.f_code, frame.f_lasti, internals.backward_pass()


def note(handle: int) -> None:
    sites[handle] = _site()
    for oldest in list(sites)[:-_REMEMBERED]:
        sites.pop(oldest, None)


def note_write(session: Session, address: int) -> None:
    if (site := sites.get(address & HANDLE_MASK)) and site == _site():
        session.submit(Invalidate(address & HANDLE_MASK))
