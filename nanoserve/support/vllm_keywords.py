"""Keywords of vLLM and nano-vllm that have another name here, or nothing to change."""

from collections.abc import Callable, Mapping
from inspect import signature
from typing import Any

from nanoserve.support import checks

_RENAMED = {"kvcache_block_size": "block_size", "num_kvcache_blocks": "num_blocks"}
# These tune or quieten parts that nanoserve does not have, so every value gives the same result.
_IGNORED = {
    *("disable_log_stats", "disable_custom_all_reduce", "disable_async_output_proc"),
    *("swap_space", "max_seq_len_to_capture", "use_tqdm_on_load"),
    *("enable_chunked_prefill", "compilation_config", "limit_mm_per_prompt"),
    *("enable_auto_tool_choice", "guided_decoding_backend"),
    *("enable_sleep_mode", "max_cpu_loras", "fully_sharded_loras"),
}
# The values that describe what nanoserve does anyway, and why it can honour no other.
Fixed = dict[str, tuple[tuple[object, ...], str]]
_FIXED: Fixed = {
    "tokenizer_mode": (("auto", "hf", "slow"), "the tokenizer comes from tokenizer.json"),
    "hf_overrides": (({},), "edit config.json in a copy of the model's folder"),
    "hf_token": ((True,), "log in with `hf auth login`, or set HF_TOKEN"),
    "pipeline_parallel_size": ((1,), "use tensor_parallel_size"),
    "data_parallel_size": ((1,), "start one engine for each replica"),
    "distributed_executor_backend": (("mp", "uni"), "ranks are local processes"),
    "cpu_offload_gb": ((0,), "weights stay on their device"),
    "kv_offloading_backend": (("native",), "use kv_offloading_size and kv_cache_dir"),
    "generation_config": (("auto",), "pass SamplingParams to override the model's defaults"),
    "task": (("auto", "generate"), "models only generate and score text"),
    "runner": (("auto", "generate"), "models only generate and score text"),
}
_FIXED_IN_CALLS: Fixed = {
    "chat_template_content_format": (("auto", "string"), "templates get each content as a string"),
}
FIXED_IN_SAMPLING: Fixed = {
    "best_of": ((1,), "use n, and choose by cumulative_logprob"),
    "spaces_between_special_tokens": ((True, False), "it must be True or False"),  # no effect
    "logits_processors": (([],), "use logit_bias, allowed_token_ids or bad_words"),
    "guided_decoding": ((), "use structured_outputs=StructuredOutputsParams(...)"),
}
_SPECULATION = ("model", "method", "num_speculative_tokens")
# These change how drafts are made, and no output.
_DRAFTING = ("prompt_lookup_min", "prompt_lookup_max", "draft_tensor_parallel_size")


def translate(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The same settings, in nanoserve's own keywords."""
    own: dict[str, Any] = {}
    for name, value in without_fixed(keywords, _FIXED).items():
        for own_name, own_value in _translate_one(name, value).items():
            if own.setdefault(own_name, own_value) is None:
                own[own_name] = own_value
            elif own_value is not None and own[own_name] is not own_value:
                raise ValueError(f"{own_name} is given twice, once under another name")
    return own


def without_fixed(keywords: Mapping[str, Any], fixed: Fixed) -> dict[str, Any]:
    """The other keywords. A fixed one is refused if it asks for what nanoserve does not do."""
    for name, (values, fix) in fixed.items():
        if (value := keywords.get(name)) is not None and value not in values:
            raise ValueError(f"{name}={checks.brief(value)} is not supported: {fix}")
    return {name: value for name, value in keywords.items() if name not in fixed}


def check_call(method: Callable[..., Any], keywords: Mapping[str, Any]) -> None:
    """Check the keywords that `generate` or `chat` was given beside its own."""
    if unknown := without_fixed(keywords, _FIXED_IN_CALLS):
        checks.known_names("keyword", unknown, list(signature(method).parameters)[:-1])


def _translate_one(name: str, value: Any) -> dict[str, Any]:
    if name in _IGNORED:
        return {}
    if name == "speculative_config":
        return {} if value is None else _speculation(value)
    if name in ("max_logprobs", "num_kvcache_blocks") and value == -1:  # no limit
        return {}
    return {_RENAMED.get(name, name): value}


def _speculation(config: Any) -> dict[str, Any]:
    if not isinstance(config, Mapping):
        raise TypeError(f"speculative_config must be a dict, not {checks.brief(config)}")
    checks.known_names("key of speculative_config", config, (*_SPECULATION, *_DRAFTING))
    model, method, count = map(config.get, _SPECULATION)
    checks.one_of("the speculative method", method or "draft_model", ("ngram", "draft_model"))
    model = "ngram" if method == "ngram" or model == "[ngram]" else model
    if model is None:
        raise ValueError("speculative_config needs a model, or the method 'ngram'")
    return {"speculative_model": model, "num_speculative_tokens": count}
