"""Draws the ratios as bars."""


def draw(rows, path):
    import matplotlib.pyplot as plt

    rows = [row for row in rows if row.baseline == "local"][::-1]
    figure, axes = plt.subplots(figsize=(8, 0.55 * len(rows) + 1.2), layout="constrained")
    for index, (column, colour) in enumerate({"spawn": "#2a6fb0", "plain RPC": "#b8b8b8"}.items()):
        shown = [(n, row.ratios[column]) for n, row in enumerate(rows) if column in row.ratios]
        label = "remotedev, spawned worker" if column == "spawn" else "plain torch.distributed.rpc"
        places = [n + 0.2 - 0.4 * index for n, _ in shown]
        bars = axes.barh(places, [ratio for _, ratio in shown], 0.38, color=colour, label=label)
        axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.set_yticks(range(len(rows)), [row.name for row in rows])
    axes.set(
        xscale="log", xlim=(0.5, 500), xlabel="time over local time (log scale; lower is better)"
    )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.legend(loc="lower right", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
