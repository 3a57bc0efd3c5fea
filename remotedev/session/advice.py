"""Warns, once, of a line whose round trips take a large share of a run."""

import time
import warnings

from .waits import user_frame

NOTICEABLE_SECONDS = 0.002  # A shorter round trip is not what makes a program slow.
_LEAST_WAITS, _LEAST_SECONDS, _LEAST_SHARE = 10, 2.0, 0.3

_lines: dict[tuple[str, int], tuple[float, int, float]] = {}  # Since when, how often, how long.
_has_warned = False


def note_round_trip(seconds: float) -> None:
    """`seconds` is the link's part of a wait. The device's part would be the same locally."""
    global _has_warned
    if _has_warned:
        return
    frame, now = user_frame(), time.monotonic()
    place = frame.f_code.co_filename, frame.f_lineno
    since, count, total = _lines.get(place, (now - seconds, 0, 0.0))
    _lines[place] = since, count, total = since, count + 1, total + seconds
    share = total / (now - since)
    if count >= _LEAST_WAITS and total >= _LEAST_SECONDS and share >= _LEAST_SHARE:
        _has_warned = True
        warnings.warn_explicit(
            f"{place[0]}:{place[1]} has waited for the link {count} times, which took {share:.0%} "
            "of the time since its first wait. Read values less often, log them with "
            "remotedev.fetch(), or run the loop on the worker with dev.run() or a RemoteModule. "
            "remotedev.waits() lists every line that waits.",
            UserWarning,
            *place,
            module="remotedev",
        )
