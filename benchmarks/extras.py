"""What a checkout adds to bench.py: peers, the limit, the chart, and measurements beside races."""

import argparse
from dataclasses import replace
from pathlib import Path

from bench import MODEL, Benchmark, Contestant, Figures, on_gpu, print_table
from benchmarks import (
    chart,
    costs,
    decode,
    gpu,
    limit,
    llama_cpp,
    peers,
    quantized,
    restart,
    serving,
    structured,
    training,
)


def soak_costs(who: Contestant, repeats: int) -> list[Figures]:
    from benchmarks import soak  # it imports nanoserve and tokenizers, so load it only if needed

    return soak.soak_costs(who, repeats)


COSTS = {
    "startup": costs.startup_costs,
    "memory": costs.memory_costs,
    "scheduler": costs.scheduler_costs,
    "host": costs.host_costs,
    "decode": decode.decode_costs,
    "perplexity": costs.perplexity_costs,
    "policies": costs.policy_costs,
    "index": costs.index_costs,
    "http": serving.http_costs,
    "stall": serving.stall_costs,
    "soak": soak_costs,
    "restart": restart.restart_costs,
    "storing": restart.storing_costs,
    "loading": quantized.loading_costs,
    "structured": structured.structured_costs,
    "divergence": quantized.divergence_costs,
    "lora": training.lora_costs,
    "update": training.update_costs,
    "kernels": gpu.kernel_costs,
    "profile": gpu.profile_costs,
    "tiles": gpu.tile_costs,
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
COST_COLUMNS = {"cost": ("cost", "{}"), "measured": ("measured", "{:.3f}")}


class FullBenchmark(Benchmark):
    unavailable = ()

    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        super().__init__(args, scratch)
        self._ceilings: dict[str, list[Figures]] = {}  # by workload

    def our_contestant(self, scratch: Path) -> Contestant:
        ours = super().our_contestant(scratch)
        if not self.args.gguf:
            return ours
        converted = llama_cpp.converted(ours.model, self.args.gguf, self.args.peer_python)
        return replace(ours, model=str(converted))

    def contestants(self, name: str) -> list[Contestant]:
        chosen = super().contestants(name)
        return chosen + peers.peer_contestants(
            self.ours, name, self.args.peer, self.args.peer_python
        )

    def measure(self, name: str) -> None:
        repeats = self.args.repeats
        # These measurements use random ids or count steps, so drafts would blur them.
        plain = replace(self.ours, options={"speculative_model": "none"} | self.ours.options)
        if name == "serving":
            self.report["serving"].append(serving.serving(plain, repeats, self.args.rate))
        elif name == "embed":
            self._measure_embedding()
        elif name in COSTS:
            self.report["costs"] += COSTS[name](self.ours if name == "startup" else plain, repeats)
        else:
            self._measure_race(name)

    def _measure_embedding(self) -> None:
        from benchmarks import embedding  # it needs NumPy, which a worker may lack

        ours = self.ours
        if ours.model == MODEL:  # which embeds nothing
            ours = replace(ours, model=embedding.ENCODER)
        if self.args.names == ["embed"]:
            self.report["model"] = ours.model
        others = []
        if "embedders" in self.args.peer:
            others = embedding.peers(ours.model, self.args.peer_python)
        self.report["costs"] += embedding.embedding_costs(ours, others, self.args.repeats)

    def _measure_race(self, name: str) -> None:
        """The ceilings are measured between the turns, so that noise lowers them as it does us."""
        self._ceilings[name] = [limit.measure_machine(self.ours)]
        super().measure(name)
        ceilings = limit.typical_machine(self._ceilings[name])
        least_seconds = limit.workload_limit(self.ours, name, self.works[name][0], ceilings)
        for row in self.report["races"]:
            if row["workload"] == name:
                row["share_of_limit"] = least_seconds / row["seconds"]
        every = [each for of_workload in self._ceilings.values() for each in of_workload]
        self.report["machine"] = limit.typical_machine(every)

    def after_turn(self, name: str) -> None:
        if not on_gpu(self.ours):  # where a contestant leaves no memory for that
            self._ceilings[name].append(limit.measure_machine(self.ours))

    def title(self) -> str:
        if not self.report["machine"]:
            return super().title()
        ceilings = " on {device}: {gflops:.0f} GFLOP/s, {gb_per_s:.1f} GB/s"
        return super().title() + ceilings.format(**self.report["machine"])

    def print_report(self) -> None:
        super().print_report()
        print_tables(self.report)
        if self.args.chart and self.report["races"]:
            chart.draw(self.report["races"], self.args.chart)


def print_tables(report: Figures) -> None:
    print_table(report["serving"], SERVING_COLUMNS)
    rows = [row | {"cost": row["cost"].removesuffix(costs.AT_LEAST)} for row in report["costs"]]
    print_table(rows, COST_COLUMNS)
