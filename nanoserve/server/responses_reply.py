"""Formats an output for OpenAI's Responses API: one whole body, or the events of a stream."""

import json
import time
from itertools import count

from nanoserve.outputs import RequestOutput
from nanoserve.server.blocks import Block, BlockReply, new_id, whole_object
from nanoserve.server.errors import ApiError
from nanoserve.server.json_text import Json, present
from nanoserve.server.protocol import ApiRequest
from nanoserve.server.responses_tools import TOOL_SEARCH, ToolTable

# For each kind of block or tool, the name in the events that carry its text.
_STREAMS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "function": "function_call_arguments",
    "custom": "custom_tool_call_input",
}


class ResponsesReply(BlockReply):
    def __init__(self, model: str, request: ApiRequest, body: Json) -> None:
        super().__init__(request)
        self._id = new_id("resp")
        self._numbers = count()
        self._items: list[Json] = []  # the finished ones
        self._tools = ToolTable(body)
        self._head = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "model": model,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **_settings(request, body, self._tools),
        }

    def write(self, content: Json) -> str:
        kind = f"response.{content['type']}"
        return super().write(content | {"type": kind, "sequence_number": next(self._numbers)})

    def holds_call(self, name: str) -> bool:
        return self._tools.client_tool(name).kind != "function"

    def held_arguments(self, name: str, written: str) -> str | None:
        arguments = whole_object(written)
        if arguments is None:
            return None
        if self._tools.client_tool(name).kind == TOOL_SEARCH:
            return written
        # One string can only be a custom tool's input, whatever the model has called it.
        values = list(arguments.values())
        return values[0] if len(values) == 1 and isinstance(values[0], str) else None

    def begin(self) -> list[Json]:
        return [{"type": kind, "response": self._so_far()} for kind in ("created", "in_progress")]

    def keep_alive(self) -> str:
        """An event, because Codex does not count a comment as a sign of life."""
        return self.write({"type": "in_progress", "response": self._so_far()})

    def open(self, block: Block) -> list[Json]:
        item = self._item(block, "in_progress")
        events = [{"type": "output_item.added", "output_index": block.index, "item": item}]
        if block.kind != "call":
            item["content"] = []
            events.append(self._about(block, "content_part.added", part=_part(block)))
        return events

    def grow(self, block: Block, text: str) -> list[Json]:
        kind = self._kind(block)
        if kind == TOOL_SEARCH:  # only its finished item has the arguments
            return []
        return [self._about(block, f"{_STREAMS[kind]}.delta", delta=text)]

    def close(self, block: Block, *, cut: bool) -> list[Json]:
        item = self._item(block, "incomplete" if cut else "completed")
        self._items.append(item)
        kind = self._kind(block)
        events = []
        if kind == "function":
            done = "function_call_arguments.done"
            events.append(self._about(block, done, name=item["name"], arguments=block.text))
        elif kind == "custom":
            events.append(self._about(block, "custom_tool_call_input.done", input=block.text))
        elif kind != TOOL_SEARCH:
            events.append(self._about(block, f"{_STREAMS[kind]}.done", text=block.text))
            events.append(self._about(block, "content_part.done", part=_part(block)))
        return [*events, {"type": "output_item.done", "output_index": block.index, "item": item}]

    def end(self, output: RequestOutput) -> list[Json]:
        response = self.whole(output)
        return [{"type": response["status"], "response": response}]

    def whole(self, output: RequestOutput) -> Json:
        response = self._head | {"output": self._items, "usage": _usage(output)}
        if output.finish_reason == "stop":
            return response | {"status": "completed", "completed_at": int(time.time())}
        details = {"reason": "max_output_tokens"}
        return response | {"status": "incomplete", "incomplete_details": details}

    def error_events(self, error: ApiError) -> str:
        # Clients send a request again after a server_error, which cannot help with a 400.
        code = "invalid_prompt" if error.status == 400 else "server_error"
        cause = {"code": code, "message": str(error)}
        response = self._head | {"status": "failed", "output": self._items, "error": cause}
        return self.write({"type": "failed", "response": response})

    def _so_far(self) -> Json:
        """A client may put this in the place of what it has collected, so it has the open item."""
        unfinished = [self._item(self.open_block, "in_progress")] if self.open_block else []
        return self._head | {"status": "in_progress", "output": self._items + unfinished}

    def _kind(self, block: Block) -> str:
        return self._tools.client_tool(block.name).kind if block.kind == "call" else block.kind

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": f"{self._id}_{block.index}", "status": status}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "content":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        tool = self._tools.client_tool(block.name)
        item["call_id"] = block.call_id
        if tool.kind == TOOL_SEARCH:
            item["arguments"] = json.loads(block.text or "{}")
            return item | {"type": "tool_search_call", "execution": "client"}
        item["name"] = tool.name
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.kind == "custom":
            return item | {"type": "custom_tool_call", "input": block.text}
        return item | {"type": "function_call", "arguments": block.text}

    def _about(self, block: Block, kind: str, **fields: object) -> Json:
        place: Json = {"item_id": f"{self._id}_{block.index}", "output_index": block.index}
        if block.kind != "call":
            place["content_index"] = 0
        if kind.startswith("output_text"):
            place["logprobs"] = []
        return {"type": kind, **place, **fields}


def _part(block: Block) -> Json:
    part: Json = {"type": _STREAMS[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "content" else part


def _usage(output: RequestOutput) -> Json:
    read = len(output.prompt_token_ids)
    written = len(output.token_ids)
    cached = {"cached_tokens": output.num_cached_tokens, "cache_write_tokens": 0}
    return {
        "input_tokens": read,
        "output_tokens": written,
        "total_tokens": read + written,
        "input_tokens_details": cached,
        "output_tokens_details": {"reasoning_tokens": output.outputs[0].reasoning_tokens},
    }


def _settings(request: ApiRequest, body: Json, tools: ToolTable) -> Json:
    """A response repeats the settings that it was made with, and the protocol requires them all."""
    defaults: Json = {
        "instructions": None,
        "max_output_tokens": None,
        "max_tool_calls": None,
        "metadata": {},
        "parallel_tool_calls": True,
        "prompt_cache_key": None,
        "safety_identifier": None,
        "tool_choice": "auto",
        "truncation": "disabled",
    }
    reasoning = body.get("reasoning", {})
    return {
        **{name: body.get(name, default) for name, default in defaults.items()},
        "tools": list(map(_with_required_keys, tools.offered)),
        "text": {"format": {"type": "text"}} | present(body.get("text", {}), "text"),
        "reasoning": {"effort": reasoning.get("effort"), "summary": reasoning.get("summary")},
        "temperature": request.params.temperature,
        "top_p": request.params.top_p,
        "presence_penalty": request.params.presence_penalty,
        "frequency_penalty": request.params.frequency_penalty,
        "top_logprobs": 0,
        "previous_response_id": None,
        "store": False,
        "background": False,
        "service_tier": "default",
    }


def _with_required_keys(tool: Json) -> Json:
    if tool["type"] == "function":
        return {"description": None, "parameters": None, "strict": False} | tool
    return tool
