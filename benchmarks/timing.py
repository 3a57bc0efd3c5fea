"""Times the runs of one workload in turns, and prints them as ratios."""

import statistics
import time
from dataclasses import dataclass, field

import numpy
import torch

from remotedev.tensors import targets
from remotedev.wire.messages import BuildCore

CORELESS = "worker with no core"


@dataclass
class Row:
    name: str
    baseline: str
    makers: dict  # The baseline's comes first.
    is_in_step: bool = False  # With another process, so that both must take as many rounds.
    seconds: float = 0.0
    ratios: dict = field(default_factory=dict)
    spreads: dict = field(default_factory=dict)  # Half of the interquartile range.


def measure(row, rounds):
    torch.compiler.reset()
    runs = {name: make() for name, make in row.makers.items()}
    times = {name: [] for name in runs}
    base = times[row.baseline]
    # The first round warms up. Short workloads get more rounds, since one is easily disturbed.
    most = rounds if row.is_in_step else 6 * rounds
    while len(base) <= rounds or (sum(base[1:]) < 0.3 * rounds and len(base) <= most):
        results = {}
        for name, run in runs.items():
            time.sleep(0.05)  # The last runner's clean-up is not this one's cost.
            start = time.perf_counter()
            results[name] = run()
            times[name].append(time.perf_counter() - start)
            getattr(run, "clean_up", bool)()
        for name, result in results.items():
            message = f"{row.name}: {name} disagrees"
            torch.testing.assert_close(
                result, results[row.baseline], rtol=2e-2, atol=1e-3, msg=message
            )
    base = times.pop(row.baseline)[1:]
    row.seconds = statistics.median(base)
    # Each run is set against the baseline's run of the same round, as the machine's speed drifts.
    for name, seconds in times.items():
        ratios = [a / b for a, b in zip(seconds[1:], base, strict=True)]
        low, row.ratios[name], high = numpy.percentile(ratios, [25, 50, 75])
        row.spreads[name] = (high - low) / 2


def build_core(dev):
    """Or else the worker would build it while it is being timed."""
    return targets.resolve(dev).session.ask(BuildCore())


def on_its_worker(dev, program, *args, **kwargs):
    """The program as a local one on the device's own machine, with one call around each run."""
    return dev.create(lambda on: program(*args, device=on, **kwargs), dev)


def table(rows, columns, rounds):
    print("| Workload | Baseline | " + " | ".join(columns) + " |")
    print("|---" * (len(columns) + 2) + "|")
    for row in rows:
        measure(row, rounds)
        cells = [
            f"{row.ratios[name]:.2f} ±{row.spreads[name]:.2f}" if name in row.ratios else ""
            for name in columns
        ]
        baseline = f"{row.baseline}, {row.seconds * 1000:.1f} ms"
        print(f"| {row.name} | {baseline} | {' | '.join(cells)} |", flush=True)
