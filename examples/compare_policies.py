"""Compare KV policies on seeded tasks in SCBench's manner: quality against KV bytes and time.

    python examples/compare_policies.py MODEL dense snapkv:budget=256 mine.py:Mine:size=8+kivi

Each context is asked several questions in two ways. Multi-turn, the boundary follows the first
question, and later ones follow the right answers so far. Multi-request, the boundary ends the
context, and every question starts from there. Each question also takes a turn at being the first.
With no policies named, it compares them all. docs/kv-policies.md explains the columns.
"""

import argparse
import ast
import importlib.util
import random
import re
import runpy
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median

from nanoserve import Engine, SamplingParams

ANSWER = SamplingParams(temperature=0, max_tokens=7, ignore_eos=True)  # " 12345." at its longest
DOCUMENTS = 4  # a context is given as this many chunks, which only `blend` tells apart
NAMES = ["Alice", "Boris", "Carla", "David", "Elena", "Frank", "Grace", "Henry", "Irene", "James"]
THINGS = ["grass", "sky", "river", "road", "house", "garden", "hill", "forest", "lake", "town"]
LOOKS = ["green", "quiet", "wide", "old", "bright", "cold", "empty", "far away", "small", "dark"]
MODES = ["first turn", "later turns", "multi-request"]
COSTS = ["KV MB", "peak MB", "host MB", "first token s", "follow-up s", "ms/token"]
EVERY_POLICY = [  # with budgets for about half of the default context
    "dense",
    "a_shape:sinks=16,window=368",
    "tri_shape:sinks=16,window=368,last=32",
    "minference:vertical=64,slash=32,span=256",
    "streamingllm:sinks=16,window=368,rolling=false",
    "snapkv:budget=384,window=16",
    "pyramidkv:budget=384,window=16",
    "h2o:budget=384",
    "kivi:bits=4",
    "blend:ratio=0.15",
    "quest:budget=384",
    "retr_attn:top_k=64,sinks=16,window=64",
    "retr_attn:top_k=64,sinks=16,window=64,index=true",
    "inf_llm:sinks=16,window=112,unit=32,units=8",
    "shadowkv:budget=256,outliers=8,rank=96",
]


def number(rng):
    return rng.randrange(10_000, 100_000)


def name(rng):
    return "".join(rng.choices("ABCDEFGHIJKLMNOPQRSTUVWXYZ", k=5))


def prose(rng):
    return f"The {rng.choice(THINGS)} is {rng.choice(LOOKS)}.\n"


# A task gives for one question: the facts in order, the start of the answer's line, and the answer.
def pass_key(rng, index):
    question, answer = f"The pass key of {NAMES[index]} is", number(rng)
    return [f"{question} {answer}.\n"], question, answer


def key_value(rng, index):
    question, answer = f"Key {name(rng)} has the value", number(rng)
    return [f"{question} {answer}.\n"], question, answer


def tracing(rng, index):
    first, second, answer = name(rng), name(rng), number(rng)
    facts = [f"{first} is the number {answer}.\n", f"{second} is the same as {first}.\n"]
    return facts, f"{second} is the number", answer


def other_pair(rng):
    return key_value(rng, 0)[0][0]


TASKS = {  # each with its filler
    "pass key": (pass_key, prose),
    "key-value": (key_value, other_pair),
    "tracing": (tracing, prose),
}


@dataclass(frozen=True)
class Sample:
    task: str
    documents: list[list[int]]
    questions: list[tuple[str, int]]  # each with its answer


def make_sample(task, tokenizer, tokens, questions, seed):
    """At most `tokens` of context, with the facts at random depths."""
    (ask, filler), rng = TASKS[task], random.Random(f"{task} {seed}")
    asked = [ask(rng, index) for index in range(questions)]
    facts = [tokenizer.encode(line, False) for lines, _, _ in asked for line in lines]
    start, lines = tokenizer.encode("Remember these notes.\n"), []
    room = tokens - len(start) - sum(map(len, facts))
    if room < 0:
        raise ValueError(f"{questions} questions of {task} need --tokens {tokens - room} or more")
    while (room := room - len(line := tokenizer.encode(filler(rng), False))) >= 0:
        lines.append(line)
    places = sorted(rng.sample(range(len(lines) + len(facts)), len(facts)))
    for place, fact in zip(places, facts, strict=True):
        lines.insert(place, fact)
    documents = [start, *([] for _ in range(DOCUMENTS - 1))]
    for index, line in enumerate(lines):
        documents[index * DOCUMENTS // len(lines)] += line
    rng.shuffle(asked)  # or the first turn would always ask for the earliest fact
    return Sample(task, documents, [(question, answer) for _, question, answer in asked])


def make_prompts(sample, tokenizer):
    """(mode, prompt, answer) for each question in each of the two ways, the first turn first."""

    def prompt(ids, seen):
        boundary = sum(map(len, sample.documents)) + seen
        return {"chunks": [*sample.documents, ids], "kv_boundary": boundary}

    turns, requests, firsts, history = [], [], [], []
    first = len(tokenizer.encode(sample.questions[0][0], False))
    for question, answer in sample.questions:
        ids, mode = tokenizer.encode(question, False), "later turns" if history else "first turn"
        turns.append((mode, prompt(history + ids, first), answer))
        requests.append(("multi-request", prompt(ids, 0), answer))
        firsts += [("first turn", prompt(ids, len(ids)), answer)] if history else []
        history += ids + tokenizer.encode(f" {answer}.\n", False)
    return turns + requests + firsts


def is_right(text, answer):
    return re.findall(r"\d+", text)[:1] == [str(answer)]


def measure(engine, samples):
    """A row of the table. Costs are from two turns that run alone, starting on an empty cache."""
    right, costs = defaultdict(list), []
    for sample in samples:
        modes, prompts, answers = zip(*make_prompts(sample, engine.get_tokenizer()), strict=True)
        engine.reset_prefix_cache()
        outputs = engine.generate(prompts[0], ANSWER, use_tqdm=False)
        host = engine.stats.host_bytes_used  # the context stays there, for the next turn
        outputs += engine.generate(prompts[1], ANSWER, use_tqdm=False)
        outputs += engine.generate(prompts[2:], ANSWER, use_tqdm=False)
        for mode, output, answer in zip(modes, outputs, answers, strict=True):
            if len(output.token_ids) < ANSWER.max_tokens:
                raise ValueError("an answer ran into max_model_len; lower --tokens")
            for column in (sample.task, mode, "all"):
                right[column].append(is_right(output.text, answer))
        m = outputs[0].metrics
        per_token = (m.total_time - m.time_to_first_token) / (ANSWER.max_tokens - 1)
        sizes = [size / 1e6 for size in (m.kv_bytes_final, m.kv_bytes_peak, host)]
        waits = [output.metrics.time_to_first_token for output in outputs[:2]]
        costs.append((*sizes, *waits, per_token * 1e3))
    quality = {column: 100 * mean(right[column]) for column in (*TASKS, *MODES, "all")}
    return quality | dict(zip(COSTS, map(median, zip(*costs, strict=True)), strict=True))


def load_policy(text):
    """The engine's `kv_policy` for text in which any part may be file.py:Class:option=value."""
    parts = [load_class(part) if ".py" in part else part for part in text.split("+")]
    return None if parts == ["dense"] else parts


def load_class(text):
    if not (found := re.fullmatch(r"(.+\.py):(\w+)(?::(.+))?", text)):
        raise ValueError(f"{text} must be file.py:Class or file.py:Class:option=value,...")
    path, class_name, options = found.groups("")
    if not Path(path).is_file():
        raise ValueError(f"there is no file {path}")
    if not isinstance(kind := runpy.run_path(path).get(class_name), type):
        raise ValueError(f"{path} has no class {class_name}")
    try:
        pairs = (option.split("=") for option in options.split(",") if option)
        values = {key: ast.literal_eval(value) for key, value in pairs}
    except (SyntaxError, ValueError):
        raise ValueError(f"{options} must be option=value,... with Python literals") from None
    return kind(**values)


def plot(rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 7 + len(rows) / 8), layout="constrained")
    grid = figure.subplots(2, 3, sharey=True)
    views = {
        "first question": (MODES[:1], ["KV MB", "first token s", "ms/token"]),
        "follow-up questions": (MODES[1:], ["KV MB", "follow-up s", "ms/token"]),
    }
    for panels, (title, (modes, costs)) in zip(grid, views.items(), strict=True):
        for panel, cost in zip(panels, costs, strict=True):
            for index, (policy, row) in enumerate(rows.items()):
                quality, marker = mean(row[mode] for mode in modes), "os^Dv"[index % 15 // 3]
                panel.scatter(row[cost], quality, marker=marker, label=policy, alpha=0.8)
            panel.set(xlabel=cost, xlim=(0, 1.1 * max(row[cost] for row in rows.values())))
        panels[0].set(ylabel=f"{title}: right answers, %", ylim=(-5, 105))
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path)


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("policies", nargs="*", default=EVERY_POLICY, help="dense, kv_policy text, or file.py:Class")
    add("--tokens", type=int, default=768, help="in a context (%(default)s)")
    add("--contexts", type=int, default=2, help="for each task (%(default)s)")
    add("--questions", type=int, default=4, help="about each context (%(default)s)")
    add("--seed", type=int, default=0)
    add("--plot", type=Path, metavar="FILE", help="a .png, .svg or .pdf to write")
    args = parser.parse_intermixed_args(argv)
    if args.contexts < 1 or not 2 <= args.questions <= len(NAMES):
        parser.error(f"--contexts must be at least 1, and --questions from 2 to {len(NAMES)}")
    if args.plot and importlib.util.find_spec("matplotlib") is None:
        parser.error("--plot needs matplotlib: pip install matplotlib")
    if args.plot and not (
        args.plot.parent.is_dir() and args.plot.suffix in (".png", ".svg", ".pdf")
    ):
        parser.error("--plot must name a .png, .svg or .pdf file in a folder that exists")
    return args


def main(argv=None):
    args, rows = parse_arguments(argv), {}
    columns, width = [*TASKS, *MODES, "all", *COSTS], max(map(len, ["policy", *args.policies]))

    def show(policy, cells):
        padded = (
            cell.rjust(max(len(column), 3)) for cell, column in zip(cells, columns, strict=True)
        )
        print("|", " | ".join([policy.ljust(width), *padded]), "|", flush=True)

    try:
        for text, policy in {text: load_policy(text) for text in args.policies}.items():
            with Engine(args.model, kv_policy=policy) as engine:
                size = engine.get_tokenizer(), args.tokens, args.questions
                seeds = [(args.seed, index) for index in range(args.contexts)]
                row = measure(engine, [make_sample(t, *size, s) for t in TASKS for s in seeds])
            if not rows:
                show("policy", columns)
                show("---", ["--:"] * len(columns))
            show(text, [f"{row[column]:.{2 * (column in COSTS)}f}" for column in columns])
            rows[text] = row
    except (OSError, TypeError, ValueError) as error:
        sys.exit(f"error: {error}")
    if args.plot:
        plot(rows, args.plot)
    return rows


if __name__ == "__main__":
    main()
