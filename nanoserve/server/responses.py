"""OpenAI's Responses API. Nothing is stored, so each request brings its whole conversation."""

import time
from itertools import count

from nanoserve.outputs import RequestOutput
from nanoserve.server import dialect
from nanoserve.server.dialect import Block, BlockReply, objects, texts_of
from nanoserve.server.errors import ApiError, unsupported
from nanoserve.server.json_text import Json, present
from nanoserve.server.protocol import ApiRequest
from nanoserve.support import checks

_ECHOED = ("instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls")
_KNOWN = (
    *_ECHOED,
    *("text", "reasoning"),
    # Labels and hints, which no answer has to follow.
    *("store", "include", "metadata", "client_metadata", "user", "safety_identifier"),
    *("service_tier", "truncation", "stream_options", "max_tool_calls", "context_management"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
_ITEMS = ("message", "function_call", "function_call_output", "reasoning")
_STREAMS = {
    "call": "function_call_arguments",
    "reasoning": "reasoning_text",
    "content": "output_text",
}


def to_chat(body: Json) -> Json:
    for name in body.keys() & {"previous_response_id", "conversation"}:
        raise unsupported(name, fix="nothing is stored, so send the whole conversation as input")
    chat = dialect.shared_fields(
        {k: v for k, v in body.items() if (k, v) != ("top_logprobs", 0)}, ["input"], _KNOWN
    )
    given, messages = body["input"], list[Json]()
    items = (
        [{"role": "user", "content": given}] if isinstance(given, str) else objects("input", given)
    )
    for item in [{"role": "system", "content": body.get("instructions")}] * (
        "instructions" in body
    ) + items:
        _add_item(messages, item)
    chat["messages"] = messages
    if "max_output_tokens" in body:
        chat["max_tokens"] = checks.integer("max_output_tokens", body["max_output_tokens"], 0)
    if effort := present(body.get("reasoning", {}), "reasoning").get("effort"):
        chat["reasoning_effort"] = effort
    if form := present(body.get("text", {}), "text").get("format"):
        form = present(form, "text.format")
        chat["response_format"] = {"type": form.get("type"), "json_schema": form}
    # Tools of other types, such as web search, are ones that OpenAI's servers run.
    tools = [
        tool for tool in objects("tools", body.get("tools", [])) if tool.get("type") == "function"
    ]
    if tools:
        functions = ({key: x for key, x in tool.items() if key != "type"} for tool in tools)
        chat["tools"] = [{"type": "function", "function": function} for function in functions]
    return chat | {
        name: body[name] for name in ("tool_choice", "parallel_tool_calls") if name in body
    }


def _add_item(messages: list[Json], item: Json) -> None:
    kind = checks.one_of("the type of an input item", item.get("type", "message"), _ITEMS)
    if kind == "function_call":
        call = dialect.call(item.get("call_id"), item.get("name"), item.get("arguments", ""))
        return dialect.add_to_assistant(messages, "tool_calls", [call])
    if kind == "function_call_output":
        result = dialect.result_text(item.get("output"))
        return messages.append(
            {"role": "tool", "tool_call_id": item.get("call_id"), "content": result}
        )
    text = "\n".join(texts_of("content", item.get("content", [])))
    if kind == "reasoning":
        return dialect.add_to_assistant(messages, "reasoning", text)
    roles = ("user", "assistant", "system", "developer")
    role = checks.one_of("a message's role", item.get("role"), roles).replace("developer", "system")
    if role == "assistant":
        dialect.add_to_assistant(messages, "content", text)
    elif role == "system" and [m["role"] for m in messages] == ["system"]:
        messages[0]["content"] += "\n\n" + text  # many templates take only one
    else:
        messages.append({"role": role, "content": text})


def _part(block: Block) -> Json:
    part: Json = {"type": _STREAMS[block.kind], "text": block.text}
    return part | {"annotations": []} if block.kind == "content" else part


class ResponsesReply(BlockReply):
    def __init__(self, model: str, request: ApiRequest, body: Json) -> None:
        super().__init__(request)
        self._id, self._numbers, self._items = dialect.new_id("resp"), count(), list[Json]()
        self._head = {
            **{
                "id": self._id,
                "object": "response",
                "created_at": int(time.time()),
                "model": model,
            },
            **{"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "store": False},
            **{"temperature": request.params.temperature, "top_p": request.params.top_p},
            **{name: body[name] for name in _ECHOED if name in body},
            **{"error": None, "incomplete_details": None, "usage": None},
        }

    def write(self, content: Json) -> str:
        kind = f"response.{content['type']}"
        return super().write(content | {"type": kind, "sequence_number": next(self._numbers)})

    def begin(self) -> list[Json]:
        response = self._head | {"status": "in_progress", "output": []}
        return [{"type": kind, "response": response} for kind in ("created", "in_progress")]

    def open(self, block: Block) -> list[Json]:
        added = {"type": "output_item.added", "output_index": block.index}
        events = [added | {"item": self._item(block, "in_progress")}]
        return events + [self._about(block, "content_part.added", part=_part(block))] * (
            block.kind != "call"
        )

    def grow(self, block: Block, text: str) -> Json:
        return self._about(block, f"{_STREAMS[block.kind]}.delta", delta=text)

    def close(self, block: Block, *, cut: bool) -> list[Json]:
        self._items.append(item := self._item(block, "incomplete" if cut else "completed"))
        done = f"{_STREAMS[block.kind]}.done"
        if block.kind == "call":
            events = [self._about(block, done, name=block.name, arguments=block.text)]
        else:
            events = [self._about(block, done, text=block.text)]
            events.append(self._about(block, "content_part.done", part=_part(block)))
        return [*events, {"type": "output_item.done", "output_index": block.index, "item": item}]

    def end(self, output: RequestOutput) -> list[Json]:
        response = self.whole(output)
        return [{"type": response["status"], "response": response}]

    def whole(self, output: RequestOutput) -> Json:
        read, written = len(output.prompt_token_ids), len(output.token_ids)
        usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        cached = {"cached_tokens": output.num_cached_tokens, "cache_write_tokens": 0}
        details = {"input_tokens_details": cached, "output_tokens_details": {"reasoning_tokens": 0}}
        response = self._head | {
            "status": "completed",
            "output": self._items,
            "usage": usage | details,
        }
        if output.finish_reason != "stop":
            response |= {
                "status": "incomplete",
                "incomplete_details": {"reason": "max_output_tokens"},
            }
        return response

    def error_events(self, error: ApiError) -> str:
        cause = {"code": "server_error", "message": str(error)}
        response = self._head | {"status": "failed", "output": self._items, "error": cause}
        opening = "" if self._begun else "".join(map(self.write, self.begin()))
        return opening + self.write({"type": "failed", "response": response})

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": f"{self._id}_{block.index}", "status": status}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return item | {"type": "function_call"} | call
        item["content"] = [] if status == "in_progress" else [_part(block)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _about(self, block: Block, kind: str, **fields: object) -> Json:
        place: Json = {"item_id": f"{self._id}_{block.index}", "output_index": block.index}
        place |= {} if block.kind == "call" else {"content_index": 0}
        place |= {"logprobs": []} if kind.startswith("output_text") else {}
        return {"type": kind, **place, **fields}
