"""What can be combined, and which of it the manual says is refused.

A case is a dict with one value for each dimension.
"""

from nanoserve.families.registry import FAMILIES

# Small enough to bite on a prompt of 15 tokens; kivi's smallest page takes 16.
POLICIES = {
    "a_shape": "a_shape:sinks=2,window=5",
    "tri_shape": "tri_shape:sinks=2,window=5,last=3",
    "minference": "minference:vertical=2,slash=2,span=16,tile=4",
    "rolling": "streamingllm:sinks=2,window=5",
    "streamingllm": "streamingllm:sinks=2,window=5,rolling=false",
    "snapkv": "snapkv:budget=9,window=2,pool=3",
    "pyramidkv": "pyramidkv:budget=9,window=2,pool=3,beta=2",
    "kivi": "kivi:bits=2,group=16,residual=1",
    "blend": "blend:ratio=0.3",
    "quest": "quest:budget=8,page=4,dense_layers=0",
    "retr_attn": "retr_attn:top_k=2,sinks=1,window=2",
    "index": "retr_attn:index=true,top_k=2,scan=2,sinks=1,window=2",
    "h2o": "h2o:budget=9,interval=2,span=2",
    "inf_llm": "inf_llm:sinks=1,window=3,unit=3,units=1,representatives=2,span=2",
    "shadowkv": "shadowkv:budget=4,rank=4,page=2,outliers=1,window=2",
}


def _by_last_token(output_token_ids, logits):
    return logits.roll(sum(output_token_ids[-1:]) % 3)


SAMPLING = {
    "greedy": {"temperature": 0},
    "filtered": {"temperature": 0.8, "top_k": 30, "top_p": 0.9, "min_p": 0.01},
    "steered": {
        "repetition_penalty": 1.3,
        "presence_penalty": 0.4,
        "frequency_penalty": 0.6,
        "logit_bias": {3: 2.0},
        "stop_token_ids": [3, 4],
        "min_tokens": 4,
    },
    "scored": {"prompt_logprobs": 2},
    "grammar": {"structured_outputs": {"regex": r"([(]=[)]|[a-z])+"}},
    "processed": {"logits_processors": [_by_last_token]},
    "pooled": {},  # it also asks for hidden states, and for the probabilities of options
}
# The first values go with everything.
DIMENSIONS = {
    "family": [family.model_type for family in FAMILIES],
    "policy": ["none", *POLICIES],
    "backend": ["reference", "cpu", "triton", "flash3"],
    "block_size": [16, 4, 8],
    "budget": [512, 17, 5],
    "cache": [False, True],
    "tier": ["none", "host", "disk"],
    "pool": ["roomy", "tight"],
    "overlap": [False, True],
    "proposer": ["none", "ngram", "itself", "scripted", "auto", "self"],
    "kv": ["float16", "float32", "fp8"],
    "weights": ["plain", "int8", "int4"],
    "adapters": [False, True],
    "priorities": [False, True],
    "sampling": list(SAMPLING),
    "n": [1, 2],
}
FLASH = {"flash2": "2.8.3", "flash3": "3.0.0"}  # the versions of its stand-ins
INTERPRETED = {"triton", *FLASH}
# The other families have no windows. Blending needs such models, and `Models` makes them so.
ALL_WINDOWS, SOME_WINDOWS = {"mistral"}, {"qwen2", "gemma2", "gemma3_text", "olmo3"}
UNUSUAL = {"gpt_oss", "gemma4_text", "qwen3_5_text", "qwen3_5_moe_text"}  # in their attention
NOT_DENSE = {"granitemoe", "olmoe", "mixtral", "qwen3_moe", "gpt_oss"}
NOT_DENSE |= {"qwen3_5_text", "qwen3_5_moe_text"}
# These attend as an earlier family does, so in CI they meet only some policies.
ALIKE = set(DIMENSIONS["family"][DIMENSIONS["family"].index("granite") :])
THEIR_POLICIES = {"none", "blend", "quest"}
_REORDERING = {"minference", "streamingllm", "snapkv", "pyramidkv", "quest", "retr_attn"}
_REORDERING |= {"index", "h2o", "inf_llm", "shadowkv"}
OBSERVING = {"h2o", "inf_llm"}  # they need every query, so they take no prefix from the cache


def rules(case):
    """For a case or a part: whether it breaks each rule, by the words that the manual quotes."""
    family, backend, size = case.get("family"), case.get("backend"), case.get("block_size")
    policies = set(case.get("policy", "none").split("+")) - {"none"}
    together = 16 if "minference" in policies else 2 if policies & OBSERVING else 1
    together += bool(policies & {"snapkv", "pyramidkv", "index"})
    unscorable = {"scored": {"minference", "blend"}, "pooled": {"minference"}}
    cannot_be_copied = bool(backend not in (None, "cpu") or policies or family in NOT_DENSE)
    cannot_be_copied |= case.get("kv") == "float32" or case.get("weights", "plain") != "plain"
    return {
        "needs a dense model": case.get("proposer") == "self" and cannot_be_copied,
        "extends the prefix cache": case.get("tier") == "host"
        and case.get("cache") is False
        and not policies & {"index", "inf_llm", "shadowkv"},
        "stores the prefix cache": case.get("tier") == "disk" and case.get("cache") is False,
        "needs the cache in": backend in FLASH and case.get("kv", "float16") != "float16",
        "needs block_size": backend == "flash2" and size and size < 256,
        "lacks the model's ALiBi": backend == "flash3" and family == "bloom",
        "cannot compute this model's": backend in FLASH and family in UNUSUAL,
        "need ordinary attention": policies and family in UNUSUAL,
        "this model has none": policies and family in ALL_WINDOWS,
        "needs documents whole": "blend" in policies and family in SOME_WINDOWS,
        "learned positions": "blend" in policies and family == "gpt2",
        "where they have no adapter": "blend" in policies and case.get("adapters"),
        "moves keys together": policies & _REORDERING and family == "bloom",
        "multiple of kivi's group": "kivi" in policies and size and size < 16,
        "multiple of block_size": "minference" in policies and size and size > 16,
        "tokens together": case.get("budget", together) < together,
        "has no prompt_logprobs": policies & unscorable.get(case.get("sampling"), set()),
    }


def refusals(case):
    return [words for words, broken in rules(case).items() if broken]


def masks(case):
    """The settings that may do nothing in a case, or a part, each with the one that is to blame."""
    found = {}
    if case.get("overlap") and case.get("sampling") in ("grammar", "processed"):
        found["overlap"] = "sampling"  # a mask or a processor needs the newest token
    if case.get("overlap") and case.get("proposer", "none") != "none":
        found["overlap"] = "proposer"  # drafting needs every token on the host
    if case.get("proposer") == "auto" and case.get("backend", "cpu") != "cpu":
        found["proposer"] = "backend"  # where drafts could change a bit, there are none
    if case.get("cache") and case.get("pool") == "tight":
        found["cache"] = "pool"  # the prefix may be evicted before its twin arrives
    return found
