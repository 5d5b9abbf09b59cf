"""Anthropic's Messages API."""

import json
from contextlib import suppress
from typing import Any

from nanoserve.outputs import RequestOutput
from nanoserve.server import dialect
from nanoserve.server.dialect import Block, BlockReply, objects, texts_of
from nanoserve.server.errors import ApiError
from nanoserve.server.json_text import Json, present
from nanoserve.server.protocol import ApiRequest
from nanoserve.support import checks

_KNOWN = (
    *("max_tokens", "system", "stop_sequences", "tools", "tool_choice", "thinking"),
    *("output_config", "output_format"),
    # Labels and hints, which no answer has to follow.
    *("metadata", "service_tier", "cache_control", "context_management", "inference_geo", "speed"),
    *("diagnostics", "user_profile_id", "workspace_id"),
)
# Claude Code starts its system prompt with this line, which changes and would defeat the cache.
_BILLING = "x-anthropic-billing-header"
_CHOICES = {"auto": "auto", "any": "required", "none": "none", "tool": ""}
_ERRORS = {401: "authentication", 404: "not_found", 429: "rate_limit", 408: "timeout"}


def to_chat(body: Json, *, counting: bool = False) -> Json:
    chat = dialect.shared_fields(
        body, ["messages"] if counting else ["messages", "max_tokens"], _KNOWN
    )
    texts = texts_of("system", body.get("system", []))
    system = [text.partition("\n")[2] if text.startswith(_BILLING) else text for text in texts]
    messages = [{"role": "system", "content": "\n".join(filter(None, system))}] * any(system)
    for message in objects("messages", body["messages"]):
        _add_message(messages, message)
    chat |= {"messages": messages, "max_tokens": body.get("max_tokens", 1)}
    if messages and messages[-1]["role"] == "assistant" and messages[-1]["content"]:
        chat["continue_final_message"] = True
    if "stop_sequences" in body:
        chat["stop"] = body["stop_sequences"]
    if "thinking" in body:
        wanted = present(body["thinking"], "thinking").get("type") != "disabled"
        given = present(chat.get("chat_template_kwargs", {}), "chat_template_kwargs")
        chat["chat_template_kwargs"] = {"enable_thinking": wanted} | given
    config = present(body.get("output_config", {}), "output_config")
    if form := config.get("format", body.get("output_format")):
        form = present(form, "output_config.format")
        chat["response_format"] = {"type": form.get("type"), "json_schema": form}
    return chat | _tools(body)


def _add_message(messages: list[Json], message: Json) -> None:
    role = checks.one_of("a message's role", message.get("role"), ("user", "assistant", "system"))
    content, texts = message.get("content"), list[str]()
    blocks = (
        [{"type": "text", "text": content}]
        if isinstance(content, str)
        else objects("content", content)
    )
    for block in blocks:
        kind = block.get("type")
        if kind == "tool_result":
            result = dialect.result_text(block.get("content", ""))
            messages.append(
                {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": result}
            )
        elif kind == "tool_use":
            call = dialect.call(block.get("id"), block.get("name"), block.get("input", {}))
            dialect.add_to_assistant(messages, "tool_calls", [call])
        elif kind == "thinking":
            dialect.add_to_assistant(messages, "reasoning", checks.text(kind, block.get(kind)))
        elif kind != "redacted_thinking":
            texts += texts_of("content", [block])
    if role == "assistant":
        dialect.add_to_assistant(messages, "content", "\n".join(texts))
    elif texts:
        messages.append({"role": role, "content": "\n".join(texts)})


def _tools(body: Json) -> Json:
    """A tool with a type of its own, such as web search, is one that Anthropic's servers run."""
    functions = [
        {key: tool[key] for key in ("name", "description", "strict") if key in tool}
        | {"parameters": tool.get("input_schema", {})}
        for tool in objects("tools", body.get("tools", []))
        if tool.get("type", "custom") == "custom"
    ]
    choice = present(body.get("tool_choice", {"type": "auto"}), "tool_choice")
    kind = checks.one_of("the type of tool_choice", choice.get("type"), _CHOICES)
    single = checks.flag(
        "disable_parallel_tool_use", choice.get("disable_parallel_tool_use", False)
    )
    chosen = {"tool_choice": _CHOICES[kind] or {"name": choice.get("name")}}
    tools = [{"type": "function", "function": function} for function in functions]
    return chosen | {"parallel_tool_calls": not single} | ({"tools": tools} if tools else {})


def error_body(error: ApiError) -> Json:
    kind = _ERRORS.get(error.status, "invalid_request" if error.status < 500 else "api") + "_error"
    kind = "request_too_large" if error.status == 413 else kind
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def _content(block: Block) -> Json:
    if block.kind == "call":
        arguments: Any = None
        with suppress(ValueError, RecursionError):  # the protocol has no place for broken JSON
            arguments = json.loads(block.text, parse_constant=str)
        arguments = arguments if isinstance(arguments, dict) else {}
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


class MessagesReply(BlockReply):
    def __init__(self, model: str, request: ApiRequest) -> None:
        super().__init__(request)
        self._head = {
            "id": dialect.new_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": model,
        }

    def begin(self) -> list[Json]:
        usage = {"input_tokens": len(self.request.prompts[0]), "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": self._head | empty}]

    def open(self, block: Block) -> list[Json]:
        return [
            {"type": "content_block_start", "index": block.index, "content_block": _content(block)}
        ]

    def grow(self, block: Block, text: str) -> Json:
        kind, key = {
            "call": ("input_json_delta", "partial_json"),
            "reasoning": ("thinking_delta", "thinking"),
            "content": ("text_delta", "text"),
        }[block.kind]
        return {
            "type": "content_block_delta",
            "index": block.index,
            "delta": {"type": kind, key: text},
        }

    def close(self, block: Block, *, cut: bool) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def end(self, output: RequestOutput) -> list[Json]:
        ending = {"type": "message_delta", "delta": _ending(output), "usage": _usage(output)}
        return [ending, {"type": "message_stop"}]

    def whole(self, output: RequestOutput) -> Json:
        content = list(map(_content, self.blocks))
        return {**self._head, "content": content, **_ending(output), "usage": _usage(output)}

    def error_events(self, error: ApiError) -> str:
        return self.write(error_body(error))


def _ending(output: RequestOutput) -> Json:
    done = output.outputs[0]
    if isinstance(done.stop_reason, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": done.stop_reason}
    reason = "tool_use" if done.tool_calls else "end_turn"
    return {
        "stop_reason": reason if done.finish_reason == "stop" else "max_tokens",
        "stop_sequence": None,
    }


def _usage(output: RequestOutput) -> Json:
    return {
        "input_tokens": len(output.prompt_token_ids) - output.num_cached_tokens,
        "cache_read_input_tokens": output.num_cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(output.token_ids),
    }
