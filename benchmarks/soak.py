"""Long runs and large inputs on a tiny random model, where the engine's own costs stand out."""

import gc
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import nanoserve
from bench import Contestant, Figures
from benchmarks.costs import cost
from benchmarks.internals import worker_of

if TYPE_CHECKING:
    from nanoserve import Engine

LONG_CONTEXT = 131_072
SHAPE = {
    "model_type": "llama",
    "dtype": "float32",
    "vocab_size": 257,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": LONG_CONTEXT,
}
LETTERS = range(64, 90)  # the ids of a to z


def save_model(folder: Path) -> Path:
    """Write a config and a byte-level tokenizer. Like real ones, it has a very long token."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "=" * 128]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    (folder / "chat_template.jinja").write_text(template, "utf-8")
    (folder / "config.json").write_text(json.dumps(SHAPE), "utf-8")
    return folder


def churn(engine: "Engine", requests: int, rng: random.Random) -> None:
    """Run requests of many kinds, and abort about a third, until the engine is idle again."""
    live: list[str] = []
    while requests or live:
        while requests and len(live) < 32:
            requests -= 1
            params = nanoserve.SamplingParams(
                max_tokens=rng.randint(1, 12),
                n=rng.choice([1, 1, 2]),
                logprobs=rng.choice([None, 1]),
                stop=rng.choice([None, "ab"]),
                presence_penalty=rng.choice([0, 1]),
            )
            ids = [rng.randrange(4)] * 20 + rng.choices(LETTERS, k=rng.randint(1, 30))
            prompt = {"prompt_token_ids": ids, "cache_salt": rng.choice(["", str(rng.random())])}
            live.append(engine.add_request(prompt, params))
            if rng.random() < 1 / 3:
                engine.abort_request(rng.choice(live))
        for output in engine.step().finished:
            live.remove(output.request_id)


def held_memory() -> tuple[int, int]:
    """The process's resident memory in bytes, and the number of blocks Python has allocated."""
    gc.collect()
    return psutil.Process().memory_info().rss, sys.getallocatedblocks()


def host_seconds(engine: "Engine", work: Callable[[], object]) -> float:
    """The CPU time of `work`, without the model's layers, whose time grows with the context."""
    runner = worker_of(engine)
    forward = runner.forward
    inside = 0.0

    def timed(batch: Any) -> Any:
        nonlocal inside
        before = time.process_time()
        hidden = forward(batch)
        inside += time.process_time() - before
        return hidden

    runner.forward, start = timed, time.process_time()
    work()
    runner.forward = forward
    return time.process_time() - start - inside


def _memory(engine: "Engine") -> list[Figures]:
    rng = random.Random(0)
    churn(engine, 2_000, rng)  # fill the block pool and the prefix cache before measuring
    before = held_memory()
    churn(engine, 20_000, rng)
    size, objects = (new - old for new, old in zip(held_memory(), before, strict=True))
    return [
        cost("MB gained over 20,000 requests with aborts", size / 1e6, 2),
        cost("Python allocations gained for each of them", objects / 20_000, 0.1),
    ]


def _growth(engine: "Engine", repeats: int) -> Iterator[Figures]:
    def queue(count: int) -> None:
        rng = random.Random(count)
        params = nanoserve.SamplingParams(max_tokens=4)
        engine.generate([rng.choices(LETTERS, k=20) for _ in range(count)], params, use_tqdm=False)

    def stream(count: int) -> None:
        stops = [f"{letter}b!" for letter in "abcdefgh"]  # they often start to match, but never do
        params = nanoserve.SamplingParams(max_tokens=count, stop=stops, allowed_token_ids=LETTERS)
        if len("".join(engine.stream("a", params))) != count:
            raise SystemExit(f"the stream did not reach {count} tokens")

    def each(work: Callable[[int], None], count: int) -> float:
        engine.reset_prefix_cache()
        return host_seconds(engine, lambda: work(count)) / count

    for work, few, what in [
        (queue, 2_000, "a queued prompt"),
        (stream, 1_000, "a token with stop strings"),
    ]:
        pairs = [(each(work, few), each(work, 10 * few)) for _ in range(repeats)]
        growth = statistics.median(long / short for short, long in pairs)
        yield {"cost": f"host ms for {what}, of {few:,}", "measured": min(pairs)[0] * 1e3}
        yield cost(f"times that, of {10 * few:,}", growth, 1.5)


def _refusals(engine: "Engine") -> Iterator[Figures]:
    text = "Tell me about the sea. " * (10**7 // 23)
    parts = [text[start : start + 10_000] for start in range(0, len(text), 10_000)]
    calls: dict[str, Callable[[], object]] = {
        "text": lambda: engine.generate(text),
        "chunks": lambda: engine.generate({"chunks": ["Read this. ", text]}),
        "1,000 chunks": lambda: engine.generate({"chunks": parts}),
        "chat": lambda: engine.chat([{"role": "user", "content": part} for part in parts]),
    }
    for form, call in calls.items():
        start = time.process_time()
        with _too_long():
            call()
        what = f"seconds to refuse 10 MB of {form}, context {engine.max_model_len:,}"
        yield cost(what, time.process_time() - start, 0.5)


@contextmanager
def _too_long() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "too long" not in str(error):
            raise
    else:
        raise SystemExit("a prompt of 10 MB was not refused")


def soak_costs(who: Contestant, repeats: int) -> list[Figures]:
    """`--options` apply, but the model is always the tiny one."""
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(Path(folder))

        def engine(blocks: int) -> "Engine":
            own = {"load_format": "dummy", "num_threads": 1, "block_size": 16, "num_blocks": blocks}
            return nanoserve.Engine(model, **own | who.options)

        rows = [*_memory(engine(64)), *_growth(engine(1024), repeats)]
        return [*rows, *_refusals(engine(128)), *_refusals(engine(LONG_CONTEXT // 16))]
