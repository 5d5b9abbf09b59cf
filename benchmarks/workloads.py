"""What the contestants are given: the models' shapes, and seeded requests."""

import random
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKLOADS = ("throughput", "latency", "prefix", "long")


_DUMMY = {"torch_dtype": "bfloat16", "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 1e6}
SHAPES: dict[str, dict[str, Any]] = {  # for `--shape`: random weights, and nothing to download
    "qwen3-0.6b": {
        **_DUMMY,
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "max_position_embeddings": 40_960,
        "tie_word_embeddings": True,
    },
    "llama-3.1-8b": {
        **_DUMMY,
        "model_type": "llama",
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 131_072,
    },
}

Work = list[tuple[list[int], int]]  # each request's prompt, and how many tokens it generates
Figures = dict[str, Any]


QUESTIONS = [
    "Explain how a bicycle's gears make it easier to climb a hill.",
    "Write a Python function that merges two sorted lists into one, and explain how it works.",
    "Give me a step-by-step plan for a first visit to Rome that lasts three days.",
]
_NOTICE = (
    "The library on Mill Street will close for repairs on Monday and reopen three weeks later. "
    "Books that are due during that time may be returned to the town hall, and no fines will be "
    "charged. The reading group will meet in the school's music room, at the usual hour. Anyone "
    "who needs a computer can use those at the post office, where the staff have agreed to help. "
    "We thank all readers for their patience, and look forward to showing them the new roof."
)
_CODE = """def summarize(orders):
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        customer = order["customer"]
        price = order["quantity"] * order["unit_price"]
        totals[customer] = totals.get(customer, 0) + price
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    for customer, total in ranked:
        print(f"{customer}: {total:.2f}")
    return ranked"""
EDITS = [
    f"Repeat this notice word for word.\n\n{_NOTICE}",
    f"Rewrite this notice with Friday in place of Monday. Change nothing else.\n\n{_NOTICE}",
    f"Rename the variable totals to sums in this code. Answer with the code alone.\n\n{_CODE}",
]
CHATS = {"natural": QUESTIONS, "natural-sampled": QUESTIONS, "copy": EDITS}  # run one at a time
TEMPERATURES = {"full": 0.6, "natural-sampled": 0.7}


def chat_work(name: str, model: str) -> Work:
    from nanoserve.loading.files import ModelFiles
    from nanoserve.text.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(ModelFiles(model))
    if tokenizer is None:
        raise SystemExit(f"{name} needs a model with a tokenizer")
    chats = [[{"role": "user", "content": text}] for text in CHATS[name]]
    return [(ids, 90) for ids in tokenizer.apply_chat_template(chats, add_generation_prompt=True)]


def make_work(name: str, turn: int = 0, model: str = MODEL) -> Work:
    """Every turn has the same lengths and other ids, so that no cache carries over."""
    if name in CHATS:
        return chat_work(name, model)
    rng = random.Random(0 if name == "full" else f"{name}7")

    def ids(count: int) -> list[int]:
        return [
            rng.randint(0, 10_000) if name == "full" else rng.randrange(100, 10_000)
            for _ in range(count)
        ]

    if name == "full":
        prompts = [ids(rng.randint(100, 1024)) for _ in range(256)]
        work = [(prompt, rng.randint(100, 1024)) for prompt in prompts]
    elif name == "throughput":
        work = [(ids(rng.randint(25, 256)), rng.randint(25, 256)) for _ in range(32)]
    elif name == "serving":  # short chats, and every eighth a long prompt
        lengths = [1024 if i % 8 == 4 else rng.randint(20, 100) for i in range(32)]
        work = [(ids(length), rng.randint(32, 96)) for length in lengths]
    elif name == "prefix":
        shared = ids(592)
        work = [(shared + ids(16), 16) for _ in range(32)]
    else:
        requests, read, written = {
            "latency": (1, 32, 128),
            "long": (1, 4096, 64),
            "warm-up": (4, 40, 8),
        }[name]
        work = [(ids(read), written) for _ in range(requests)]
    return [([token + turn for token in prompt], count) for prompt, count in work]
