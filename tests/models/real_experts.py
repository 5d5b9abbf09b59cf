"""A real mixture of experts, apart from CI: python -m tests.models.real_experts

It downloads 2.7 GB, compares log-probabilities with transformers, chats, and calls a tool.
"""

import json

import torch
import transformers

from bench import EDITS
from nanoserve import Engine, SamplingParams
from tests.helpers import greedy, random_ids, run

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "The weather in a city now.", "parameters": CITY}


def compare(engine, oracle, ids):
    """Only up to where two experts tie: from there on, float32's rounding decides the answer."""
    scores, routers = [], [layer.block_sparse_moe.router for layer in oracle.model.layers]
    hooks = [r.register_forward_hook(lambda _, __, out: scores.append(out[0])) for r in routers]
    with torch.inference_mode():
        expected = oracle(torch.tensor([ids])).logits[0].log_softmax(-1)
    for hook in hooks:
        hook.remove()
    edge = torch.stack(scores).topk(oracle.config.num_experts_per_tok + 1).values[..., -2:]
    count = int(((edge[..., 0] - edge[..., 1]).amin(0) > 1e-5).cumprod(0).sum())
    rows = run(engine, ids, greedy(0, prompt_logprobs=5))[0].prompt_logprobs[1 : count + 1]
    error = max(
        abs(x.logprob - expected[i, t]) for i, row in enumerate(rows) for t, x in row.items()
    )
    print(f"Largest error from transformers, in {count} of {len(ids)} positions: {error:.1e}")
    assert error < 1e-3


def main():
    oracle = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with Engine(MODEL, kv_cache_dtype="float32", max_model_len=128, num_blocks=16) as engine:
        for ids in (random_ids(40), engine.get_tokenizer().encode(EDITS[0])[:100]):
            compare(engine, oracle, ids)
    engine, params = Engine(MODEL, max_model_len=1024), SamplingParams(temperature=0, max_tokens=60)

    def reply(messages, **options):
        (completion,) = engine.chat(messages, params, use_tqdm=False, **options)[0].outputs
        print(completion.text)
        return completion

    assert "Paris" in reply([{"role": "user", "content": "What is the capital of France?"}]).content
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    called = reply(messages, tools=(tools := [{"type": "function", "function": TOOL}]))
    (call,) = called.tool_calls
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})
    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": -7, "sky": "snow"}'}
    assert "7" in reply([*messages, called.message, result], tools=tools).content


if __name__ == "__main__":
    main()
