"""Engine keywords of vLLM and nano-vllm that have another name here, or nothing to change."""

from collections.abc import Mapping
from typing import Any

from nanoserve.support import checks

_RENAMED = {"kvcache_block_size": "block_size", "num_kvcache_blocks": "num_blocks"}
# These tune or quieten parts that nanoserve does not have, so every value gives the same result.
_IGNORED = {
    *("disable_log_stats", "disable_custom_all_reduce", "disable_async_output_proc"),
    *("swap_space", "max_seq_len_to_capture", "use_tqdm_on_load"),
}
# The values that describe what nanoserve does anyway, and why it can honour no other.
_FIXED: dict[str, tuple[tuple[object, ...], str]] = {
    "tokenizer_mode": (("auto", "hf", "slow"), "the tokenizer comes from tokenizer.json"),
    "enable_chunked_prefill": ((True,), "chunks change no answer; raise max_num_batched_tokens"),
    "pipeline_parallel_size": ((1,), "use tensor_parallel_size"),
    "data_parallel_size": ((1,), "start one engine for each replica"),
    "distributed_executor_backend": (("mp", "uni"), "ranks are local processes"),
    "cpu_offload_gb": ((0,), "weights stay on their device"),
    "kv_offloading_backend": (("native",), "use kv_offloading_size and kv_cache_dir"),
    "enable_lora": ((False,), "merge the adapter into its base model"),
    "generation_config": (("auto",), "pass SamplingParams to override the model's defaults"),
    "task": (("auto", "generate"), "models only generate and score text"),
    "runner": (("auto", "generate"), "models only generate and score text"),
}
_SPECULATION = ("model", "method", "num_speculative_tokens")
_LOOKUP = ("prompt_lookup_min", "prompt_lookup_max")  # they change the drafts, and no output


def translate(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The same settings, in nanoserve's own keywords."""
    own: dict[str, Any] = {}
    for name, value in keywords.items():
        for own_name, own_value in _translate_one(name, value).items():
            if own.setdefault(own_name, own_value) is None:
                own[own_name] = own_value
            elif own_value is not None and own[own_name] is not own_value:
                raise ValueError(f"{own_name} is given twice, once under another name")
    return own


def _translate_one(name: str, value: Any) -> dict[str, Any]:
    if name in _FIXED and value is not None and value not in _FIXED[name][0]:
        raise ValueError(f"{name}={checks.brief(value)} is not supported: {_FIXED[name][1]}")
    if name in _FIXED or name in _IGNORED:
        return {}
    if name == "speculative_config":
        return {} if value is None else _speculation(value)
    if name in ("max_logprobs", "num_kvcache_blocks") and value == -1:  # no limit
        return {}
    return {_RENAMED.get(name, name): value}


def _speculation(config: Any) -> dict[str, Any]:
    if not isinstance(config, Mapping):
        raise TypeError(f"speculative_config must be a dict, not {checks.brief(config)}")
    checks.known_names("key of speculative_config", config, (*_SPECULATION, *_LOOKUP))
    model, method, count = map(config.get, _SPECULATION)
    checks.one_of("the speculative method", method or "draft_model", ("ngram", "draft_model"))
    model = "ngram" if method == "ngram" or model == "[ngram]" else model
    if model is None:
        raise ValueError("speculative_config needs a model, or the method 'ngram'")
    return {"speculative_model": model, "num_speculative_tokens": count}
