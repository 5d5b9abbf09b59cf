"""An agent's loop: the model calls tools, reads their results, and then answers."""

import json
import sys

from nanoserve import Engine, SamplingParams

PRICES = {"apple": 3, "melon": 11, "pear": 4}
TOOL = {
    "name": "get_price",
    "description": "Look up the price of a fruit, in euros.",
    "parameters": {
        "type": "object",
        "properties": {"fruit": {"type": "string", "enum": list(PRICES)}},
        "required": ["fruit"],
    },
    "strict": True,
}

engine = Engine(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-1.7B-Instruct")
params = SamplingParams(temperature=0, max_tokens=100)
options = {"tools": [{"type": "function", "function": TOOL}], "parallel_tool_calls": False}
messages = [{"role": "user", "content": "How much does a melon cost?"}]

for choice in ("required", "auto", "auto"):
    (output,) = engine.chat(messages, params, tool_choice=choice, use_tqdm=False, **options)
    (reply,) = output.outputs
    print(f"[{output.num_cached_tokens} of {len(output.prompt_token_ids)} prompt tokens cached]")
    if not reply.tool_calls or reply.finish_reason == "length":
        print(reply.content)
        break
    (call,) = reply.tool_calls
    result = f"{PRICES[json.loads(call.arguments)['fruit']]} euros"
    print(f"{call.name}({call.arguments}) -> {result}")
    messages += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
