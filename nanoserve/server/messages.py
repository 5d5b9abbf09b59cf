"""Translates a request to Anthropic's Messages API into a chat completion."""

from typing import Any

from nanoserve.server import dialect
from nanoserve.server.dialect import Transcript, objects, texts_of
from nanoserve.server.json_text import Json, present, to_json
from nanoserve.support import checks

_KNOWN = (
    *("max_tokens", "system", "stop_sequences", "tools", "tool_choice", "thinking"),
    *("output_config", "output_format"),
    # Labels and hints, which no answer has to follow.
    *("metadata", "service_tier", "cache_control", "context_management", "inference_geo", "speed"),
    *("diagnostics", "user_profile_id", "workspace_id"),
)
_SPELLINGS = {
    "stop": "stop_sequences",
    "instructions": "system",
    "response_format": "output_config.format",
    "reasoning_effort": "output_config.effort",
    "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
}
# Claude Code starts its system prompt with this line, which changes and would defeat the cache.
_BILLING = "x-anthropic-billing-header"
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_THINKING = ("enabled", "adaptive", "between_tools", "disabled")


def to_chat(body: Json, *, counting: bool = False) -> Json:
    required = ["messages"] if counting else ["messages", "max_tokens"]
    chat = dialect.shared_fields(body, required, _KNOWN, _SPELLINGS)
    functions, notice = _read_tools(body.get("tools", []))
    messages = _messages(body, notice)
    chat["messages"] = messages
    chat["max_tokens"] = body.get("max_tokens", 1)
    if messages and messages[-1]["role"] == "assistant" and messages[-1]["content"]:
        chat["continue_final_message"] = True
    if "stop_sequences" in body:
        chat["stop"] = body["stop_sequences"]
    if "thinking" in body:
        _apply_thinking(chat, present(body["thinking"], "thinking"))
    config = present(body.get("output_config", {}), "output_config")
    if "effort" in config:
        chat["reasoning_effort"] = config["effort"]
    if form := config.get("format", body.get("output_format")):
        form = present(form, "output_config.format")
        chat["response_format"] = {"type": form.get("type"), "json_schema": form}
    if functions:
        chat["tools"] = functions
    return chat | _tool_choice(present(body.get("tool_choice", {"type": "auto"}), "tool_choice"))


def _apply_thinking(chat: Json, thinking: Json) -> None:
    wanted = checks.one_of("the type of thinking", thinking.get("type"), _THINKING) != "disabled"
    given = present(chat.get("chat_template_kwargs", {}), "chat_template_kwargs")
    chat["chat_template_kwargs"] = {"enable_thinking": wanted} | given
    if not chat["chat_template_kwargs"]["enable_thinking"]:
        chat.setdefault("thinking_token_budget", 0)  # some templates have no such switch
    elif "budget_tokens" in thinking:
        budget = checks.integer("budget_tokens", thinking["budget_tokens"], 0)
        chat.setdefault("thinking_token_budget", budget)


def _messages(body: Json, notice: str) -> list[Json]:
    transcript = Transcript()
    texts = texts_of("system", body.get("system", []))
    texts = [text.partition("\n")[2] if text.startswith(_BILLING) else text for text in texts]
    if any(texts):
        transcript.add_text("system", "\n".join(filter(None, texts)))
    if notice:
        transcript.add_text("system", notice)
    for message in objects("messages", body["messages"]):
        _add_message(transcript, message)
    return transcript.messages()


def _add_message(transcript: Transcript, message: Json) -> None:
    role = checks.one_of("a message's role", message.get("role"), ("user", "assistant", "system"))
    texts: list[str] = []
    for block in dialect.parts("content", message.get("content")):
        kind = block.get("type")
        if kind == "tool_result":
            text = dialect.result_text(block.get("content", ""))
            is_error = block.get("is_error", block.get("status") == "failed")
            transcript.add_result(block.get("tool_use_id"), text, is_error)
        elif kind == "tool_use":
            transcript.add_call(block.get("id"), block.get("name"), block.get("input", {}))
        elif kind == "thinking":
            transcript.add_reasoning(checks.text("thinking", block.get("thinking")))
        elif kind != "redacted_thinking":  # only Anthropic can decrypt that
            texts += texts_of("content", [block])
    if texts or role == "assistant":
        transcript.add_text(role, "\n".join(texts))


def _read_tools(given: Any) -> tuple[list[Json], str]:
    """The functions, and a notice for the model about tools that only Anthropic can run."""
    functions = []
    unavailable = []
    for tool in objects("tools", given):
        kind = checks.text("a tool's type", tool.get("type", "custom"))
        if kind == "custom":
            functions.append({"type": "function", "function": _function(tool)})
        # A search for tools has nothing to find: the model sees deferred tools from the start.
        elif not kind.startswith("tool_search_tool"):
            unavailable.append(kind)
    notice = dialect.unavailable_tools_notice(unavailable, has_other_tools=bool(functions))
    return functions, notice


def _function(tool: Json) -> Json:
    function: Json = {key: tool[key] for key in ("name", "description", "strict") if key in tool}
    function["parameters"] = tool.get("input_schema", {})
    if examples := checks.listed("input_examples", tool.get("input_examples", [])):
        description = checks.text("a tool's description", tool.get("description", ""))
        function["description"] = f"{description}\nExamples of input: {to_json(examples)}".strip()
    return function


def _tool_choice(choice: Json) -> Json:
    kind = checks.one_of("the type of tool_choice", choice.get("type"), (*_CHOICES, "tool"))
    single = choice.get("disable_parallel_tool_use", False)
    return {
        "tool_choice": {"name": choice.get("name")} if kind == "tool" else _CHOICES[kind],
        "parallel_tool_calls": not checks.flag("disable_parallel_tool_use", single),
    }
