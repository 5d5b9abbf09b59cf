"""What each KV policy saves on an 8,000-token prompt, against dense attention in the same run."""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from benchmarks.internals import runner_of
from nanoserve import Engine, RequestOutput, SamplingParams

TOKENS, DOCUMENTS, QUESTION, DECODES = 8000, 8, 32, 16


def _generate(engine: Engine, prompt: Any, count: int = 1) -> RequestOutput:
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    return engine.generate(prompt, params, use_tqdm=False)[0]


def _first_token(engine: Engine, prompt: Any) -> float:
    return _generate(engine, prompt).metrics.time_to_first_token or 0.0


@contextmanager
def _timing(owner: type, name: str) -> Iterator[list[float]]:
    """Record how many seconds each call of a method takes."""
    method, seconds = getattr(owner, name), list[float]()

    def timed(*args: Any) -> Any:
        start = time.perf_counter()
        result = method(*args)
        seconds.append(time.perf_counter() - start)
        return result

    with mock.patch.object(owner, name, timed):
        yield seconds


def _decode_attention(engine: Engine, prompt: list[int], owner: type) -> float:
    """Seconds per decode step spent in `owner.attend`, including a policy's choice of pages."""
    engine.add_request(prompt, SamplingParams(max_tokens=DECODES + 1, ignore_eos=True))
    while not engine.step().deltas:
        pass
    with _timing(owner, "attend") as seconds:
        while engine.has_unfinished_requests():
            engine.step()
    return sum(seconds) / DECODES


def savings(model: str, options: dict[str, Any], repeats: int) -> dict[str, float]:
    from nanoserve.policies.runtime.forward import _Step

    def ratio(first: Callable[[], float], second: Callable[[], float], times: int) -> float:
        return statistics.median(first() / second() for _ in range(times))

    def fresh_ids() -> list[int]:
        return [rng.randrange(100, 10_000) for _ in range(tokens)]

    def engine(policy: str | None) -> Engine:
        made = stack.enter_context(Engine(model, **options, kv_policy=policy, num_blocks=2048))
        _generate(made, {"chunks": [[1] * 40, [2] * 600]}, 3)
        return made

    rng, found = random.Random(0), dict[str, float]()
    with ExitStack() as stack:
        dense, shaped = engine(None), engine("a_shape:sinks=64,window=512")
        tokens, firsts = min(TOKENS, dense.max_model_len - DECODES - 1), []
        for _ in range(repeats):
            ids = fresh_ids()
            whole = _generate(dense, ids).metrics
            firsts.append((whole.time_to_first_token or 0.0, _first_token(shaped, ids)))
        found["a_shape"] = statistics.median(slow / fast for slow, fast in firsts)

        for policy in ("snapkv:budget=512", "pyramidkv:budget=512", "kivi:bits=4"):
            with engine(policy) as small:
                held = _generate(small, ids).metrics.kv_bytes_final
            found[policy.partition(":")[0]] = held / whole.kv_bytes_final

        quest = engine("quest:budget=512")
        attention = runner_of(dense).model.layers[0].mixer.attention
        # Run the same kernels layer by layer from Python, so that attention can be timed alone.
        runner_of(dense).model.fused = None
        found["quest"] = ratio(
            lambda: _decode_attention(dense, ids, type(attention)),
            lambda: _decode_attention(quest, ids, _Step),
            3 * repeats,
        )

        blend, size = engine("blend:ratio=0.15"), (tokens - QUESTION) // DOCUMENTS
        *documents, question = [ids[i * size : (i + 1) * size] for i in range(DOCUMENTS + 1)]
        _generate(blend, {"chunks": [*documents, question]})
        reordered = [{"chunks": [*rng.sample(documents, DOCUMENTS), question]} for _ in firsts]
        blended = statistics.median(_first_token(blend, prompt) for prompt in reordered)
        found["blend"] = statistics.median(slow for slow, _ in firsts) / blended
    return found
