"""The table of docs/libraries.md: one row for each program."""

import importlib.metadata
import math
import re

from .catalog import PROGRAMS
from .running import HERE

PAGE = HERE.parent.parent / "docs" / "libraries.md"
HEAD = (
    "| Library | Version | What the script does | One step | Waits | kB sent | kB received |\n"
    "|---|---|---|---|--:|--:|--:|\n"
)
_TABLE = re.compile(re.escape(HEAD) + r"((?:\|.*\n)*)")


def cells(program, cost):
    version = importlib.metadata.version(program.package)
    amounts = (f"{count / 1000:.{0 if count >= 10_000 else 1}f}" for count in cost[1:])
    return [program.library, version, program.does, program.step, str(cost.waits), *amounts]


def line(row):
    return f"| {' | '.join(row)} |"


def read():
    rows = (text[2:-2].split(" | ") for text in _TABLE.search(PAGE.read_text())[1].splitlines())
    return {row[0]: row for row in rows}


def agree(written, measured):
    """Bytes vary a little, since a clock decides where a batch ends and when a heartbeat comes."""
    if not written or written[:4] != measured[:4]:
        return False
    return all(
        math.isclose(float(old), float(new), rel_tol=relative, abs_tol=absolute)
        for old, new, relative, absolute in zip(
            written[4:], measured[4:], (0.1, 0.25, 0.25), (0, 2, 2), strict=True
        )
    )


def waits_no_more(written, measured):
    """All that CI asks, since neither its CPU nor its load can change this."""
    return bool(written) and written[:4] == measured[:4] and int(measured[4]) <= int(written[4])


def write(measured):
    """The rows of programs that did not run stay as they are."""
    rows = read() | {row[0]: row for row in measured}
    body = "".join(line(rows[each.library]) + "\n" for each in PROGRAMS if each.library in rows)
    PAGE.write_text(_TABLE.sub(lambda _: HEAD + body, PAGE.read_text()))
