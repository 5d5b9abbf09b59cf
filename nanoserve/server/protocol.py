"""Parses the body of an OpenAI request into an `ApiRequest`: token ids and checked parameters.

This is the slow part of accepting a request, and it needs no lock, so any thread may do it. Every
field is either supported, ignored because it is known to be harmless, or refused by name.
"""

import json
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from nanoserve.processing.inputs import PromptTooLongError
from nanoserve.sampling_params import SamplingParams
from nanoserve.support import checks

if TYPE_CHECKING:
    from nanoserve.engine import Engine

MAX_BODY = 4 * 2**20
MAX_CHOICES, MAX_TOP_LOGPROBS, MAX_STOP_LENGTH = 256, 20, 256
MAX_ITEMS = {
    "stop": 16,
    "messages": 2048,
    "logit_bias": 1024,
    "stop_token_ids": 1024,
    "allowed_token_ids": 1024,
}

_SAMPLING = {field.name for field in fields(SamplingParams)} - {"logprobs", "prompt_logprobs"}
_SHARED = {*_SAMPLING, "model", "logprobs", "stream", "stream_options", "cache_salt"}
_TEXT = {*_SHARED, "prompt", "echo"}
_CHAT = {*_SHARED, "messages", "max_completion_tokens", "top_logprobs", "chat_template_kwargs"}
_HARMLESS = {
    *("user", "safety_identifier", "metadata", "store", "service_tier", "parallel_tool_calls"),
    *("prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
# Clients may not set these; a chat template in particular is executable code.
_RESERVED_VARIABLES = {
    *("messages", "conversation", "self", "tokenize", "chat_template"),
    *("add_generation_prompt", "continue_final_message"),
}
# Unsupported fields, and the values that are accepted because they have no effect.
_NEUTRAL: dict[str, list[Any]] = {
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "suffix": [""],
    "echo": [False],
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.status, self.code = status, code
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class ApiRequest:
    """One request to the API. Completion `i` of prompt `p` is its choice number `p * n + i`."""

    chat: bool
    prompts: list[list[int]]
    echoes: list[str] | None  # each prompt's text, if the answer starts with it
    params: SamplingParams
    cache_salt: str | None
    stream: bool
    stream_usage: bool

    @property
    def size(self) -> int:
        return len(self.prompts) * self.params.n


def read_object(data: str | bytes, name: str) -> dict[str, Any]:
    """A JSON object without its nulls, which stand for fields left out."""
    try:
        return present(json.loads(data), name)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"{name} is not valid JSON: {error}") from None


def present(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ApiError(400, f"{name} must be a JSON object, not {checks.brief(value)}")
    return {key: item for key, item in value.items() if item is not None}


def parse_request(engine: "Engine", body: dict[str, Any], *, chat: bool) -> ApiRequest:
    _check_fields(body, chat)
    body = {name: _whole(value) for name, value in body.items()}
    try:
        params = _sampling(engine.get_default_sampling_params(), body, chat)
        given, variables = _conversation(body) if chat else (_prompts(body["prompt"]), None)
        if len(given) * params.n > MAX_CHOICES:
            asked = f"n={params.n} for {len(given)} prompts"
            raise ValueError(f"{asked} is over the limit of {MAX_CHOICES} choices a request")
        prompts = [
            _tokenize(engine, i, prompt, params, variables) for i, prompt in enumerate(given)
        ]
        if params.logprobs is not None:
            engine.get_tokenizer()  # refuses if there is none: the API names tokens by their text
        options = present(body.get("stream_options", {}), "stream_options")
        echo = checks.flag("echo", body.get("echo", False))
        return ApiRequest(
            chat=chat,
            prompts=prompts,
            echoes=[_text(engine, prompt, params) for prompt in given] if echo else None,
            params=params,
            cache_salt=body.get("cache_salt"),
            stream=checks.flag("stream", body.get("stream", False)),
            stream_usage=checks.flag("include_usage", options.get("include_usage", False)),
        )
    except (TypeError, ValueError) as error:
        raise ApiError(400, str(error)) from None


def _whole(value: Any) -> Any:
    """Turn 3.0 into 3, because data frames write integers as floats if a column has gaps."""
    exact = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if exact else value


def _check_fields(body: dict[str, Any], chat: bool) -> None:
    required, known = ("messages", _CHAT) if chat else ("prompt", _TEXT)
    if required not in body:
        raise ApiError(400, f"{required} is required", param=required)
    neutral = _NEUTRAL | {"best_of": [1, body.get("n")]}
    for name, value in body.items():
        if name not in known and name not in _HARMLESS and value not in neutral.get(name, ()):
            raise _unsupported(name)
        if name in MAX_ITEMS and isinstance(value, list | dict) and len(value) > MAX_ITEMS[name]:
            message = f"{name} has {len(value)} items, and the limit is {MAX_ITEMS[name]}"
            raise ApiError(400, message, param=name)


def _unsupported(name: str, within: str | None = None) -> ApiError:
    field = checks.brief(name) + (f" in {within}" if within else "")
    message = f"the field {field} is not supported; leave it out"
    return ApiError(400, message, code="unsupported_parameter", param=within or name)


def _sampling(defaults: SamplingParams, body: dict[str, Any], chat: bool) -> SamplingParams:
    given = {name: body[name] for name in _SAMPLING if name in body}
    if "logit_bias" in given:
        biases = present(given["logit_bias"], "logit_bias").items()
        given["logit_bias"] = {int(key) if key.isdecimal() else key: bias for key, bias in biases}
    if chat:
        limit = "max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"
        given["max_tokens"] = checks.integer(limit, body[limit], 0) if limit in body else None
        top = checks.integer("top_logprobs", body.get("top_logprobs", 0), 0, MAX_TOP_LOGPROBS)
        if checks.flag("logprobs", body.get("logprobs", False)):
            given["logprobs"] = top
        elif top:
            raise ValueError("top_logprobs needs logprobs to be true")
    elif body.get("logprobs", False) is not False:
        given["logprobs"] = checks.integer("logprobs", body["logprobs"], 0, MAX_TOP_LOGPROBS)
        given["prompt_logprobs"] = given["logprobs"] if body.get("echo") else None
    if checks.number("top_p", given.get("top_p", 1), 0, 1) == 0:  # OpenAI allows it
        given["top_p"] = 1e-9  # which keeps only the likeliest token
    params = replace(defaults, **given)
    if any(len(stop) > MAX_STOP_LENGTH for stop in params.stop or ()):
        raise ValueError(f"a stop string is over the limit of {MAX_STOP_LENGTH} characters")
    return params


def _conversation(body: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The request's one prompt, as a list, and the variables for the chat template."""
    messages = [present(item, "a message") for item in checks.listed("messages", body["messages"])]
    for message in messages:
        if message.get("role") == "developer":  # OpenAI's newer name, which templates do not know
            message["role"] = "system"
        # A chat template might silently drop these.
        for name in ("tool_calls", "function_call", "audio"):
            if message.get(name):
                raise _unsupported(name, "messages")
        for part in message["content"] if isinstance(message.get("content"), list) else ():
            if (kind := present(part, "a content part").get("type")) != "text":
                raise ValueError(f"content of type {checks.brief(kind)} is not supported")
    variables = present(body.get("chat_template_kwargs", {}), "chat_template_kwargs")
    if reserved := variables.keys() & _RESERVED_VARIABLES:
        raise _unsupported(min(reserved), "chat_template_kwargs")
    return [messages], variables


def _prompts(prompt: Any) -> list[Any]:
    many = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return list(prompt) if many else [prompt]


def _tokenize(
    engine: "Engine", index: int, prompt: Any, params: SamplingParams, variables: Any = None
) -> list[int]:
    """With `variables` for its template, the prompt is a conversation."""
    is_ids = isinstance(prompt, list) and set(map(type, prompt)) <= {int}
    if variables is None and not is_ids and not isinstance(prompt, str):
        raise TypeError(f"prompt {index} must be text or token ids, not {checks.brief(prompt)}")
    inputs = engine._inputs
    try:
        if variables is None:
            tokenized = inputs.tokenize(prompt)
        else:
            tokenized = inputs.tokenize_chat(prompt, chat_template_kwargs=variables)
        inputs.check_length(tokenized, params)
    except PromptTooLongError as error:
        limit = f"the maximum context length is {engine.max_model_len} tokens, output included"
        message = f"prompt {index} is too long: {error.size}, and {limit}"
        raise ApiError(400, message, code="context_length_exceeded") from None
    return tokenized.ids


def _text(engine: "Engine", prompt: str | list[int], params: SamplingParams) -> str:
    if isinstance(prompt, str):
        return prompt
    return engine.get_tokenizer().decode(prompt, params.skip_special_tokens)
