"""Formats an output for Anthropic's Messages API: one whole body, or the events of a stream."""

import json

from nanoserve.outputs import RequestOutput
from nanoserve.server.blocks import Block, BlockReply, new_id, whole_object
from nanoserve.server.errors import ApiError
from nanoserve.server.json_text import Json
from nanoserve.server.protocol import ApiRequest

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
# For each kind of block, the type of its deltas and the key of their text.
_DELTAS = {
    "call": ("input_json_delta", "partial_json"),
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
}


def error_body(error: ApiError) -> Json:
    default = "invalid_request_error" if error.status < 500 else "api_error"
    cause = {"type": _ERROR_TYPES.get(error.status, default), "message": str(error)}
    return {"type": "error", "error": cause, "request_id": None}


class MessagesReply(BlockReply):
    def __init__(self, model: str, request: ApiRequest) -> None:
        super().__init__(request)
        self._head = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": model}

    def holds_call(self, name: str) -> bool:
        """Anthropic's clients complete unfinished JSON by themselves, and then run the tool."""
        return True

    def held_arguments(self, name: str, written: str) -> str | None:
        return None if whole_object(written) is None else written

    def begin(self) -> list[Json]:
        usage = _usage(read=len(self.request.prompts[0]), cached=0, written=0, thought=0)
        return [{"type": "message_start", "message": self._message([], _ending(None), usage)}]

    def keep_alive(self) -> str:
        return self.write({"type": "ping"})

    def open(self, block: Block) -> list[Json]:
        empty = _content(block)
        return [{"type": "content_block_start", "index": block.index, "content_block": empty}]

    def grow(self, block: Block, text: str) -> list[Json]:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return [{"type": "content_block_delta", "index": block.index, "delta": delta}]

    def close(self, block: Block, *, cut: bool) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def end(self, output: RequestOutput) -> list[Json]:
        ending = self._ending_of(output)
        last = {"type": "message_delta", "delta": ending, "usage": _usage_of(output)}
        return [last, {"type": "message_stop"}]

    def whole(self, output: RequestOutput) -> Json:
        content = list(map(_content, self.blocks))
        return self._message(content, self._ending_of(output), _usage_of(output))

    def error_events(self, error: ApiError) -> str:
        return self.write(error_body(error))

    def _message(self, content: list[Json], ending: Json, usage: Json) -> Json:
        unused = dict.fromkeys(("cache_creation", "inference_geo", "service_tier"))
        return {**self._head, "content": content, **ending, "usage": usage | unused}

    def _ending_of(self, output: RequestOutput) -> Json:
        done = output.outputs[0]
        if isinstance(done.stop_reason, str):
            return _ending("stop_sequence", done.stop_reason)
        if done.finish_reason != "stop":
            return _ending("max_tokens")
        has_calls = any(block.kind == "call" for block in self.blocks)
        return _ending("tool_use" if has_calls else "end_turn")


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "content":
        return {"type": "text", "text": block.text, "citations": None}
    return {
        "type": "tool_use",
        "id": block.call_id,
        "name": block.name,
        "input": json.loads(block.text) if block.pieces else {},  # it is empty when it opens
        "caller": {"type": "direct"},
    }


def _ending(reason: str | None, sequence: str | None = None) -> Json:
    return {
        "stop_reason": reason,
        "stop_sequence": sequence,
        "stop_details": None,
        "container": None,
    }


def _usage_of(output: RequestOutput) -> Json:
    return _usage(
        read=len(output.prompt_token_ids),
        cached=output.num_cached_tokens,
        written=len(output.token_ids),
        thought=output.outputs[0].reasoning_tokens,
    )


def _usage(*, read: int, cached: int, written: int, thought: int) -> Json:
    return {
        "input_tokens": read - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": written,
        "output_tokens_details": {"thinking_tokens": thought},
        "server_tool_use": None,
    }
