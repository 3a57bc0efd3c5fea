"""The report, in Markdown that also reads well in a terminal."""

import textwrap
from collections import Counter

from .processes import MODES
from .runner import FAILED, NO_REFERENCE, NOT_RUN, PASSED

_MOST_DETAILS = 20
_VERDICTS = {
    0: "Everything ran, and nothing differed.",
    1: "FAILED: remotedev differed from native torch, or gave no result.",
    2: "Incomplete: nothing differed, but some checks were not run.",
}


def exit_status(run):
    statuses = {each.status for each in run.outcomes}
    if FAILED in statuses:
        return 1
    compared = {each.check for each in run.outcomes if each.status == PASSED}
    return 2 if NOT_RUN in statuses or len(compared) < len(run.checks) else 0


def render(run, seconds):
    parts = ["# remotedev against native torch", _VERDICTS[exit_status(run)]]
    if machine := run.machine:
        parts += [f"{machine['device']}, with {machine['versions']}. It took {seconds:.0f} s."]
        if machine["is_null"]:
            parts += [
                "**A null GPU computes nothing, so no value was compared:** only dtypes, shapes, "
                "strides and errors. The times are the host's alone."
            ]
        elif machine["device"] == "CPU":
            parts += ["Values were compared on a CPU, so this says nothing about a GPU."]
    parts += [_summary(run, has_values=machine and not machine["is_null"]), *_timings(run)]
    for status, title in (FAILED, "Failed"), (NOT_RUN, "Not run"), (NO_REFERENCE, "No reference"):
        if outcomes := [each for each in run.outcomes if each.status == status]:
            parts += [f"## {title}", _details(outcomes)]
    return "\n\n".join(parts) + "\n"


def _table(*rows):
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = rows[0], ["-" * width for width in widths], *rows[1:]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _summary(run, has_values):
    def cell(check, mode):
        outcomes = [x for x in run.outcomes if (x.check, x.mode) == (check.name, mode)]
        counts = Counter(each.status for each in outcomes)
        words = {status: f"{number} {status}" for status, number in counts.items()}
        if PASSED in words and check.is_timing:
            words[PASSED] = f"{counts[PASSED]} timed"
        elif PASSED in words and has_values:
            words[PASSED] += f" ({sum(each.is_identical for each in outcomes)} exactly)"
        return ", ".join(words.values())

    rows = [[check.name, *(cell(check, mode) for mode in MODES)] for check in run.checks]
    return _table(["Check", *MODES], *rows)


def _timings(run):
    rows = {}
    for each in run.outcomes:
        if each.seconds:
            native, ours = each.seconds
            row = rows.setdefault(each.case or each.check, {"native": f"{native * 1e3:.2f} ms"})
            row[each.mode] = f"{ours * 1e3:.2f} ms ({ours / native:.2f}x)"
    columns = "native", *MODES
    cells = [[name, *(row.get(column, "") for column in columns)] for name, row in rows.items()]
    return ["## Time of a step", _table(["Step", *columns], *cells)] if rows else []


def _details(outcomes):
    """Cases with one cause share an entry. Every failure is named, though not all are explained."""
    groups = {}
    for each in outcomes:
        groups.setdefault((each.check, each.detail.strip()), []).append(each)
    entries = []
    for number, ((check, detail), group) in enumerate(groups.items()):
        cases = list(dict.fromkeys(each.case for each in group if each.case))
        named = "; ".join(cases[:8]) + f"; and {len(cases) - 8} more" * (len(cases) > 8)
        modes = " and ".join(dict.fromkeys(each.mode for each in group))
        first, _, rest = detail.partition("\n")
        entries.append(f"- {check}{f' ({named})' * bool(cases)}, with {modes}: {first}")
        if rest and number < _MOST_DETAILS:
            entries.append(textwrap.indent(f"```\n{rest}\n```", "  "))
    return "\n".join(entries)
