"""What a worker can run besides nanoserve's workloads: the peers, and two measurements.

A peer's environment has no nanoserve, and nanoserve's may have no peers. So each function imports
the engine that it needs.
"""

import importlib
import math
import random
import statistics
from typing import Any

from bench import Contestant, Figures, Generate, Work, on_gpu, peak_memory_mb
from benchmarks.internals import worker_of


def start_transformers(who: Contestant) -> Generate:
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    device, dtype = ("cuda", torch.bfloat16) if on_gpu(who) else ("cpu", torch.float32)
    if who.options.get("load_format") == "dummy":
        config = transformers.AutoConfig.from_pretrained(who.model)
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(who.model, dtype=dtype).to(device)

    def generate(work: Work, temperature: float, **filters: Any) -> Figures:
        width = max(len(prompt) for prompt, _ in work)
        most = max(count for _, count in work)
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt, _ in work]).to(device)
        sampling = {"temperature": temperature, "top_k": 0, **filters} if temperature else {}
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
    scheduler.cache_size = 2
    scheduler.max_num_batched_tokens = 256
    scheduler.enable_prefix_caching = True
    pipeline = genai.ContinuousBatchingPipeline(who.model, scheduler, "CPU", who.options)

    def generate(work: Work, temperature: float, **filters: Any) -> Figures:
        sampling = {"do_sample": True, "temperature": temperature, **filters} if temperature else {}
        prompts = [ov.Tensor(np.array([prompt], np.int64)) for prompt, _ in work]
        configs = [
            genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, **sampling)
            for _, count in work
        ]
        return {
            "counts": [len(out.m_generation_ids[0]) for out in pipeline.generate(prompts, configs)]
        }

    return generate


def score_long_prompt(who: Contestant) -> Figures:
    from nanoserve import Engine, SamplingParams

    engine = Engine(who.model, **who.options)
    rng = random.Random(0)
    prompt = [rng.randrange(100, 10_000) for _ in range(min(8000, engine.max_model_len - 1))]
    params = SamplingParams(max_tokens=1, prompt_logprobs=1)
    (out,) = engine.generate(prompt, params, use_tqdm=False)
    return {"peak_mb": peak_memory_mb(), "kv_mb": out.metrics.kv_bytes_peak / 1e6}


def bytes_in(root: object) -> int:
    """The total size of the arrays and tensors reachable from an object, except the KV cache."""
    sizes = {}
    seen = set()
    pending = [root]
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
    """The model's perplexity on Python's built-in help topics, a text that needs no download."""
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
        "weight_bytes": bytes_in(worker_of(engine).model),
    }
