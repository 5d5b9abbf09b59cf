"""What the engine costs: start-up time, memory, overhead per step, and accuracy if lossy."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

from bench import EDITS, Contestant, Figures, quiet_environment, worker
from benchmarks.contestants import perplexity, score_long_prompt
from benchmarks.internals import worker_of
from benchmarks.limit import best_seconds, checkpoint_of, model_shape

# This suffix and the "target" and "met" keys appear only in `--json`, whose format is released.
AT_LEAST = " (at least)"


def cost(what: str, measured: float, target: float) -> Figures:
    """A row for a figure where lower is better."""
    return {"cost": what, "measured": measured, "target": target, "met": measured < target}


def ratio(what: str, measured: float, least: float) -> Figures:
    """A row for a figure where higher is better."""
    return {
        "cost": what + AT_LEAST,
        "measured": measured,
        "target": least,
        "met": measured >= least,
    }


def startup_costs(who: Contestant, repeats: int) -> list[Figures]:
    script = (
        "import json, sys; from nanoserve import Engine, SamplingParams\n"
        "engine = Engine(sys.argv[1], **json.loads(sys.argv[2]))\n"
        "print(engine.generate([1, 2, 3], SamplingParams(max_tokens=1), use_tqdm=False))"
    )

    def first_token(kernel_cache: str) -> float:
        command = [sys.executable, "-u", "-c", script, who.model, json.dumps(who.options)]
        start = time.perf_counter()
        env = quiet_environment(NUMBA_CACHE_DIR=kernel_cache)
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as child:
            if not (child.stdout and child.stdout.readline()):
                raise SystemExit("the engine failed to start; its error is above")
            return time.perf_counter() - start

    def yardstick() -> float:
        """Importing torch, plus one second, plus twice a plain read of the weights."""
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import os, torch; os._exit(0)"], check=True)
        imported = time.perf_counter()
        for path in weight_files:
            path.read_bytes()
        return imported - start + 1 + 2 * (time.perf_counter() - imported)

    is_dummy = who.options.get("load_format") == "dummy"
    weight_files = [] if is_dummy else checkpoint_of(who).weight_files()
    with tempfile.TemporaryDirectory() as kernel_cache:
        cold = first_token(kernel_cache)
        turns = [(yardstick(), first_token(kernel_cache)) for _ in range(repeats)]
    allowed, warm = map(statistics.median, zip(*turns, strict=True))
    return [
        cost("seconds to the first token, kernels not yet compiled", cold, 60),
        cost("seconds to the first token", warm, allowed),
        cost("the same, to importing torch + 1 s + reading the weights twice", warm / allowed, 1),
    ]


def memory_costs(who: Contestant, _: int) -> list[Figures]:
    with worker(who) as call:
        run = call(score_long_prompt)
    shape = model_shape(who)
    weights_mb = shape.num_parameters * (4 if shape.dtype == "float32" else 2) / 1e6
    beyond = run["peak_mb"] - weights_mb - run["kv_mb"]
    return [cost("peak MB beyond weights and KV, scoring 8,000 tokens", beyond, 700)]


def scheduler_costs(_: Contestant, repeats: int) -> list[Figures]:
    from nanoserve import SamplingParams
    from nanoserve.cache.layout import CacheLayout
    from nanoserve.cache.manager import BlockManager
    from nanoserve.cache.pool import BlockPool, LeastRecentlyUsed
    from nanoserve.request import Request
    from nanoserve.scheduler import Scheduler
    from nanoserve.step import ChunkResult

    def milliseconds(waiting: int) -> float:
        blocks = BlockManager(BlockPool(2**15, LeastRecentlyUsed()), CacheLayout(16), caching=True)
        scheduler = Scheduler(blocks, token_budget=2**20, max_running=256)
        params = SamplingParams()
        for i in range(256 + waiting):
            prompt = [i] * (400 + i % 200)
            scheduler.add(Request(id=str(i), params=params, tokens=prompt, max_length=2000))
        results = (ChunkResult((7,)),) * 256
        spent = []
        for _ in range(1 + 100 * repeats):
            spent.append(best_seconds(lambda: scheduler.commit(scheduler.schedule(), results), 1))
        return statistics.median(spent[1:]) * 1e3

    what = "ms to schedule and commit a step, 256 running and {:,} waiting"
    return [cost(what.format(waiting), milliseconds(waiting), 2) for waiting in (0, 20_000)]


def host_costs(who: Contestant, repeats: int) -> list[Figures]:
    """Time `Engine.step` without the model: schedule, prepare, commit, detokenise and report."""
    import torch

    from nanoserve import Engine, SamplingParams

    engine = Engine(who.model, **who.options | {"max_num_batched_tokens": 2**15, "device": "cpu"})
    runner = worker_of(engine)
    # The stand-in sampler returns English text, so that detokenising takes a realistic time.
    text = torch.tensor(engine.get_tokenizer().encode(EDITS[0] * 4))
    nothing = torch.empty(2**15, 0)
    runner.forward = lambda batch: nothing[: len(batch.token_ids)]
    runner.model.logits = lambda hidden: hidden
    runner.backend.sample = lambda logits, _: text.roll(-engine.stats.steps)[: len(logits)]
    for i in range(256):
        params = SamplingParams(temperature=0.6, max_tokens=None, ignore_eos=True)
        engine.add_request([i] * (400 + i % 200), params)
    spent = [best_seconds(engine.step, 1) for _ in range(8 + 100 * repeats)]
    return [cost("ms of the host in a step of 256 decodes", statistics.median(spent[8:]) * 1e3, 4)]


def policy_costs(who: Contestant, repeats: int) -> list[Figures]:
    from benchmarks.policies import savings

    found = savings(who.model, who.options, repeats)
    return [
        ratio("a_shape, 64 and 512: times faster prefill", found["a_shape"], 1.6),
        cost("snapkv at 512: share of the KV bytes", found["snapkv"], 0.08),
        cost("pyramidkv at 512: share of the KV bytes", found["pyramidkv"], 0.08),
        cost("4-bit kivi: share of the KV bytes", found["kivi"], 0.36),
        ratio("blend at 0.15: times sooner to the first token", found["blend"], 3),
        ratio("quest at 512: times less decode attention", found["quest"], 3),
        {"cost": "quest at 512: times faster decode step", "measured": found["quest_step"]},
        ratio("4-bit kivi at 4,096 tokens: times faster decode step", found["kivi_step"], 1),
        *(
            cost(f"{name}: share of the KV bytes on the device", found[name], 0.5)
            for name in ("retr_attn", "inf_llm", "shadowkv")
        ),
    ]


def index_costs(who: Contestant, _: int) -> list[Figures]:
    from benchmarks.retrieval import index_quality

    found = index_quality(who.model, who.options)
    return [{"cost": name, "measured": value} for name, value in found.items()]


def perplexity_costs(who: Contestant, _: int) -> list[Figures]:
    def measure(**lossy: str) -> Figures:
        with worker(replace(who, options={**who.options, **lossy})) as call:
            return dict(call(perplexity))

    caches = {dtype: measure(kv_cache_dtype=dtype) for dtype in ("float32", "float16", "fp8")}
    int8 = measure(quantization="int8")
    int4 = measure(quantization="int4")
    plain = measure()
    return [
        {"cost": "perplexity with the defaults", "measured": plain["perplexity"]},
        *(
            {"cost": f"perplexity with a {t} cache", "measured": x["perplexity"]}
            for t, x in caches.items()
        ),
        {"cost": "perplexity with int4 weights", "measured": int4["perplexity"]},
        {"cost": "perplexity with int8 weights", "measured": int8["perplexity"]},
        cost("its ratio to unquantised", int8["perplexity"] / plain["perplexity"], 1.01),
        cost(
            "their share of the unquantised bytes",
            int8["weight_bytes"] / plain["weight_bytes"],
            0.56,
        ),
    ]
