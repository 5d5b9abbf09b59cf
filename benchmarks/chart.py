"""A bar chart of each contestant's speed as a share of the limit. It needs matplotlib."""

import importlib

from bench import Figures


def draw(races: list[Figures], path: str) -> None:
    figure = importlib.import_module("matplotlib.figure").Figure((8, 3.2), layout="constrained")
    workloads = list(dict.fromkeys(row["workload"] for row in races))
    engines = list(dict.fromkeys(row["engine"] for row in races))
    axes = figure.subplots()
    width = 0.8 / len(engines)
    for i, engine in enumerate(engines):
        rows = [row for row in races if row["engine"] == engine]
        places = [workloads.index(row["workload"]) + (i + 0.5) * width - 0.4 for row in rows]
        axes.bar(places, [100 * row["share_of_limit"] for row in rows], width, label=engine)
    axes.axhline(100, color="black", linestyle="dashed", label="the limit")
    axes.set_xticks(range(len(workloads)), workloads)
    axes.set_ylabel("speed, % of the limit")
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=100)
