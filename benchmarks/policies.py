"""What each KV policy saves on an 8,000-token prompt, against dense attention in the same run."""

import random
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

from nanoserve import Engine, RequestOutput, SamplingParams

TOKENS = 8000
DOCUMENTS = 8
QUESTION = 32
DECODES = 32
RETRIEVERS = "retr_attn:index=true,top_k=128", "inf_llm:window=512", "shadowkv"


def _generate(engine: Engine, prompt: Any, count: int = 1) -> RequestOutput:
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    return engine.generate(prompt, params, use_tqdm=False)[0]


def _first_token(engine: Engine, prompt: Any) -> float:
    return _generate(engine, prompt).metrics.time_to_first_token or 0.0


def _decode_seconds(runs: dict[str, tuple[Engine, list[int]]], rounds: int) -> dict[str, float]:
    """The time of a decode step after each prompt. The engines take turns, DECODES steps each."""
    params = SamplingParams(max_tokens=None, ignore_eos=True)
    times = defaultdict(list)
    ids = [engine.add_request(prompt, params) for engine, prompt in runs.values()]
    for engine, _ in runs.values():
        while not engine.step().deltas:
            pass
    for _ in range(rounds):
        for name, (engine, _) in runs.items():
            start = time.perf_counter()
            for _ in range(DECODES):
                engine.step()
            times[name].append((time.perf_counter() - start) / DECODES)
    for (engine, _), request_id in zip(runs.values(), ids, strict=True):
        engine.abort_request(request_id)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def _engine(stack: ExitStack, model: str, options: dict[str, Any], policy: str | None) -> Engine:
    made = stack.enter_context(Engine(model, **options, kv_policy=policy, num_blocks=2048))
    _generate(made, {"chunks": [[1] * 40, [2] * 600]}, 3)
    return made


def _random_ids(rng: random.Random, count: int) -> list[int]:
    return [rng.randrange(100, 10_000) for _ in range(count)]


def savings(model: str, options: dict[str, Any], repeats: int) -> dict[str, float]:
    rng = random.Random(0)
    found = dict[str, float]()
    with ExitStack() as stack:
        engine = partial(_engine, stack, model, options)
        dense = engine(None)
        shaped = engine("a_shape:sinks=64,window=512")
        tokens = min(TOKENS, dense.max_model_len - 4)
        firsts = []
        for _ in range(repeats):
            ids = _random_ids(rng, tokens)
            whole = _generate(dense, ids).metrics
            firsts.append((whole.time_to_first_token or 0.0, _first_token(shaped, ids)))
        found["a_shape"] = statistics.median(slow / fast for slow, fast in firsts)

        for policy in ("snapkv:budget=512", "pyramidkv:budget=512", "kivi:bits=4", *RETRIEVERS):
            with engine(policy) as small:
                held = _generate(small, ids).metrics.kv_bytes_final
            found[policy.partition(":")[0]] = held / whole.kv_bytes_final

        blend = engine("blend:ratio=0.15")
        size = (tokens - QUESTION) // DOCUMENTS
        *documents, question = [ids[i * size : (i + 1) * size] for i in range(DOCUMENTS + 1)]
        _generate(blend, {"chunks": [*documents, question]})
        reordered = [{"chunks": [*rng.sample(documents, DOCUMENTS), question]} for _ in firsts]
        blended = statistics.median(_first_token(blend, prompt) for prompt in reordered)
        found["blend"] = statistics.median(slow for slow, _ in firsts) / blended
    return found | decoding(model, options, repeats)


def decoding(model: str, options: dict[str, Any], repeats: int) -> dict[str, float]:
    """Attention's time is what a step takes beyond a dense step after a prompt of one token."""
    with ExitStack() as stack:
        engine = partial(_engine, stack, model, options)
        rounds = 5 * repeats
        dense = engine(None)
        ids = _random_ids(random.Random(1), min(TOKENS, dense.max_model_len - rounds * DECODES - 2))
        runs = {"dense": (dense, ids), "quest": (engine("quest:budget=512"), ids)}
        long = _decode_seconds(runs | {"bare": (engine(None), ids[:1])}, rounds)
        runs = {"dense": (dense, ids[:4096]), "kivi": (engine("kivi:bits=4"), ids[:4096])}
        shorter = _decode_seconds(runs, rounds)
    return {
        "quest": (long["dense"] - long["bare"]) / (long["quest"] - long["bare"]),
        "quest_step": long["dense"] / long["quest"],
        "kivi_step": shorter["dense"] / shorter["kivi"],
    }
