"""Which fields a request may have: OpenAI's, and the further ones that clients send to vLLM.

Every field is either supported, ignored because it is known to be harmless, or refused by name.
"""

from collections.abc import Collection, Mapping
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

from nanoserve.sampling_params import SamplingParams
from nanoserve.server.errors import ApiError, unsupported
from nanoserve.server.json_text import Json
from nanoserve.server.limits import MAX_CHARACTERS, MAX_ITEMS

# The API has its own `logprobs`.
_PYTHON_ONLY = {"logits_processors", "logprobs", "prompt_logprobs", "detokenize"}
SAMPLING = {field.name for field in fields(SamplingParams)} - _PYTHON_ONLY
_SHARED = {
    *SAMPLING,
    "model",
    "logprobs",
    "stream",
    "stream_options",
    "cache_salt",
    "priority",
    "response_format",
    "return_token_ids",
}
_TEXT = {*_SHARED, "prompt", "echo", "add_special_tokens", "kv_boundary"}
_CHAT = {
    *_SHARED,
    *("messages", "max_completion_tokens", "top_logprobs", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message", "reasoning_effort", "documents"),
    *("tools", "tool_choice", "parallel_tool_calls", "reasoning"),
}
# Labels and hints, which no answer has to follow.
_HARMLESS = {
    *("user", "safety_identifier", "metadata", "store", "service_tier", "parallel_tool_calls"),
    *("prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("verbosity", "reasoning_effort", "request_id", "session_id", "stream_interval"),
    *("spaces_between_special_tokens", "guided_decoding_backend"),
}
# Unsupported fields, and the values that are accepted because they have no effect.
_NEUTRAL: dict[str, list[Any]] = {
    "tools": [[]],  # this and `tool_choice` are supported in a chat
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "suffix": [""],
    "echo": [False],
    "add_special_tokens": [False],  # in a chat, the template writes them
    "detokenize": [True],
    "use_beam_search": [False],
    "early_stopping": [False],
    "length_penalty": [1],
    "include_reasoning": [True],
    "truncation_side": ["left"],
    "return_tokens_as_token_ids": [False],
    "return_prompt_text": [False],
    "logits_processors": [[]],
    "mm_processor_kwargs": [{}],
    "media_io_kwargs": [{}],
    "vllm_xargs": [{}],
}
# The same, in a request for embeddings or for reranking.
_NEUTRAL_IN_POOLING: dict[str, list[Any]] = {
    "add_special_tokens": [True],
    "truncation_side": ["right"],
    "embed_dtype": ["float32"],
    "endianness": ["native", "little"],
    "rank_fields": [["text"]],
    "stream": [False],
}
# Lists of tools, and the field that can forbid calling them.
_TOOL_CHOICES = {"tools": "tool_choice", "functions": "function_call"}
# Switches that a Responses or Messages request may turn off, because they are off already.
_OFF = {
    *("background", "store", "logprobs", "ignore_eos", "return_token_ids"),
    *("include_stop_str_in_output", "continue_final_message", "spaces_between_special_tokens"),
}
# What llama.cpp, Ollama, transformers, TGI and hosted APIs call the fields of a chat completion.
_OTHER_NAMES = {
    "max_tokens": (
        *("max_new_tokens", "num_predict", "n_predict", "max_length", "max_tokens_to_sample"),
        *("max_output_tokens", "max_completion_tokens"),
    ),
    "min_tokens": ("min_new_tokens",),
    "n": ("num_return_sequences", "candidate_count"),
    "seed": ("random_seed",),
    "stop": ("stop_sequences", "stop_strings"),
    "temperature": ("do_sample", "temp"),
    "repetition_penalty": ("repeat_penalty", "rep_pen"),
    "logprobs": ("n_probs",),
    "response_format": ("format", "json_schema", "output_format"),
    "structured_outputs": ("grammar", "regex", "ebnf"),
    "chat_template_kwargs": ("chat_template_args", "template_vars"),
    "chat_template_kwargs.enable_thinking": ("enable_thinking", "think", "thinking"),
    "reasoning_effort": ("effort",),
    "thinking_token_budget": (
        *("thinking_budget", "thinking_budget_tokens", "budget_tokens"),
        *("reasoning_budget", "max_thinking_tokens"),
    ),
}
# What Cohere, Jina, Voyage and Text Embeddings Inference call the fields of those requests.
_POOLING_NAMES = {
    "texts": "documents",
    "top_k": "top_n",
    "return_text": "return_documents",
    "output_dimension": "dimensions",
    **dict.fromkeys(("input_type", "task"), "prompt_name"),
    **dict.fromkeys(("truncate", "truncation", "max_tokens_per_doc"), "truncate_prompt_tokens"),
}
_OUR_NAMES = {other: ours for ours, others in _OTHER_NAMES.items() for other in others}


def has_no_effect(name: str, value: Any) -> bool:
    """For a field that a dialect lacks. Not every false is harmless: `think: false` is not."""
    if name == "top_logprobs":
        return bool(value == 0)
    return value == [] or (value is False and name in _OFF) or value in _NEUTRAL.get(name, ())


def advice(name: str, supported: Collection[str], spellings: Mapping[str, str]) -> str:
    """What to do about an unsupported field. `spellings` has a dialect's names for our fields."""
    if name in ("options", "extra_body"):
        return "put its contents at the top level of the request"
    ours = "structured_outputs" if name.startswith("guided_") else _OUR_NAMES.get(name, name)
    ours = spellings.get(ours, ours)
    outer, _, inner = ours.partition(".")
    if ours != name and outer in supported:
        return f"set {inner} in {outer}" if inner else f"use {ours}"
    nearest = get_close_matches(name[:64], supported, n=1, cutoff=0.85)
    return f"did you mean {nearest[0]}?" if nearest else "leave it out"


def check_fields(body: Json, chat: bool) -> None:
    required, known = ("messages", _CHAT) if chat else ("prompt", _TEXT)
    if required not in body:
        raise ApiError(400, f"{required} is required", param=required)
    neutral = _NEUTRAL | {"best_of": [1, body.get("n")]}
    for name, value in body.items():
        if name in known:
            _check_size(name, value)
        elif name not in _HARMLESS and value not in neutral.get(name, ()):
            if name == "kv_boundary":
                raise unsupported(
                    name, fix="in a chat, set it to true on the context's last message"
                )
            if name not in _TOOL_CHOICES:
                raise unsupported(name, fix=advice(name, known, {}))
            if body.get(choice := _TOOL_CHOICES[name]) != "none":
                raise unsupported(name, fix=f"use tools in a chat, or set {choice} to 'none'")


def check_pooling_fields(body: Json, required: Collection[str], known: Collection[str]) -> None:
    for name in required:
        if name not in body:
            raise ApiError(400, f"{name} is required", param=name)
    for name, value in body.items():
        if name in known:
            _check_size(name, value)
        elif name not in _HARMLESS and value not in _NEUTRAL_IN_POOLING.get(name, ()):
            raise unsupported(name, fix=advice(name, known, _POOLING_NAMES))


def _check_size(name: str, value: Any) -> None:
    if name in MAX_ITEMS and isinstance(value, list | dict) and len(value) > MAX_ITEMS[name]:
        message = f"{name} has {len(value)} items, and the limit is {MAX_ITEMS[name]}"
        raise ApiError(400, message, param=name)
    if limit := MAX_CHARACTERS.get(name):
        items = value if name in MAX_ITEMS and isinstance(value, list) else [value]
        if any(isinstance(item, str) and len(item) > limit for item in items):
            message = f"a {name} string is over the limit of {limit} characters"
            raise ApiError(400, message, param=name)
