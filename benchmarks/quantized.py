"""What a quantised checkpoint costs: memory beside its file's size, and accuracy."""

import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from bench import Contestant, Figures, peak_memory_mb, worker
from benchmarks import llama_cpp
from benchmarks.costs import cost
from benchmarks.limit import checkpoint_of

PASSAGES, LENGTH = 2, 512  # the second half of each passage is scored, as llama-perplexity does


def load(who: Contestant) -> Figures:
    """The model is loaded twice, so that the second time counts no library and no kernel."""
    import psutil

    from nanoserve import Engine

    options = {**who.options, "num_blocks": 1, "skip_tokenizer_init": True}
    first = Engine(who.model, **options)
    before = psutil.Process().memory_info().rss / 1e6
    start = time.perf_counter()
    Path("/proc/self/clear_refs").write_text("5")  # Linux then forgets the peak so far
    with first, Engine(who.model, **options):
        seconds = time.perf_counter() - start
        kept = psutil.Process().memory_info().rss / 1e6
        return {"seconds": seconds, "kept": kept - before, "peak": peak_memory_mb() - before}


def loading_costs(who: Contestant, _: int) -> list[Figures]:
    from nanoserve.features.quantized.gguf.locate import locate

    path = checkpoint_of(who).path
    files = path.glob("*.safetensors") if path.is_dir() else locate(str(path), None, None)
    size = sum(file.stat().st_size for file in files) / 1e6
    with worker(who) as call:
        run = call(load)
    return [
        cost("memory of the weights, relative to their files", run["kept"] / size, 1.15),
        cost("peak memory while loading, relative to the files", run["peak"] / size, 1.5),
        cost("seconds to load the weights", run["seconds"], 60),
    ]


def _text() -> str:
    from pydoc_data.topics import topics

    return " ".join(" ".join(text.split()) for _, text in sorted(topics.items()))[
        : 8 * PASSAGES * LENGTH
    ]


def _logprobs(who: Contestant, **options: Any) -> Any:
    """[passages, scored positions, vocabulary], which is too much for the public API to list."""
    import torch

    from benchmarks.internals import worker_of
    from nanoserve import Engine, SamplingParams

    with Engine(who.model, **who.options | options, max_num_batched_tokens=LENGTH) as engine:
        ids = engine.get_tokenizer().encode(_text())
        model = worker_of(engine).model
        rows = []
        compute = model.logits

        def noting(hidden: Any) -> Any:
            logits = compute(hidden)
            rows.append(logits.log_softmax(-1))
            return logits

        model.logits = noting
        for start in range(0, PASSAGES * LENGTH, LENGTH):
            params = SamplingParams(max_tokens=0, prompt_logprobs=0)
            engine.generate(ids[start : start + LENGTH], params, use_tqdm=False)
    return torch.cat(rows).view(PASSAGES, LENGTH - 1, -1)[:, LENGTH // 2 :]


def _their_logprobs(path: Path) -> Any:
    """llama-perplexity saves each position as a scale, a minimum and 16-bit steps above it."""
    import numpy as np
    import torch

    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text")
        saved = Path(folder, "logits")
        text.write_text(_text(), "utf-8")
        command = [llama_cpp.tool("llama-perplexity"), "-m", path, "-f", text, "--no-escape"]
        command += ["-c", LENGTH, "--chunks", PASSAGES, "--save-all-logits", saved]
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        _, vocabulary, _ = np.fromfile(saved, np.int32, 3, offset=8)
        steps = np.fromfile(saved, np.uint16, offset=20 + 4 * PASSAGES * LENGTH)
    rows = steps.reshape(PASSAGES, LENGTH // 2 - 1, -1)
    scale, least = np.split(rows[..., :4].copy().view(np.float32), 2, -1)
    return torch.from_numpy(rows[..., 4 : 4 + vocabulary] * scale + least)


def divergence_costs(who: Contestant, _: int) -> list[Figures]:
    """Mean KL from float32 arithmetic on the same weights, ours and llama.cpp's."""
    exact = _logprobs(who, kv_cache_dtype="float32")

    def divergence(other: Any) -> float:
        # llama.cpp's file clips very unlikely tokens, so neither side counts those.
        kept = exact > exact.amax(-1, keepdim=True) - 12
        p, q = (x.double().masked_fill(~kept, -1e9).log_softmax(-1) for x in (exact, other))
        return 1000 * float((p.exp() * (p - q).where(kept, 0)).sum(-1).mean())

    theirs = divergence(_their_logprobs(checkpoint_of(who).path))
    return [
        cost("mean KL from float32, in thousandths", divergence(_logprobs(who)), theirs),
        cost("the same for llama.cpp", theirs, 100),
    ]
