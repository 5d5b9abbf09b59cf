"""Translates a request to OpenAI's Responses API into a chat completion.

Nothing is stored, so each request brings its whole conversation.
"""

from nanoserve.server import dialect
from nanoserve.server.dialect import Transcript, objects, texts_of
from nanoserve.server.errors import unsupported
from nanoserve.server.json_text import Json, present
from nanoserve.server.responses_tools import CUSTOM_PARAMETER, TOOL_SEARCH, ToolTable, function_name
from nanoserve.support import checks

_KNOWN = (
    *("instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls"),
    *("text", "reasoning", "truncation"),
    # Labels and hints, which no answer has to follow.
    *("store", "include", "metadata", "client_metadata", "user", "safety_identifier"),
    *("service_tier", "stream_options", "max_tool_calls", "context_management"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
_SPELLINGS = {
    "messages": "input",
    "system": "instructions",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
_ITEMS = (
    *("message", "reasoning", "additional_tools"),
    *("function_call", "custom_tool_call", "tool_search_call"),
    *("function_call_output", "custom_tool_call_output", "tool_search_output"),
)
# All but the effort are hints: a reply has the whole of its reasoning, and needs no summary.
_REASONING_KEYS = ("effort", "summary", "generate_summary", "context", "mode")
_ROLES = ("user", "assistant", "system", "developer")


def to_chat(body: Json) -> Json:
    for name in body.keys() & {"previous_response_id", "conversation"}:
        raise unsupported(name, fix="nothing is stored, so send the whole conversation as input")
    chat = dialect.shared_fields(body, ["input"], _KNOWN, _SPELLINGS)
    checks.one_of("truncation", body.get("truncation", "disabled"), ("auto", "disabled"))
    if "message.output_text.logprobs" in checks.listed("include", body.get("include", [])):
        raise unsupported("logprobs", "include", fix="ask for them in a chat completion")
    tools = ToolTable(body)
    chat["messages"] = _messages(body, tools.notice())
    if "max_output_tokens" in body:
        chat["max_tokens"] = checks.integer("max_output_tokens", body["max_output_tokens"], 0)
    reasoning = present(body.get("reasoning", {}), "reasoning")
    checks.known_names("key of reasoning", reasoning, _REASONING_KEYS)
    if effort := reasoning.get("effort"):
        chat["reasoning_effort"] = effort
    if form := present(body.get("text", {}), "text").get("format"):
        form = present(form, "text.format")
        chat["response_format"] = {"type": form.get("type"), "json_schema": form}
    if functions := tools.functions():
        chat["tools"] = functions
    if "tool_choice" in body:
        chat["tool_choice"] = tools.chat_choice(body["tool_choice"])
    if "parallel_tool_calls" in body:
        chat["parallel_tool_calls"] = body["parallel_tool_calls"]
    return chat


def _messages(body: Json, notice: str) -> list[Json]:
    transcript = Transcript()
    if "instructions" in body:
        transcript.add_text("system", "\n".join(texts_of("instructions", body["instructions"])))
    if notice:
        transcript.add_text("system", notice)
    if isinstance(body["input"], str):
        transcript.add_text("user", body["input"])
    else:
        for item in objects("input", body["input"]):
            _add_item(transcript, item)
    return transcript.messages()


def _add_item(transcript: Transcript, item: Json) -> None:
    """An item of the type `additional_tools` adds no message: the `ToolTable` has read it."""
    kind = checks.one_of("the type of an input item", item.get("type", "message"), _ITEMS)
    call_id = item.get("call_id")
    if kind == "message":
        role = checks.one_of("a message's role", item.get("role"), _ROLES)
        text = "\n".join(texts_of("content", item.get("content", [])))
        transcript.add_text(role, text)
    elif kind == "reasoning":
        # Reasoning from OpenAI's own models has only a summary that can be read.
        content = item.get("content") or item.get("summary", [])
        transcript.add_reasoning("\n".join(texts_of("reasoning", content)))
    elif kind == "function_call":
        name = function_name(item, item.get("namespace"))
        transcript.add_call(call_id, name, item.get("arguments", ""))
    elif kind == "custom_tool_call":
        name = function_name(item, item.get("namespace"))
        text = checks.text("the input of a custom tool's call", item.get("input"))
        transcript.add_call(call_id, name, {CUSTOM_PARAMETER: text})
    elif kind == "tool_search_call":
        transcript.add_call(call_id, TOOL_SEARCH, item.get("arguments", {}))
    elif kind == "tool_search_output":
        found = ToolTable({"input": [item]}).functions()
        names = ", ".join(tool["function"]["name"] for tool in found)
        transcript.add_result(call_id, f"Tools found: {names or 'none'}")
    elif kind in ("function_call_output", "custom_tool_call_output"):
        text = dialect.result_text(item.get("output"))
        transcript.add_result(call_id, text, item.get("is_error", False))
