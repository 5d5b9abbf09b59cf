"""What adapters cost a batch, and how long new weights take to arrive."""

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from bench import Contestant, Figures, make_work
from benchmarks.costs import cost, ratio

ADAPTERS = 4
RANK = 16


def _weights(who: Contestant) -> dict[str, Any]:
    """As a trainer has them. Their values do not matter here, so they are not the checkpoint's."""
    import torch
    import transformers

    auto: Any = transformers.AutoModelForCausalLM
    model = auto.from_config(
        transformers.AutoConfig.from_pretrained(who.model), dtype=torch.float32
    )
    return dict(model.named_parameters())


def _save_adapter(folder: Path, weights: dict[str, Any]) -> Path:
    """Random, and on every linear layer of attention and the MLP."""
    import torch
    from safetensors.torch import save_file

    tensors = {}
    for name, weight in weights.items():
        if name.endswith("_proj.weight"):
            module = name.removesuffix(".weight")
            (outputs, inputs) = weight.shape
            tensors[f"{module}.lora_A.weight"] = torch.randn(RANK, inputs) * 0.01
            tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, RANK) * 0.01
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": RANK}))
    return folder


def lora_costs(who: Contestant, repeats: int) -> list[Figures]:
    """`throughput` with an adapter on every request, against an engine without `enable_lora`."""
    from nanoserve import Engine, LoRARequest, SamplingParams

    def seconds(engine: Engine, turn: int, loras: list[Any]) -> float:
        prompts, counts = zip(*make_work("throughput" if turn else "warm-up", turn), strict=True)
        params = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for n in counts]
        each = [loras[i % len(loras)] for i in range(len(prompts))]
        start = time.perf_counter()
        engine.generate(prompts, params, lora_request=each, use_tqdm=False)
        return time.perf_counter() - start

    base, adapted = (Engine(who.model, **who.options, enable_lora=on) for on in (False, True))
    with tempfile.TemporaryDirectory() as folder:
        weights = _weights(who)
        paths = [_save_adapter(Path(folder, str(i)), weights) for i in range(ADAPTERS)]
        loras = [LoRARequest(path.name, i, path) for i, path in enumerate(paths)]
        turns = range(repeats + 1)
        _, *speeds = (seconds(base, turn, [None]) / seconds(adapted, turn, loras) for turn in turns)
    what = f"throughput with {ADAPTERS} adapters of rank {RANK}: speed against none"
    return [ratio(what, statistics.median(speeds), 0.85)]


def update_costs(who: Contestant, repeats: int) -> list[Figures]:
    from nanoserve import Engine, SamplingParams

    engine = Engine(who.model, **who.options)
    weights = _weights(who)
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        engine.update_weights(weights)
        engine.generate([1], SamplingParams(max_tokens=1), use_tqdm=False)
        times.append(time.perf_counter() - start)
    what = "seconds to update all weights from float32, and get a token"
    return [cost(what, statistics.median(times[1:]), 1)]
