"""The engines that race, each in a worker process, which may be of another environment."""

import importlib.util
import json
import math
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from bench import TEMPERATURES, Figures, Work


@dataclass(frozen=True)
class Contestant:
    engine: str
    model: str
    label: str
    options: dict[str, Any] = field(default_factory=dict)
    python: str = sys.executable
    lead: int = 0  # requests sent ahead of the rest, for engines that cannot share in a cold batch


Generate = Callable[[Work, float], Figures]


def on_gpu(who: Contestant) -> bool:
    wants_cpu = "cpu" in (who.options.get("device"), who.options.get("backend"))
    return not wants_cpu and bool(importlib.import_module("torch").cuda.is_available())


def percentile(values: list[float], share: float) -> float | None:
    return sorted(values)[round(share * (len(values) - 1))] * 1e3 if values else None


def start_nanoserve(who: Contestant) -> Generate:
    from nanoserve import Engine, SamplingParams

    engine = Engine(who.model, **who.options)

    def generate(work: Work, temperature: float) -> Figures:
        engine.reset_prefix_cache()
        before = engine.stats
        start, arrivals = time.perf_counter(), dict[str, list[float]]()
        for prompt, count in work:
            params = SamplingParams(temperature=temperature, max_tokens=count, ignore_eos=True)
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


def start_transformers(who: Contestant) -> Generate:
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    device, dtype = ("cuda", torch.bfloat16) if on_gpu(who) else ("cpu", torch.float32)
    if who.options.get("load_format") == "dummy":
        config = transformers.AutoConfig.from_pretrained(who.model)
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(who.model, dtype=dtype).to(device)

    def generate(work: Work, temperature: float) -> Figures:
        width, most = max(len(prompt) for prompt, _ in work), max(count for _, count in work)
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt, _ in work]).to(device)
        sampling = {"temperature": temperature, "top_k": 0} if temperature else {}
        out = model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            do_sample=temperature > 0,
            min_new_tokens=most,
            max_new_tokens=most,
            pad_token_id=0,
            **sampling,
        ).cpu()
        return {"counts": [min(count, out.shape[1] - width) for _, count in work]}

    return generate


def start_openvino(who: Contestant) -> Generate:
    np, ov, genai = map(importlib.import_module, ("numpy", "openvino", "openvino_genai"))
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_batched_tokens = 2, 256
    scheduler.enable_prefix_caching = True
    pipeline = genai.ContinuousBatchingPipeline(who.model, scheduler, "CPU", who.options)

    def generate(work: Work, temperature: float) -> Figures:
        sampling = {"do_sample": True, "temperature": temperature} if temperature else {}
        prompts = [ov.Tensor(np.array([prompt], np.int64)) for prompt, _ in work]
        configs = [
            genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, **sampling)
            for _, count in work
        ]
        return {
            "counts": [len(out.m_generation_ids[0]) for out in pipeline.generate(prompts, configs)]
        }

    return generate


ENGINES = {
    "nanoserve": start_nanoserve,
    "transformers": start_transformers,
    "openvino": start_openvino,
}


def peak_memory_mb() -> float:
    if sys.platform == "win32":
        import psutil

        return float(psutil.Process().memory_info().peak_wset) / 1e6
    if sys.platform == "linux":  # where ru_maxrss would include the parent's peak
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def run_workload(generate: Generate, lead: int, name: str, work: Work) -> Figures:
    temperature, start = TEMPERATURES.get(name, 0.0), time.perf_counter()
    counts = generate(work[:lead], temperature)["counts"] if lead else []
    figures = generate(work[lead:], temperature)
    seconds = time.perf_counter() - start
    counts += figures.pop("counts")
    if counts != [count for _, count in work]:
        raise RuntimeError(f"the engine generated other numbers of tokens than asked: {counts}")
    rate = sum(counts) / seconds
    return {"seconds": seconds, "tokens_per_s": rate, **figures, "peak_mb": peak_memory_mb()}


def score_long_prompt(who: Contestant) -> Figures:
    from nanoserve import Engine, SamplingParams

    engine, rng = Engine(who.model, **who.options), random.Random(0)
    prompt = [rng.randrange(100, 10_000) for _ in range(min(8000, engine.max_model_len - 1))]
    params = SamplingParams(max_tokens=1, prompt_logprobs=1)
    (out,) = engine.generate(prompt, params, use_tqdm=False)
    return {"peak_mb": peak_memory_mb(), "kv_mb": out.metrics.kv_bytes_peak / 1e6}


def bytes_in(root: object) -> int:
    """Of the arrays and tensors that an object's attributes lead to, other than the KV cache."""
    sizes, seen, pending = {}, set(), [root]
    while pending:
        thing: Any = pending.pop()
        if hasattr(thing, "nbytes"):
            address = thing.data_ptr() if hasattr(thing, "data_ptr") else thing.ctypes.data
            sizes[address] = thing.nbytes
        elif isinstance(thing, list | tuple):
            pending += thing
        elif id(thing) not in seen:
            seen.add(id(thing))
            parts = getattr(thing, "__dict__", None) or {
                n: getattr(thing, n) for n in getattr(thing, "__slots__", ())
            }
            pending += [part for name, part in parts.items() if name not in ("backend", "fused")]
    return sum(sizes.values())


def perplexity(who: Contestant) -> Figures:
    """Of the prose of Python's own help topics, which needs no download."""
    from pydoc_data.topics import topics

    from nanoserve import Engine, SamplingParams

    engine = Engine(who.model, **who.options)
    texts = [" ".join(text.split()) for _, text in sorted(topics.items())]
    prompts = [ids[:1000] for ids in map(engine.get_tokenizer().encode, texts) if len(ids) >= 1000]
    outputs = engine.generate(
        prompts[:8], SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False
    )
    rows = [row for out in outputs for row in out.prompt_logprobs or () if row]
    loss = -statistics.fmean(entry.logprob for row in rows for entry in row.values())
    return {
        "perplexity": math.exp(loss),
        "weight_bytes": bytes_in(engine._open_core().runner.inner.model),
    }


def serve_turns(who: Contestant) -> None:
    """A worker: one JSON line in for each turn, one out. Libraries' own prints go to stderr."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    generate = None
    for line in sys.stdin:
        name, work = json.loads(line)
        if name in ("score", "perplexity"):
            figures = (score_long_prompt if name == "score" else perplexity)(who)
        else:
            generate = generate or ENGINES[who.engine](who)
            figures = run_workload(generate, who.lead, name, work)
        print(json.dumps(figures), file=replies)


def quiet_environment(**extra: str) -> dict[str, str]:
    return {**os.environ, "CI": "true", "DO_NOT_TRACK": "1", **extra}  # CI: no OpenVINO telemetry


@contextmanager
def worker(who: Contestant) -> Iterator[Callable[[str, Work], Figures]]:
    command = [
        who.python,
        str(Path(__file__).parents[1] / "bench.py"),
        "--worker",
        json.dumps(asdict(who)),
    ]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, text=True, env=quiet_environment()
    ) as child:

        def take_turn(name: str, work: Work) -> Figures:
            assert child.stdin and child.stdout
            print(json.dumps([name, work]), file=child.stdin, flush=True)
            reply = child.stdout.readline()
            if not reply:
                raise SystemExit(f"{who.label} failed on {name}; its error is above")
            return dict(json.loads(reply))

        yield take_turn
