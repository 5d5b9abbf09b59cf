"""The measurements that are not races: which function each name runs, and how results print."""

from bench import Contestant, Figures, print_table
from benchmarks import costs, decode, quantized, restart, serving, structured, training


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


def run(name: str, who: Contestant, repeats: int, rate: float) -> tuple[str, list[Figures]]:
    """Returns the report's table that this measurement belongs in, and its rows."""
    if name == "serving":
        return "serving", [serving.serving(who, repeats, rate)]
    return "costs", COSTS[name](who, repeats)


def print_tables(report: Figures) -> None:
    print_table(report["serving"], SERVING_COLUMNS)
    rows = [row | {"cost": row["cost"].removesuffix(costs.AT_LEAST)} for row in report["costs"]]
    print_table(rows, COST_COLUMNS)
