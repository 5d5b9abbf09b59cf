"""The runs whose answers are recorded."""

import json

import nanoserve
from nanoserve import SamplingParams
from nanoserve.cli import main
from nanoserve.families import register_family
from nanoserve.policies import SnapKV, TriShape
from tests.release import checkpoint, plugins

PROMPT = [3 + i * 37 % 93 for i in range(45)]
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 0}
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.4}
CUTS = {"top_k": 20, "top_p": 0.9, "min_p": 0.02}
CASES = {
    "greedy": {},
    "sampled": {"sampling": {"temperature": 0.8, "seed": 7, "max_tokens": 16, **PENALTIES, **CUTS}},
    "two completions": {"sampling": {"temperature": 1, "seed": 11, "n": 2}},
    "the engine's seed": {"sampling": {"temperature": 1}, "seed": 5},
    "int8": {"quantization": "int8"},
    "streamingllm": {"kv_policy": "streamingllm:sinks=4,window=12"},
    "quest": {"kv_policy": "quest:budget=16,page=4,dense_layers=0"},
    "tri_shape and snapkv": {
        "kv_policy": [TriShape(sinks=4, window=8, last=4), SnapKV(budget=20, window=4, pool=3)]
    },
    "own family": {"architecture": "AcmeForCausalLM"},
    "own family with every override": {"architecture": "RebuiltForCausalLM"},
    "own prefill reader": {"kv_policy": plugins.Dilated()},
    "own decode reader": {"kv_policy": plugins.AlternatePages()},
    "own evictor": {"kv_policy": plugins.SmallKeys()},
    "own evictor by layer": {"kv_policy": plugins.Heeded()},
}

BATCH = [
    {"prompt": "w5 w6 w7", "temperature": 0, "max_tokens": 6},
    {"custom_id": "unseeded", "prompt": "w8 w9", "max_tokens": 6},
    {"messages": [{"role": "user", "content": "w10 w11"}], "seed": 2, "max_tokens": 6},
    {"url": "/v1/completions", "method": "POST", "body": {"prompt": [12, 13], "max_tokens": 6}},
    {"prompt": "w14", "n": 2, "max_tokens": 6},
    {"custom_id": "bad", "max_tokens": 6},
]
BATCH_FLAGS = [
    *("--backend", "reference", "--device", "cpu", "--kv-cache-dtype", "float32"),
    *("--num-blocks", "64", "--num-threads", "1", "--seed", "3", "--no-enable-prefix-caching"),
]


def start(model, **options):
    usual = {"backend": "reference", "device": "cpu", "kv_cache_dtype": "float32"}
    sizes = {"block_size": 4, "num_blocks": 128, "num_threads": 1}
    return nanoserve.Engine(model, **usual | sizes | options)


def run(folder, architecture="LlamaForCausalLM", jitter=0.0, sampling=None, **options):
    for family in (plugins.Acme, plugins.Rebuilt):
        if architecture in family.architectures:  # not on import: other tests list the families
            register_family(family)
    params = SamplingParams(**GREEDY | (sampling or {}))
    with start(checkpoint.save(folder, architecture, jitter), **options) as engine:
        return engine.generate(PROMPT, params, use_tqdm=False)[0]


def answer(output):
    token_ids = [completion.token_ids for completion in output.outputs]
    logprobs = [
        round(position[token].logprob, 6)
        for completion in output.outputs
        for token, position in zip(completion.token_ids, completion.logprobs, strict=True)
    ]
    return {"token_ids": token_ids, "logprobs": logprobs}


def run_batch(model, target):
    source = target.with_name("in.jsonl")
    source.write_bytes("".join(f"{json.dumps(line)}\n" for line in BATCH).encode())
    assert main(["batch", str(source), "-o", str(target), "-m", str(model), *BATCH_FLAGS]) == 0
    return batch_answers(target)


def batch_answers(target):
    """Each result by its id, without what differs from run to run."""
    answers = {}
    for result in map(json.loads, target.read_text("utf-8").splitlines()):
        assert result["id"] not in answers
        if result["error"]:
            outcome = result["error"]["code"]
        else:
            body = result["response"]["body"]
            outcome = [
                [choice.get("text") or choice["message"]["content"], choice["finish_reason"]]
                for choice in body["choices"]
            ]
        answers[result["id"]] = [result["custom_id"], outcome]
    return answers
