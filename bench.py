"""nanoserve's benchmark. Copied alone into any folder, it measures the installed nanoserve.

    python bench.py                              throughput, latency, prefix and long
    python bench.py full --shape qwen3-0.6b      random weights in a model's shape, offline
    python bench.py natural agent                chats, with the default drafts and with none
    python bench.py latency --threads 2,4,8      race several thread counts
    python bench.py --baseline ../other          race the nanoserve of another checkout

These also need the benchmarks/ folder of a checkout, next to this file:

    python bench.py latency --peer openvino      race another engine on the same token ids
    python bench.py --gguf Q4_K_M --peer llama.cpp   race on a quantised file of the model
    python bench.py --gguf Q4_K_M --peer PATH    race any server that works like llama.cpp's
    python bench.py startup memory host          start-up time, memory and overhead per step
    python bench.py restart storing              what kv_cache_dir saves, and what it costs
    python bench.py policies perplexity          what lossy settings save, and what they lose
    python bench.py serving http stall           the server, through HTTP
    python bench.py embed --peer embedders       race three other engines at embedding texts
    python bench.py structured                   what a JSON Schema costs and saves
    python bench.py lora update                  what adapters and new weights cost
    python bench.py kernels profile tiles        on a GPU: each kernel, a step, and the best tiles
    python bench.py soak                         long runs and huge prompts, on a tiny model

Each contestant runs in its own process and is warmed up. The contestants then take turns, so that
noise affects them all alike. On a GPU, each needs most of the memory, so one finishes before the
next starts. The figures are those of the run with the median time.
"""

# This file uses only nanoserve's public API, so that it can measure any version. It imports
# nanoserve inside functions, because it also runs in the peers' environments, which lack it.

import argparse
import inspect
import json
import os
import pkgutil
import random
import runpy
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

SCRIPT = Path(__file__).resolve()

Work = list[tuple[list[int], int]]  # each request's prompt, and how many tokens it generates
Figures = dict[str, Any]
Generate = Callable[..., Figures]  # f(work, temperature, **filters) runs the requests on an engine

# The workloads

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DUMMY = {"torch_dtype": "bfloat16", "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 1e6}
SHAPES: dict[str, dict[str, Any]] = {  # for `--shape`: random weights, and nothing to download
    "qwen3-0.6b": {
        **_DUMMY,
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "max_position_embeddings": 40_960,
        "tie_word_embeddings": True,
    },
    "llama-3.1-8b": {
        **_DUMMY,
        "model_type": "llama",
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 131_072,
    },
}
_TINY = {  # what `--dry-run` makes of any shape
    **{"vocab_size": 128, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16},
}

QUESTIONS = [
    "Explain how a bicycle's gears make it easier to climb a hill.",
    "Write a Python function that merges two sorted lists into one, and explain how it works.",
    "Give me a step-by-step plan for a first visit to Rome that lasts three days.",
    "Why did the Roman Empire fall? Discuss the main causes.",
    "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    "A train covers 180 km in two and a half hours. How long does it need for 450 km? Explain.",
    "Write an email that asks my landlord to repair the heating, politely but firmly.",
    "What are the advantages and drawbacks of renting a home, compared with buying one?",
    "How do I bake a simple loaf of bread? List the ingredients and the steps.",
    "Explain to a ten-year-old how vaccines protect us.",
    "What is an index in a database, and when should I add one? Give an example in SQL.",
    "I cannot sleep before exams. What can I do about it?",
]
_NOTICE = (
    "The library on Mill Street will close for repairs on Monday and reopen three weeks later. "
    "Books that are due during that time may be returned to the town hall, and no fines will be "
    "charged. The reading group will meet in the school's music room, at the usual hour. Anyone "
    "who needs a computer can use those at the post office, where the staff have agreed to help. "
    "We thank all readers for their patience, and look forward to showing them the new roof."
)
_CODE = """def summarize(orders):
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        customer = order["customer"]
        price = order["quantity"] * order["unit_price"]
        totals[customer] = totals.get(customer, 0) + price
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    for customer, total in ranked:
        print(f"{customer}: {total:.2f}")
    return ranked"""
EDITS = [
    f"Repeat this notice word for word.\n\n{_NOTICE}",
    f"Rewrite this notice with Friday in place of Monday. Change nothing else.\n\n{_NOTICE}",
    f"Rename the variable totals to sums in this code. Answer with the code alone.\n\n{_CODE}",
]

# An agent's turns. Each has a question and a tool's result, which the answer mostly repeats.
AGENT_TURNS = [
    ("Read notice.txt, and tell me exactly what it says.", "read_file", _NOTICE),
    ("Open orders.py, and show it with totals renamed to sums.", "read_file", _CODE),
    (
        "List the open tickets, each with its number, title and owner.",
        "search_tickets",
        "#412 Login page hangs after a password reset (owner: web team)\n"
        "#418 Export to CSV drops the last row of every report (owner: data team)\n"
        "#425 Invoices show the wrong currency for Swiss customers (owner: billing team)\n"
        "#431 Search ignores words that have an accent (owner: web team)\n"
        "#433 The nightly backup takes four hours (owner: operations team)",
    ),
    (
        "Run the tests, and quote the failures in full.",
        "run_tests",
        "FAILED tests/test_orders.py::test_cancelled_orders_are_skipped - KeyError: 'status'\n"
        "FAILED tests/test_orders.py::test_totals_are_ranked - AssertionError: assert 12.5 == 15\n"
        "FAILED tests/test_invoice.py::test_swiss_francs - ValueError: unknown currency 'CHF'\n"
        "3 failed, 41 passed in 2.18 seconds",
    ),
]


def _each_alone(texts: list[str]) -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": text}] for text in texts]


def _agent_loop() -> list[list[dict[str, str]]]:
    """The conversation up to each answer. The earlier answers are fixed, so all engines agree."""
    conversation = []
    prompts = []
    for question, tool, result in AGENT_TURNS:
        conversation.append({"role": "user", "content": question})
        conversation.append({"role": "assistant", "content": f"I will call {tool}."})
        conversation.append(
            {"role": "user", "content": f"{tool} returned:\n{result}\n\n{question}"}
        )
        prompts.append(list(conversation))
        conversation.append({"role": "assistant", "content": result})
    return prompts


CHATS = {  # their requests run one at a time
    "natural": _each_alone(QUESTIONS),
    "natural-sampled": _each_alone(QUESTIONS),
    "copy": _each_alone(EDITS),
    "agent": _agent_loop(),
}
# The other workloads are greedy. If the long warm-up repeated itself, lookup would shorten it.
TEMPERATURES = {"full": 0.6, "sampling": 0.7, "natural-sampled": 0.7, "long warm-up": 2.0}
FILTERS: dict[str, Figures] = {"sampling": {"top_k": 20, "top_p": 0.95}}  # Qwen3's defaults
DEFAULT_WORKLOADS = ["throughput", "latency", "prefix", "long"]
WORKLOADS = [*DEFAULT_WORKLOADS, "full", "sampling", *CHATS]
EXTRAS = [  # the measurements that benchmarks/extras.py runs
    *("startup", "memory", "scheduler", "host", "decode", "perplexity", "policies"),
    *("serving", "http", "stall", "soak", "restart", "storing", "index", "loading", "divergence"),
    *("structured", "lora", "update", "kernels", "profile", "tiles", "embed"),
]
PEERS = ["transformers", "openvino", "llama.cpp", "embedders"]


def shape_of(name: str, dry_run: bool) -> dict[str, Any]:
    return SHAPES[name] | (_TINY if dry_run else {})


def make_work(name: str, turn: int = 0) -> Work:
    """Seeded random requests. Every turn has the same lengths but new ids, to avoid cache hits."""
    rng = random.Random(0 if name == "full" else f"{name}7")

    def ids(count: int) -> list[int]:
        return [
            rng.randint(0, 10_000) if name == "full" else rng.randrange(100, 10_000)
            for _ in range(count)
        ]

    if name == "full":  # the same requests as nano-vllm's benchmark
        prompts = [ids(rng.randint(100, 1024)) for _ in range(256)]
        work = [(prompt, rng.randint(100, 1024)) for prompt in prompts]
    elif name == "throughput":
        work = [(ids(rng.randint(25, 256)), rng.randint(25, 256)) for _ in range(32)]
    elif name == "sampling":  # so short that the host and the sampler show, and not attention
        work = [(ids(rng.randint(20, 100)), rng.randint(100, 200)) for _ in range(256)]
    elif name == "serving":  # short chats, and every eighth request is a long prompt
        lengths = [1024 if i % 8 == 4 else rng.randint(20, 100) for i in range(32)]
        work = [(ids(length), rng.randint(32, 96)) for length in lengths]
    elif name == "prefix":
        shared = ids(592)
        work = [(shared + ids(16), 16) for _ in range(32)]
    else:
        sizes = {"latency": (1, 32, 128), "long": (1, 4096, 64), "warm-up": (4, 40, 8)}
        sizes["long warm-up"] = (1, 8, 64)  # after this, an engine makes its model's 4-bit copy
        requests, prompt_length, output_length = sizes[name]
        work = [(ids(prompt_length), output_length) for _ in range(requests)]
    return [([token + turn for token in prompt], count) for prompt, count in work]


# What runs in a contestant's worker process


@dataclass(frozen=True, eq=False)
class Contestant:
    engine: str  # "nanoserve", or the function that starts a peer, as "module:function"
    model: str
    label: str
    options: dict[str, Any] = field(default_factory=dict)
    python: str = sys.executable
    lead: int = 0  # requests to run first, for an engine that cannot share a prefix within a batch
    checkout: str | None = None  # a folder to import nanoserve from
    dry_run: bool = False


def work_of(who: Contestant, name: str, turn: int = 0) -> Work:
    work = make_work(name, turn)
    if who.dry_run:
        return [([token % _TINY["vocab_size"] for token in ids[:3]], 2) for ids, _ in work[:2]]
    return work


def percentile(values: list[float], share: float) -> float | None:
    """A percentile of times in seconds, returned in milliseconds."""
    return sorted(values)[round(share * (len(values) - 1))] * 1e3 if values else None


def start_nanoserve(who: Contestant) -> Generate:
    from nanoserve import Engine, SamplingParams

    options = dict(who.options)
    # An earlier version makes no drafts by default, and has no word for that.
    default = inspect.signature(Engine).parameters["speculative_model"].default
    if default is None and options.get("speculative_model") == "none":
        del options["speculative_model"]
    engine = Engine(who.model, **options)

    def generate(work: Work, temperature: float, **filters: Any) -> Figures:
        engine.reset_prefix_cache()
        before = engine.stats
        start = time.perf_counter()
        arrivals = dict[str, list[float]]()
        for prompt, count in work:
            params = SamplingParams(
                temperature=temperature, max_tokens=count, ignore_eos=True, **filters
            )
            arrivals[engine.add_request(prompt, params)] = []
        while engine.has_unfinished_requests():
            for delta in engine.step().deltas:
                arrivals[delta.request_id] += [time.perf_counter()] * len(delta.token_ids)
        gaps = [b - a for times in arrivals.values() for a, b in pairwise(times)]
        drafts = engine.stats.draft_tokens - before.draft_tokens
        accepted = engine.stats.accepted_tokens - before.accepted_tokens
        return {
            "acceptance": accepted / drafts if drafts else None,
            "counts": [len(times) for times in arrivals.values()],
            "first_token_ms": percentile([times[0] - start for times in arrivals.values()], 0.5),
            "gap_mean_ms": statistics.fmean(gaps) * 1e3 if gaps else None,
            "gap_p50_ms": percentile(gaps, 0.5),
            "gap_p99_ms": percentile(gaps, 0.99),
        }

    return generate


@cache
def start_once(who: Contestant) -> Generate:
    if who.engine == "nanoserve":
        return start_nanoserve(who)
    start_peer: Callable[[Contestant], Generate] = pkgutil.resolve_name(who.engine)
    return start_peer(who)


def peak_memory_mb() -> float:
    if sys.platform == "win32":
        import psutil

        return float(psutil.Process().memory_info().peak_wset) / 1e6
    if sys.platform == "linux":  # here ru_maxrss would include the parent process's peak
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def run_workload(who: Contestant, name: str, work: Work) -> Figures:
    generate = partial(start_once(who), **FILTERS.get(name, {}))
    temperature = TEMPERATURES.get(name, 0.0)
    start = time.perf_counter()
    first_batches = [work[: who.lead]] if who.lead else []
    last_batch = work[who.lead :]
    if name in CHATS and who.engine != "nanoserve":  # ours has max_num_seqs=1
        first_batches = [[request] for request in work[:-1]]
        last_batch = work[-1:]
    counts = [count for batch in first_batches for count in generate(batch, temperature)["counts"]]
    figures = generate(last_batch, temperature)
    seconds = time.perf_counter() - start
    counts += figures.pop("counts")
    if name in CHATS:  # they wait for each other, which says nothing of the engine
        figures.pop("first_token_ms", None)
    if counts != [count for _, count in work]:
        raise RuntimeError(f"the engine generated the wrong numbers of tokens: {counts}")
    rate = sum(counts) / seconds
    return {"seconds": seconds, "tokens_per_s": rate, "peak_mb": peak_memory_mb(), **figures}


def wait_for_threads(_: Contestant) -> None:
    """Let the engine finish what it does in the background, so that it slows no contestant."""
    for thread in threading.enumerate():
        if thread.name.startswith("nanoserve") and not thread.daemon:
            thread.join()


def chat_work(who: Contestant, name: str) -> Work:
    from nanoserve import Engine

    with Engine(who.model, **who.options) as engine:
        encode = engine.get_tokenizer().apply_chat_template
        return [(encode(chat, add_generation_prompt=True), 90) for chat in CHATS[name]]


def serve_calls(who: Contestant) -> None:
    """A worker's main loop. It reads one call per line of JSON, and replies with the result."""
    if who.checkout:
        sys.path.insert(0, who.checkout)
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints goes to stderr, and not into the replies
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        print(json.dumps(pkgutil.resolve_name(function)(who, *arguments)), file=replies)


# The race


def quiet_environment(**extra: str) -> dict[str, str]:
    """This process's environment, with telemetry turned off. OpenVINO looks at `CI` for that."""
    return {**os.environ, "CI": "true", "DO_NOT_TRACK": "1", **extra}


@contextmanager
def worker(who: Contestant) -> Iterator[Callable[..., Any]]:
    """Start a process. The yielded `call(function, *args)` runs `function(who, *args)` in it."""
    command = [who.python, str(SCRIPT), "--worker", json.dumps(asdict(who))]
    pipe = subprocess.PIPE
    env = quiet_environment()
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env) as child:

        def call(function: Callable[..., Any], *arguments: Any) -> Any:
            assert child.stdin and child.stdout
            name = f"{function.__module__}:{function.__name__}"
            print(json.dumps([name, *arguments]), file=child.stdin, flush=True)
            reply = child.stdout.readline()
            if not reply:
                raise SystemExit(f"{who.label} failed; its error is above")
            return json.loads(reply)

        yield call


def on_gpu(who: Contestant) -> bool:
    import torch

    wants_cpu = "cpu" in (who.options.get("device"), who.options.get("backend"))
    return not wants_cpu and torch.cuda.is_available()


def choose_contestants(ours: Contestant, name: str, args: argparse.Namespace) -> list[Contestant]:
    """The "our speed-up" column compares the first of these with each of the others."""

    def variant(label: str, **options: Any) -> Contestant:
        return replace(ours, label=label, options=ours.options | options)

    if name in CHATS:
        ours = variant(ours.label, max_num_seqs=1)
    elif "speculative_model" not in ours.options:  # random ids make the model repeat itself
        ours = variant(ours.label, speculative_model="none")
    chosen = [ours]
    if name in CHATS and not args.peer:
        chosen.append(variant("nanoserve, no drafts", speculative_model="none"))
    if args.int8:
        chosen.append(variant("nanoserve, int8", quantization="int8"))
    for count in args.threads:
        chosen.append(variant(f"nanoserve, {count} threads", num_threads=count))
    if args.speculate:
        chosen.insert(0, variant("nanoserve, speculating", speculative_model=args.speculate))
    elif name == "prefix" and len(chosen) == 1 and not args.peer and not args.baseline:
        chosen.append(variant("nanoserve, cache off", enable_prefix_caching=False))
    if args.baseline:
        chosen.append(replace(ours, label="baseline", checkout=args.baseline))
    return chosen


def work_for_turns(ours: Contestant, name: str, repeats: int) -> list[Work]:
    if name not in CHATS:
        return [work_of(ours, name, turn) for turn in range(repeats)]
    # The tokenizer comes with a whole engine, so load it in a process that exits before the race.
    with worker(ours) as call:
        return [call(chat_work, name)] * repeats


def take_turns(
    contestants: list[Contestant],
    name: str,
    works: list[Work],
    after_turn: Callable[[], None] = lambda: None,
) -> list[list[Figures]]:
    """Give each work to every contestant in turn. Returns the runs of each contestant."""
    with ExitStack() as stack:
        workers = [stack.enter_context(worker(who)) for who in contestants]
        for who, call in zip(contestants, workers, strict=True):
            call(run_workload, "warm-up", work_of(who, "warm-up"))
            if who.engine == "nanoserve" and who.options.get("speculative_model") != "none":
                call(run_workload, "long warm-up", work_of(who, "long warm-up"))
                call(wait_for_threads)
        turns = []
        for work in works:
            turns.append([call(run_workload, name, work) for call in workers])
            after_turn()
    return [list(runs) for runs in zip(*turns, strict=True)]


def race(
    contestants: list[Contestant],
    name: str,
    works: list[Work],
    apart: bool = False,
    after_turn: Callable[[], None] = lambda: None,
) -> list[Figures]:
    """One row for each contestant, from its run with the median time."""
    groups = [[who] for who in contestants] if apart or on_gpu(contestants[0]) else [contestants]
    all_runs = [runs for group in groups for runs in take_turns(group, name, works, after_turn)]
    medians = [sorted(runs, key=lambda run: run["seconds"])[len(runs) // 2] for runs in all_runs]
    first = medians[0]["seconds"]
    return [
        {"workload": name, "engine": who.label, **run, "our_speedup": run["seconds"] / first}
        for who, run in zip(contestants, medians, strict=True)
    ]


# The command line

RACE_COLUMNS = {  # a row's key: the column's title and format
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


def print_table(rows: list[Figures], columns: dict[str, tuple[str, str]]) -> None:
    """Columns with no values are left out."""
    table = []
    for key, (title, form) in columns.items():
        cells = ["" if row.get(key) is None else form.format(row[key]) for row in rows]
        if any(cells):
            width = max(map(len, [title, *cells]))
            table.append([cell.ljust(width) for cell in [title, *cells]])
    if table:
        print("", *("  ".join(line).rstrip() for line in zip(*table, strict=True)), sep="\n")


def checkout_folder(path: str) -> str:
    folder = Path(path).expanduser().resolve()
    if not (folder / "nanoserve" / "__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"{path} is not a checkout: it has no nanoserve package")
    return str(folder)


def thread_counts(text: str) -> list[int]:
    counts = text.split(",")
    if not all(count.isdecimal() and int(count) for count in counts):
        raise argparse.ArgumentTypeError(f"{text} is not a list of thread counts, such as 2,4,8")
    return [int(count) for count in counts]


class PeerChoices(list[str]):
    """Beside the peers' names, any command whose program exists is a choice."""

    def __contains__(self, text: object) -> bool:
        with suppress(ValueError, IndexError):  # it is no command
            return super().__contains__(text) or bool(shutil.which(shlex.split(str(text))[0]))
        return False


def parse_arguments(unavailable: Collection[str] = ()) -> argparse.Namespace:
    """Read the command line. The names and flags in `unavailable` are refused."""
    known = [*WORKLOADS, *EXTRAS]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}")
    parser.add_argument("--model", default=MODEL, help="a Hugging Face id, a folder or a GGUF file")
    parser.add_argument("--shape", choices=SHAPES, help="use random weights of this shape instead")
    parser.add_argument("--options", type=json.loads, default={}, help="Engine keywords, as JSON")
    parser.add_argument("--speculate", metavar="MODEL", help="race this speculative_model too")
    parser.add_argument("--threads", type=thread_counts, default=[], help="race these, as 2,4,8")
    parser.add_argument("--int8", action="store_true", help="race int8 weights too")
    parser.add_argument(
        "--baseline", type=checkout_folder, metavar="PATH", help="race another checkout too"
    )
    parser.add_argument("--gguf", metavar="TYPE", help="convert the model first, as to Q4_K_M")
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        choices=PeerChoices(PEERS),
        help="or the path of a server like llama.cpp's, with any flags",
    )
    parser.add_argument("--peer-python", help="an interpreter that has the peer installed")
    parser.add_argument("--rate", type=float, default=1, help="requests a second, for serving")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each contestant")
    parser.add_argument("--apart", action="store_true", help="load one contestant at a time")
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="try --shape's GPU path, tiny, in Triton's interpreter",
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--chart", metavar="FILE", help="draw the races; needs matplotlib")
    output.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.names = args.names or DEFAULT_WORKLOADS
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"unknown name {unknown[0]!r}; choose from {', '.join(known)}")
    flags = [f"--{flag}" for flag, value in vars(args).items() if value]
    for asked in [*args.names, *flags]:
        if asked in unavailable:
            parser.error(f"{asked} needs a checkout of nanoserve, with benchmarks/ beside bench.py")
    if args.baseline and not set(args.names) & set(WORKLOADS):
        parser.error(f"--baseline applies only to the workloads: {', '.join(WORKLOADS)}")
    if args.dry_run and not args.shape:
        parser.error("--dry-run needs --shape")
    if args.shape and set(args.names) & set(CHATS):
        parser.error("the chat workloads need a model with a tokenizer, not --shape")
    if args.shape and "openvino" in args.peer:
        parser.error("--peer openvino needs real weights, not --shape")
    if args.shape and (args.gguf or set(args.peer) - {"transformers"}):
        parser.error("--gguf and llama.cpp's servers need real weights, not --shape")
    if args.repeats < 1 or not isinstance(args.options, dict):
        parser.error("--repeats must be at least 1, and --options a JSON object")
    if not args.rate > 0:
        parser.error("--rate must be above 0")
    return args


class Benchmark:
    """One run of the command. A subclass in benchmarks/extras.py adds what needs a checkout."""

    unavailable: Collection[str] = (*EXTRAS, "--peer", "--chart", "--gguf")

    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args = args
        self.ours = self.our_contestant(scratch)
        self.works: dict[str, list[Work]] = {}  # for each workload, the requests of each turn
        self.report: Figures = {
            "model": args.shape or args.model,
            "machine": {},
            "races": [],
            "serving": [],
            "costs": [],
        }

    def our_contestant(self, scratch: Path) -> Contestant:
        args = self.args
        if not args.shape:
            return Contestant("nanoserve", args.model, "nanoserve", args.options)
        (scratch / "config.json").write_text(json.dumps(shape_of(args.shape, args.dry_run)))
        options = {**args.options, "load_format": "dummy"}
        if args.dry_run:
            os.environ["TRITON_INTERPRET"] = "1"
            options |= {"backend": "triton", "device": "cpu", "dtype": "float16", "num_blocks": 16}
        return Contestant("nanoserve", str(scratch), "nanoserve", options, dry_run=args.dry_run)

    def contestants(self, name: str) -> list[Contestant]:
        return choose_contestants(self.ours, name, self.args)

    def measure(self, name: str) -> None:
        works = work_for_turns(self.ours, name, self.args.repeats)
        self.works[name] = works
        after_turn = partial(self.after_turn, name)
        contestants = self.contestants(name)
        self.report["races"] += race(contestants, name, works, self.args.apart, after_turn)

    def after_turn(self, name: str) -> None:
        """Every contestant has run this workload once more."""

    def measure_all(self) -> None:
        for name in self.args.names:
            print(f"Running {name}", file=sys.stderr)
            self.measure(name)

    def title(self) -> str:
        return str(self.report["model"])

    def print_report(self) -> None:
        print(self.title())
        print_table(self.report["races"], RACE_COLUMNS)


def main(benchmark_class: type[Benchmark] = Benchmark) -> None:
    args = parse_arguments(benchmark_class.unavailable)
    if args.worker:
        serve_calls(Contestant(**args.worker))
        return
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = benchmark_class(args, Path(scratch))
        try:
            benchmark.measure_all()
        except BaseException:  # keep what was measured before
            if not args.json and any(benchmark.report[part] for part in ("races", "costs")):
                benchmark.print_report()
            raise
    if args.json:
        print(json.dumps(benchmark.report))
    else:
        benchmark.print_report()


if __name__ == "__main__":
    # In a checkout, this command is short for `python -m benchmarks`, which builds on this file.
    if (SCRIPT.parent / "benchmarks" / "extras.py").exists():
        runpy.run_module("benchmarks", run_name="__main__")
    else:
        main()
