"""What the Responses and Messages APIs share. Each is a dialect of chat completions.

Its request is translated into one of those. Its reply is a list of blocks, which a stream opens,
fills and closes.
"""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from nanoserve.asynchronous.tracker import Progress
from nanoserve.outputs import Part, RequestOutput
from nanoserve.server.errors import ApiError, unsupported
from nanoserve.server.json_text import Json, event, json_pieces, present
from nanoserve.server.protocol import ApiRequest
from nanoserve.server.replies import check_outputs, parts_of
from nanoserve.support import checks

# Fields of a chat completion that the dialects lack, and that mean the same in all of them.
SHARED = (
    *("model", "stream", "temperature", "top_p", "top_k", "min_p", "seed"),
    *("repetition_penalty", "chat_template_kwargs", "cache_salt"),
)


def shared_fields(body: Json, required: Collection[str], known: Collection[str]) -> Json:
    for name in required:
        if name not in body:
            raise ApiError(400, f"{name} is required", param=name)
    for name, value in body.items():
        if name not in (*SHARED, *required, *known) and value is not False and value != []:
            raise unsupported(name)
    return {name: body[name] for name in SHARED if name in body}


def objects(name: str, value: Any) -> list[Json]:
    return [present(item, f"each of {name}") for item in checks.listed(name, value)]


def texts_of(name: str, content: Any) -> list[str]:
    """Content is a string, or a list of parts, of which only text is supported."""
    parts = (
        [{"type": "text", "text": content}] if isinstance(content, str) else objects(name, content)
    )
    for part in parts:
        if part.get("type") not in ("text", "input_text", "output_text", "reasoning_text"):
            raise ValueError(f"content of type {checks.brief(part.get('type'))} is not supported")
    return [checks.text(f"the text in {name}", part.get("text")) for part in parts]


def result_text(content: Any) -> str:
    """A tool may return an image. To refuse that would end the whole conversation."""
    if isinstance(content, list):
        note = {"type": "text", "text": "[This part is not text, and is left out.]"}
        content = [part if "text" in part else note for part in objects("a tool's result", content)]
    return "\n".join(texts_of("a tool's result", content))


def add_to_assistant(messages: list[Json], key: str, value: Any) -> None:
    """In a chat completion, one message has all of a turn's reasoning, content and calls."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    messages[-1][key] = messages[-1][key] + value if key in messages[-1] else value


def call(call_id: Any, name: Any, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


@dataclass
class Block:
    kind: str  # reasoning, content or call
    index: int
    call_id: str
    name: str
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(ABC):
    """A whole reply is what the stream would have built, so the two cannot differ."""

    def __init__(self, request: ApiRequest) -> None:
        self.request, self.blocks, self._begun = request, list[Block](), False

    def events(self, progress: Progress) -> Iterator[str]:
        parts = [part for delta in progress.deltas for part in parts_of(delta)]
        return map(self.write, self._events(parts, progress.outputs))

    def pieces(self, outputs: Sequence[RequestOutput]) -> Iterator[str]:
        done, form = outputs[0].outputs[0], self.request.reply
        if form:
            parts = form.parser(self.request.prompts[0], 0).feed(done.text, done.finish_reason)
        else:
            parts = [Part("content", done.text)] if done.text else []
        list(self._events(parts, outputs))
        yield from json_pieces(self.whole(outputs[0]))

    def _events(self, parts: list[Part], outputs: Sequence[RequestOutput]) -> Iterator[Json]:
        check_outputs(outputs)
        if not self._begun:
            self._begun = True
            yield from self.begin()
        blocks = self.blocks
        for kind, text, call_id in parts:
            if kind == "call" or (kind != "arguments" and (not blocks or blocks[-1].kind != kind)):
                yield from self.close(blocks[-1], cut=False) if blocks else ()
                blocks.append(Block(kind, len(blocks), call_id, text if kind == "call" else ""))
                yield from self.open(blocks[-1])
            if kind != "call":
                blocks[-1].pieces.append(text)
                yield self.grow(blocks[-1], text)
        for output in outputs:
            yield from self.close(blocks[-1], cut=output.finish_reason != "stop") if blocks else ()
            yield from self.end(output)

    def write(self, content: Json) -> str:
        return event(content, named=True)

    @abstractmethod
    def begin(self) -> list[Json]: ...

    @abstractmethod
    def open(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def grow(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def close(self, block: Block, *, cut: bool) -> list[Json]: ...

    @abstractmethod
    def end(self, output: RequestOutput) -> list[Json]: ...

    @abstractmethod
    def whole(self, output: RequestOutput) -> Json: ...

    @abstractmethod
    def error_events(self, error: ApiError) -> str: ...
