"""`remotedev cache`: shows and clears what we store on a machine."""

from typing import Any

from ...connecting import workers
from ...connecting.options import target_from_words
from . import asking


def _readable(nbytes: int) -> str:
    power = min((len(str(nbytes)) - 1) // 3, 4)
    return f"{nbytes / 1000**power:.{1 if power else 0}f} {['B', 'kB', 'MB', 'GB', 'TB'][power]}"


def report(target: list[str], options: dict[str, Any], clears: bool) -> None:
    weights = options.pop("cache", None) or ""
    with workers.connect("cache", target_from_words(target), cache=False, **options) as worker:
        [session] = [each for each in workers.open_sessions() if each.name == worker.name]
        stored = asking.ask(session, "storage:survey", weights, clears)
    for what, path, nbytes, is_in_use in stored:
        note = f"  ({'kept, as it is ' * clears}in use)" * is_in_use
        print(f"{_readable(nbytes):>9}  {what}  in {path}{note}")
    total = sum(nbytes for *_, nbytes, is_in_use in stored if not (clears and is_in_use))
    print(f"{_readable(total):>9}  {'cleared' if clears else 'in all'}")
