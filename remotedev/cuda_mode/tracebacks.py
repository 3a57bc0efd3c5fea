"""Shows an uncaught error as a script on a local GPU would: with none of remotedev's frames."""

import itertools
import os
from typing import Any

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep


def _trim(error: BaseException | None, seen: set[int]) -> None:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    links, link = [], error.__traceback__
    while link:
        links += [link] * (not link.tb_frame.f_code.co_filename.startswith(_OURS))
        link = link.tb_next
    for link, following in itertools.zip_longest(links, links[1:]):
        link.tb_next = following
    error.__traceback__ = links[0] if links else None
    for other in error.__cause__, error.__context__:
        _trim(other, seen)


def hide_our_frames(excepthook: Any) -> Any:
    def show(kind: Any, error: BaseException, _: Any) -> None:
        _trim(error, set())
        excepthook(kind, error, error.__traceback__)

    return show
