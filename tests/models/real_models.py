"""Real models against transformers, apart from CI: python -m tests.models.real_models [MODEL ...]

It downloads 12 GB, and needs 16 GB of memory. For each model it checks the token ids, and then the
log-probabilities of some text: with float32 arithmetic, and with the defaults. The yardstick for
the defaults is transformers with the inputs of its linear layers rounded to bfloat16.
"""

import gc
import sys
from pydoc_data.topics import topics

import tokenizers
import torch
import transformers
from huggingface_hub import hf_hub_download

from nanoserve import Engine
from tests.helpers import greedy, run

MODELS = [
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
]
LENGTH = 256
TOP = 5
TIE = 1e-5  # between two experts' scores. float32's rounding then decides which is chosen


def by_nanoserve(name, ids, **options):
    """For each position, the log-probabilities of the next token and of the likeliest ones."""
    with Engine(name, max_model_len=LENGTH, num_blocks=LENGTH // 16, **options) as engine:
        (output,) = run(engine, ids, greedy(0, prompt_logprobs=TOP))
        texts = list(topics.values())
        encoded = [engine.get_tokenizer().encode(text) for text in texts]
    return output.prompt_logprobs[1:], dict(zip(texts, encoded, strict=True))


def by_transformers(name, ids):
    """Log-probabilities in float32 and with bfloat16 inputs, and the positions before any tie."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    routed = []
    for path, module in model.named_modules():
        if path.endswith(".router"):
            module.register_forward_hook(lambda _, __, out: routed.append(out[0]))

    def logprobs():
        with torch.inference_mode():
            return model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)

    exact, untied = logprobs(), len(ids) - 1
    if routed:
        edge = torch.stack(routed).topk(model.config.num_experts_per_tok + 1).values[..., -2:]
        untied = int(((edge[..., 0] - edge[..., 1]).amin(0) > TIE)[:-1].cumprod(0).sum())
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) or path.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, x: (x[0].bfloat16().float(), *x[1:]))
    return exact, logprobs(), untied


def compare(name):
    trained_with = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    ids = trained_with.encode(topics["class"]).ids[:LENGTH]
    exact, bfloat16, untied = by_transformers(name, ids)
    gc.collect()
    floats, _ = by_nanoserve(name, ids, kv_cache_dtype="float32")
    defaults, encoded = by_nanoserve(name, ids)

    wrong_ids = sum(ours != trained_with.encode(text).ids for text, ours in encoded.items())
    largest = max(
        abs(found.logprob - exact[i, token])
        for i, row in enumerate(floats[:untied])
        for token, found in row.items()
    )
    targets = list(enumerate(ids[1:]))
    ours = sum(abs(defaults[i][t].logprob - exact[i, t]) for i, t in targets) / len(targets)
    theirs = sum(abs(bfloat16[i, t] - exact[i, t]) for i, t in targets) / len(targets)
    print(name)
    print(f"  texts with other ids than tokenizer.json's: {wrong_ids} of {len(encoded)}")
    print(f"  float32: largest error {largest:.1e}, in {untied} of {len(targets)} positions")
    print(f"  defaults: mean error {ours:.4f}, against bfloat16's {theirs:.4f}", flush=True)
    return not wrong_ids and largest < 1e-3 and ours < theirs


def main():
    failed = [name for name in sys.argv[1:] or MODELS if not compare(name)]
    if failed:
        sys.exit(f"These differ from transformers: {', '.join(failed)}")


if __name__ == "__main__":
    main()
