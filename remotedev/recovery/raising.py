"""What happens when a thread raises a late error, and when nobody does."""

import contextlib
import ctypes
import sys
import warnings
from types import FrameType

from .. import internals
from ..errors import RemoteError
from ..session import reports
from ..session.interrupts import uninterrupted
from ..session.session import Session
from ..session.waits import user_frame
from . import assignments
from .assignments import Assignment, Backward
from .journal import Notice, Step
from .undo import Undo

_SWALLOWING = ("logging", "loguru", "reprlib")  # They catch whatever formatting a value raises.


def recover(session: Session, ids: list[str] | None) -> None:
    """Before this thread raises the errors with these ids, or with None as it ends."""
    if ids and _will_be_swallowed():
        session.thread().owes_error = True
        return
    undos = {}
    # A failure spreads through copies, but should be raised once.
    for each in session.and_partners() if ids else [session]:
        with contextlib.suppress(RemoteError):
            damage = each.assess(ids)
            undos[each] = Undo(each, damage) if damage else None
    uninterrupted(_roll_back_all, undos, ids)
    if ids:
        with contextlib.suppress(RemoteError):
            session.alert_other_threads()
        if any(undo and undo.lost_good_writes for undo in undos.values()):
            _warn_of_skipped_writes()


def _will_be_swallowed() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _SWALLOWING or frame.f_code.co_name == "__del__":
            return True
        frame = frame.f_back
    return False


def _roll_back_all(undos: dict[Session, Undo | None], ids: list[str] | None) -> None:
    for session, undo in undos.items():
        try:
            if undo:
                with internals.NoTorchFunction():
                    _roll_back(undo)
        finally:
            if ids:
                session.acknowledge(ids)


def _roll_back(undo: Undo) -> None:
    thread = undo.session.thread()
    steps = [entry for entry in thread.unfinished if isinstance(entry, Step)]
    for step in steps:
        step.take_changes()
    entries = [entry for entry in thread.journal if entry.end > undo.position]
    entries += reversed(thread.unfinished)
    thread.owes_error = False
    try:
        if not all(_is_good_move(entry, undo) for entry in entries):
            _revert(entries, undo)
    finally:
        thread.journal.clear()
        thread.journal_size = 0
        for step in steps:
            step.begin()


def _is_good_move(entry: object, undo: Undo) -> bool:
    """`model.half()` changes no value, so it stands if it is all that happened."""
    return type(entry) is Assignment and entry.is_move and not undo.has_failed(entry.current())


def _revert(entries: list[object], undo: Undo) -> None:
    earliest: dict[tuple[int, str], Assignment] = {}
    for entry in reversed(entries):
        if isinstance(entry, Assignment):
            earliest[id(entry.place), entry.name] = entry
    # A tensor's own data goes back first, since that says how old it is.
    for assignment in sorted(earliest.values(), key=lambda each: each.name == "grad"):
        assignment.put_back(undo)
    for entry in reversed(entries):
        for change in entry.to_revert(undo) if isinstance(entry, Step) else ():
            undo.revert(*change)
    undo.carry_out()
    if any(isinstance(entry, Backward) for entry in entries):
        assignments.drop_new_gradients(undo)
    for entry in entries:
        if isinstance(entry, Notice):
            entry.tell(undo)


def _warn_of_skipped_writes() -> None:
    frame = user_frame()
    with contextlib.suppress(Warning):  # The error itself is about to be raised.
        warnings.warn_explicit(
            "in-place writes that were queued between a failed op and this line were skipped, as "
            "an exception at that op would have skipped them. To keep such writes, call "
            "dev.synchronize() inside the try block that may fail.",
            RuntimeWarning,
            frame.f_code.co_filename,
            frame.f_lineno,
            registry=frame.f_globals.setdefault("__warningregistry__", {}),
        )


def report_unraised(error: Exception, *, fails_program: bool) -> None:
    """For where it cannot be raised."""
    reports.show(
        "stderr", f"remotedev: an error was never raised: {type(error).__name__}: {error}\n"
    )
    if fails_program:
        # Python's own exit handlers cannot set the status. This runs once they all have.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
