"""PageRank on a graph whose edges and ranks stay on the workers. Needs networkx, pandas, scipy.

Each worker owns a range of nodes and the edges into them. Repeated edges add up.
"""

import csv
import math

import devices
import networkx
import pandas
import torch

DAMPING = 0.85
COLUMNS = ["source", "target", "weight"]


def read_edges(path):
    as_text = {"dtype": str, "keep_default_na": False, "encoding": "utf-8-sig"}
    rows = pandas.read_csv(
        path, sep=None, engine="python", header=None, skipinitialspace=True, **as_text
    )
    rows = rows.fillna("").map(str.strip)
    rows = rows[(rows != "").any(axis=1)]
    if rows.shape[1] == 2:  # A graph with no weights.
        rows[2] = ["weight"] + ["1"] * (len(rows) - 1)
    heading = list(rows.iloc[0].str.lower())
    if any(heading.count(name) != 1 for name in COLUMNS) or len(rows) < 2:
        raise ValueError(f"expected a heading with {', '.join(COLUMNS)}, and then the edges")
    edges = rows.iloc[1:, [heading.index(name) for name in COLUMNS]].to_numpy().tolist()
    weights = pandas.to_numeric([edge[2] for edge in edges], errors="coerce").tolist()
    for edge, weight in zip(edges, weights, strict=True):
        if not (all(edge) and 0 <= weight < math.inf):
            raise ValueError(f"{edge} is not two names and a weight of zero or more, such as 0.5")
    return [(*edge[:2], weight) for edge, weight in zip(edges, weights, strict=True)]


def pagerank(edges, workers):
    names = list(dict.fromkeys(name for edge in edges for name in edge[:2]))
    numbers, count = {name: number for number, name in enumerate(names)}, len(names)
    sources, targets = torch.tensor([(numbers[a], numbers[b]) for a, b, _ in edges]).T
    weights = torch.tensor([edge[2] for edge in edges], dtype=torch.float64)
    outflow = torch.zeros(count, dtype=torch.float64).index_add_(0, sources, weights)
    shares = (weights / outflow[sources]).nan_to_num()

    parts, ranks = [], []
    for dev, nodes in zip(workers, torch.arange(count).chunk(len(workers)), strict=False):
        mine = (targets >= nodes[0]) & (targets <= nodes[-1])
        columns = sources[mine], targets[mine] - nodes[0], shares[mine], (outflow == 0).double()
        parts.append([column.to(dev) for column in columns])
        ranks.append(torch.full((len(nodes),), 1 / count, dtype=torch.float64, device=dev))

    for iteration in range(1, 1001):
        previous = ranks
        copies = [torch.cat([rank.to(own.device) for rank in previous]) for own in previous]
        ranks = []
        for (source, target, share, is_sink), every, own in zip(
            parts, copies, previous, strict=True
        ):
            inflow = torch.zeros_like(own).index_add_(0, target, every[source] * share)
            ranks.append(DAMPING * (inflow + every @ is_sink / count) + (1 - DAMPING) / count)
        if iteration % 10 == 0:  # The only wait.
            changes = [(new - old).abs().sum() for new, old in zip(ranks, previous, strict=True)]
            if sum(change.item() for change in changes) < 1e-10:
                break
    return dict(zip(names, torch.cat([rank.cpu() for rank in ranks]).tolist(), strict=True))


parser = devices.parser(__doc__, workers=2)
parser.add_argument("edge_list", nargs="?", help="a UTF-8 table: source, target, maybe weight")
options = parser.parse_args()
try:
    made = ((a, b, 1.0) for a, b in networkx.scale_free_graph(2000, seed=0).edges())
    edges = read_edges(options.edge_list) if options.edge_list else list(made)
except (OSError, ValueError, csv.Error) as error:
    raise SystemExit(f"cannot read {options.edge_list}: {error}") from None

ranks = pagerank(edges, devices.chosen(options))
for name in sorted(ranks, key=lambda name: -round(ranks[name], 9))[:5]:
    print(f"{name}\t{ranks[name]:.6f}")

graph = networkx.MultiDiGraph()
graph.add_weighted_edges_from(edges)
expected = networkx.pagerank(graph, DAMPING, max_iter=1000, tol=1e-13)
print("matches the local result:", all(abs(ranks[name] - expected[name]) < 1e-8 for name in ranks))
