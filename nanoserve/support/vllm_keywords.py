"""Keywords of vLLM, nano-vllm and transformers that have another name here, or nothing to change.

The command line makes a flag of each engine keyword in these tables.
"""

from collections.abc import Callable, Mapping
from inspect import signature
from typing import Any

from nanoserve.support import checks

AUTOMATIC = -1  # as a limit or a size, it leaves the choice to the engine
_MAY_BE_AUTOMATIC = ("max_logprobs", "max_model_len", "num_kvcache_blocks")
_RENAMED = {
    "kvcache_block_size": "block_size",
    "num_kvcache_blocks": "num_blocks",
    "num_gpu_blocks_override": "num_blocks",
    "torch_dtype": "dtype",
    "cache_dir": "download_dir",
}
# These tune or quieten parts that nanoserve does not have, so every value gives the same result.
_IGNORED_SWITCHES = (
    *("disable_log_stats", "disable_log_requests", "disable_custom_all_reduce"),
    *("disable_async_output_proc", "disable_cascade_attn", "disable_hybrid_kv_cache_manager"),
    *("enable_chunked_prefill", "enable_auto_tool_choice"),
    *("enable_sleep_mode", "fully_sharded_loras", "skip_mm_profiling", "low_cpu_mem_usage"),
    *("enable_log_requests", "enable_reasoning", "enable_dbo", "kv_cache_metrics"),
)
_IGNORED = (
    *_IGNORED_SWITCHES,
    *("swap_space", "max_seq_len_to_capture", "compilation_config", "optimization_level"),
    *("cudagraph_capture_sizes", "max_cudagraph_capture_size", "max_parallel_loading_workers"),
    *("limit_mm_per_prompt", "mm_processor_kwargs", "mm_processor_cache_gb", "code_revision"),
    *("guided_decoding_backend", "max_cpu_loras", "served_model_name"),
    *("prefix_caching_hash_algo", "safetensors_load_strategy", "ubatch_size"),
    *("mamba_block_size", "mamba_cache_mode", "tokenizer_pool_size", "num_lookahead_slots"),
)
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
    "task": (("auto", "generate", "embed", "score"), "the checkpoint says what a model can do"),
    "runner": (("auto", "generate", "pooling"), "the checkpoint says what a model can do"),
    "override_generation_config": (({},), "pass SamplingParams to override the model's defaults"),
    "rope_scaling": (({},), "edit config.json in a copy of the model's folder"),
    "config_format": (("auto", "hf"), "the model is described by config.json or a GGUF file"),
    "model_impl": (("auto", "vllm"), "every model runs on nanoserve's own layers"),
    "lora_dtype": (("auto",), "the back end chooses the adapters' type"),
    "mamba_cache_dtype": (("auto",), "the back end chooses the type of a recurrent state"),
    "mamba_ssm_cache_dtype": (("auto",), "the back end chooses the type of a recurrent state"),
    "attention_backend": (("auto",), "use backend"),
    "device_map": (("auto",), "use device, or tensor_parallel_size"),
    "token": ((True,), "log in with `hf auth login`, or set HF_TOKEN"),
    "max_seq_length": ((), "use max_model_len"),
    "max_new_tokens": ((), "use max_tokens, which is a sampling parameter"),
    "data_parallel_size_local": ((1,), "start one engine for each replica"),
    "decode_context_parallel_size": ((1,), "use tensor_parallel_size"),
    "tool_parser_plugin": (("",), "tool_call_parser chooses among the built-in formats"),
    "reasoning_parser_plugin": (("",), "reasoning_parser chooses among the built-in formats"),
}
_FIXED_SWITCHES: Fixed = {
    "enable_expert_parallel": ((False,), "use tensor_parallel_size"),
    "enable_eplb": ((False,), "there is no expert parallelism to balance"),
    "enable_prompt_embeds": ((False,), "a prompt is text or token ids"),
    "calculate_kv_scales": ((False,), "leave it out, and choose only kv_cache_dtype"),
    "load_in_4bit": ((False,), "use quantization='int4'"),
    "load_in_8bit": ((False,), "use quantization='int8'"),
}
_FIXED_IN_CALLS: Fixed = {
    "chat_template_content_format": (("auto", "string"), "templates get each content as a string"),
}
FIXED_IN_SAMPLING: Fixed = {
    "best_of": ((1,), "use n, and choose by cumulative_logprob"),
    "spaces_between_special_tokens": ((True, False), "it must be True or False"),  # no effect
    "guided_decoding": ((), "use structured_outputs=StructuredOutputsParams(...)"),
}
_SECRETS = ("hf_token", "token")  # an error may end up in a log
_SPECULATION = ("model", "method", "num_speculative_tokens")
# These change how drafts are made, and no output.
_DRAFTING = ("prompt_lookup_min", "prompt_lookup_max", "draft_tensor_parallel_size")

SWITCHES = (*_IGNORED_SWITCHES, *_FIXED_SWITCHES)  # those that are only true or false
ENGINE_KEYWORDS = (*_RENAMED, *_IGNORED, *_FIXED, *_FIXED_SWITCHES, "speculative_config")


def translate(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The same settings, in nanoserve's own keywords."""
    translated: dict[str, Any] = {}
    for name, value in without_fixed(keywords, _FIXED | _FIXED_SWITCHES).items():
        for our_name, our_value in _translate_one(name, value).items():
            if translated.get(our_name) is None:
                translated[our_name] = our_value
            elif our_value is not None and translated[our_name] != our_value:
                raise ValueError(f"{our_name} is given twice, once under another name")
    return translated


def without_fixed(keywords: Mapping[str, Any], fixed: Fixed) -> dict[str, Any]:
    """The other keywords. A fixed one is refused if it asks for what nanoserve does not do."""
    for name, (values, fix) in fixed.items():
        if (value := keywords.get(name)) is not None and value not in values:
            shown = "..." if name in _SECRETS else checks.brief(value)
            raise ValueError(f"{name}={shown} is not supported: {fix}")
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
    if name in _MAY_BE_AUTOMATIC and value == AUTOMATIC:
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
