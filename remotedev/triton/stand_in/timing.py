"""`triton.testing`. Its reports are printed, and not drawn."""

import statistics
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch


def do_bench(
    fn: Callable[[], Any],
    warmup: float = 25,
    rep: float = 100,
    grad_to_none: Sequence[torch.Tensor] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """Milliseconds on the device, for about `rep` of them in all."""

    def timed(count: int) -> list[float]:
        pairs = [[torch.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        for start, end in pairs:
            for tensor in grad_to_none or ():
                tensor.grad = None
            start.record()
            fn()
            end.record()
        torch.accelerator.synchronize()
        return [start.elapsed_time(end) for start, end in pairs]

    times = sorted(timed(max(1, min(100, int(rep / max(min(timed(3)), 1e-3))))))
    if quantiles:
        found = [times[min(int(each * len(times)), len(times) - 1)] for each in quantiles]
        return found if len(found) > 1 else found[0]
    summaries: Any = {"min": min, "max": max, "all": list, **vars(statistics)}
    return summaries[return_mode](times)


class Benchmark(SimpleNamespace):
    pass


def perf_report(benchmarks: Any) -> Callable[[Any], Any]:
    def run(measure: Any, **given: Any) -> None:
        shown = "show_plots", "print_data", "save_path", "return_df"
        more = {name: value for name, value in given.items() if name not in shown}
        for each in benchmarks if isinstance(benchmarks, list) else [benchmarks]:
            print(f"{each.plot_name}:")
            print(*each.x_names, *each.line_names, sep="\t")
            for x in each.x_vals:
                xs = x if isinstance(x, (list, tuple)) else [x] * len(each.x_names)
                named = dict(zip(each.x_names, xs, strict=True)) | each.args | more
                found = (measure(**named, **{each.line_arg: line}) for line in each.line_vals)
                print(*xs, *(y[0] if isinstance(y, (list, tuple)) else y for y in found), sep="\t")

    return lambda measure: SimpleNamespace(run=lambda **given: run(measure, **given))
