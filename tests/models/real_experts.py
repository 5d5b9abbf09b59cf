"""A real mixture of experts, apart from CI: python -m tests.models.real_experts

It downloads 2.7 GB, compares log-probabilities with transformers, chats, and calls a tool.
"""

import json

from nanoserve import Engine, SamplingParams
from tests.quantized.answers import error_from_transformers

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "The weather in a city now.", "parameters": CITY}


def main():
    with Engine(MODEL, kv_cache_dtype="float32", max_model_len=1024) as engine:
        error = error_from_transformers(engine, MODEL)
        print(f"Largest error from transformers: {error:.1e}")
        assert error < 1e-3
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
