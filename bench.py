"""nanoserve's benchmark: speed against peers and this machine's limit, and what the engine costs.

    python bench.py                              the four CPU workloads
    python bench.py latency --peer openvino      race a peer on the same token ids
    python bench.py full --shape qwen3-0.6b      random weights in a model's shape, offline
    python bench.py startup memory host          the costs, against their targets
    python bench.py policies perplexity          what lossy settings save, and lose
    python bench.py serving http stall           the server, through HTTP
    python bench.py soak                         long runs and huge prompts, on a tiny model

Each contestant runs in a process of its own, is warmed up, and takes turns with the others, so that
noise falls on all alike; on a GPU, whose memory they cannot share, they run one after another.
Figures are those of the run with the median time.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.chart import draw
from benchmarks.contestants import Contestant, serve_turns
from benchmarks.costs import (
    host_costs,
    memory_costs,
    perplexity_costs,
    policy_costs,
    scheduler_costs,
    startup_costs,
)
from benchmarks.limit import limit_seconds, measure_machine, model_shape
from benchmarks.race import contestants, race
from benchmarks.serving import http_costs, serving, stall_costs
from benchmarks.workloads import CHATS, MODEL, SHAPES, WORKLOADS, Figures, make_work


def soak_costs(who: Contestant, repeats: int) -> list[Figures]:
    from benchmarks import soak

    return soak.soak_costs(who, repeats)


COSTS = {
    "startup": startup_costs,
    "memory": memory_costs,
    "scheduler": scheduler_costs,
    "host": host_costs,
    "perplexity": perplexity_costs,
    "policies": policy_costs,
    "http": http_costs,
    "stall": stall_costs,
    "soak": soak_costs,
}


RACE_COLUMNS = {
    "workload": ("workload", "{}"),
    "engine": ("engine", "{}"),
    "seconds": ("seconds", "{:.2f}"),
    "tokens_per_s": ("out tok/s", "{:.1f}"),
    "first_token_ms": ("first token ms", "{:.0f}"),
    "gap_mean_ms": ("gap mean ms", "{:.1f}"),
    "gap_p50_ms": ("gap p50 ms", "{:.1f}"),
    "gap_p99_ms": ("gap p99 ms", "{:.1f}"),
    "peak_mb": ("peak host MB", "{:.0f}"),
    "acceptance": ("accepted", "{:.0%}"),
    "share_of_limit": ("of limit", "{:.0%}"),
    "our_speedup": ("our speed-up", "{:.2f}x"),
}
SERVING_COLUMNS = {
    "workload": ("workload", "{}"),
    "rate": ("requests/s", "{:g}"),
    "seconds": ("seconds", "{:.2f}"),
    "tokens_per_s": ("out tok/s", "{:.1f}"),
    "first_token_ms": ("first token p50 ms", "{:.0f}"),
    "first_token_p99_ms": ("first token p99 ms", "{:.0f}"),
    "gap_p50_ms": ("gap p50 ms", "{:.1f}"),
    "gap_p99_ms": ("gap p99 ms", "{:.1f}"),
}
COST_COLUMNS = {
    "cost": ("cost", "{}"),
    "measured": ("measured", "{:.3f}"),
    "target": ("target", "{:g}"),
    "met": ("met", "{}"),
}


def print_table(rows: list[Figures], columns: dict[str, tuple[str, str]]) -> None:
    cells = [[title for title, _ in columns.values()]]
    for row in rows:
        cells.append(
            [
                form.format(row[key]) if row.get(key) is not None else ""
                for key, (_, form) in columns.items()
            ]
        )
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in [[], *cells] if rows else []:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def parse_arguments() -> argparse.Namespace:
    known = [*WORKLOADS, "full", *CHATS, "serving", *COSTS]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--shape", choices=SHAPES, help="use random weights of this shape instead")
    parser.add_argument("--options", type=json.loads, default={}, help="Engine keywords, as JSON")
    parser.add_argument("--speculate", metavar="MODEL", help="race a draft model, or ngram, too")
    parser.add_argument("--int8", action="store_true", help="race int8 weights too")
    parser.add_argument("--peer", action="append", default=[], choices=["transformers", "openvino"])
    parser.add_argument("--peer-python", help="an interpreter that has the peer installed")
    parser.add_argument("--rate", type=float, default=1, help="requests a second, for serving")
    parser.add_argument("--repeats", type=int, default=3)
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--chart", metavar="FILE", help="draw the races; needs matplotlib")
    output.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"unknown name {unknown[0]!r}; choose from {', '.join(known)}")
    if args.shape and "openvino" in args.peer:
        parser.error("--peer openvino needs real weights, not --shape")
    if args.repeats < 1 or not isinstance(args.options, dict):
        parser.error("--repeats must be at least 1, and --options a JSON object")
    if not args.rate > 0:
        parser.error("--rate must be above 0")
    return args


def measure(ours: Contestant, args: argparse.Namespace) -> Figures:
    machine: Figures = {}
    races, served, costs = [], [], []
    for name in args.names or WORKLOADS:
        print(f"Running {name}", file=sys.stderr)
        if name in COSTS:
            costs += COSTS[name](ours, args.repeats)
        elif name == "serving":
            served.append(serving(ours, args.repeats, args.rate))
        else:
            machine = measure_machine(ours, machine)
            races += race(contestants(ours, name, args), name, args.repeats)
    for row in races:
        work = make_work(row["workload"], model=ours.model)
        batches = [[request] for request in work] if row["workload"] in CHATS else [work]
        limit = sum(limit_seconds(model_shape(ours), batch, machine) for batch in batches)
        row["share_of_limit"] = limit / row["seconds"]
    tables = {"races": races, "serving": served, "costs": costs}
    return {"model": args.shape or args.model, "machine": machine, **tables}


def main() -> None:
    args = parse_arguments()
    if args.worker:
        return serve_turns(Contestant(**args.worker))
    ours = Contestant("nanoserve", args.model, "nanoserve", args.options)
    with tempfile.TemporaryDirectory() as folder:
        if args.shape:
            Path(folder, "config.json").write_text(json.dumps(SHAPES[args.shape]))
            ours = replace(ours, model=folder, options={**args.options, "load_format": "dummy"})
        report = measure(ours, args)
    if args.json:
        return print(json.dumps(report))
    ceilings = " on {device}: {gflops:.0f} GFLOP/s, {gb_per_s:.1f} GB/s" if report["races"] else ""
    print(report["model"] + ceilings.format(**report["machine"]))
    print_table(report["races"], RACE_COLUMNS)
    print_table(report["serving"], SERVING_COLUMNS)
    print_table(report["costs"], COST_COLUMNS)
    if args.chart and report["races"]:
        draw(report["races"], args.chart)


if __name__ == "__main__":
    main()
