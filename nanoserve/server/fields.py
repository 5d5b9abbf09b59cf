"""Which fields a request may have: OpenAI's, and the further ones that clients send to vLLM.

Every field is either supported, ignored because it is known to be harmless, or refused by name.
"""

from dataclasses import fields
from typing import Any

from nanoserve.sampling_params import SamplingParams
from nanoserve.server.errors import ApiError, unsupported
from nanoserve.server.json_text import Json
from nanoserve.server.limits import MAX_CHARACTERS, MAX_ITEMS

_PYTHON_ONLY = {"logprobs", "prompt_logprobs", "detokenize"}  # the API has its own `logprobs`
SAMPLING = {field.name for field in fields(SamplingParams)} - _PYTHON_ONLY
_SHARED = {
    *SAMPLING,
    "model",
    "logprobs",
    "stream",
    "stream_options",
    "cache_salt",
    "response_format",
    "return_token_ids",
}
_TEXT = {*_SHARED, "prompt", "echo", "add_special_tokens", "kv_boundary"}
_CHAT = {
    *_SHARED,
    *("messages", "max_completion_tokens", "top_logprobs", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message", "reasoning_effort", "documents"),
    *("tools", "tool_choice", "parallel_tool_calls"),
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
    "priority": [0],
    "include_reasoning": [True],
    "truncation_side": ["left"],
    "return_tokens_as_token_ids": [False],
    "return_prompt_text": [False],
    "logits_processors": [[]],
    "mm_processor_kwargs": [{}],
    "media_io_kwargs": [{}],
    "vllm_xargs": [{}],
}
# Lists of tools, and the field that can forbid calling them.
_TOOL_CHOICES = {"tools": "tool_choice", "functions": "function_call"}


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
            if name.startswith("guided_"):
                raise unsupported(name, fix="use structured_outputs")
            if name not in _TOOL_CHOICES:
                raise unsupported(name)
            if body.get(choice := _TOOL_CHOICES[name]) != "none":
                raise unsupported(name, fix=f"use tools in a chat, or set {choice} to 'none'")


def _check_size(name: str, value: Any) -> None:
    if name in MAX_ITEMS and isinstance(value, list | dict) and len(value) > MAX_ITEMS[name]:
        message = f"{name} has {len(value)} items, and the limit is {MAX_ITEMS[name]}"
        raise ApiError(400, message, param=name)
    if limit := MAX_CHARACTERS.get(name):
        items = value if name in MAX_ITEMS and isinstance(value, list) else [value]
        if any(isinstance(item, str) and len(item) > limit for item in items):
            message = f"a {name} string is over the limit of {limit} characters"
            raise ApiError(400, message, param=name)
