"""What the replies of the Responses and Messages APIs share.

A reply is a list of blocks, which a stream opens, fills and closes. A whole reply is what the
stream would have built, so the two cannot differ.
"""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from nanoserve.outputs import Part, RequestOutput
from nanoserve.server.errors import ApiError
from nanoserve.server.json_text import Json, event, json_pieces, to_json
from nanoserve.server.protocol import ApiRequest
from nanoserve.server.replies import check_outputs, parts_of
from nanoserve.session.jobs import Progress


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def whole_object(arguments: str) -> Json | None:
    """A call's arguments, or None unless they are a finished JSON object."""
    try:
        value = json.loads(arguments)
        json.dumps(value, allow_nan=False)  # Python reads NaN and 1e999, which no client does
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


@dataclass
class Block:
    kind: str  # reasoning, content or call
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(ABC):
    """Where a protocol has no place for unfinished arguments, a call is held until it ends.

    It is then sent whole, or else as text. A client that got only its start would run the tool
    with arguments that the model never wrote.
    """

    def __init__(self, request: ApiRequest) -> None:
        self.request = request
        self.blocks: list[Block] = []
        self.open_block: Block | None = None
        self._held_call: list[Part] = []  # the call's part, and then those of its arguments

    def opening_events(self) -> str:
        return "".join(map(self.write, self.begin()))

    def events(self, progress: Progress) -> Iterator[str]:
        parts = [part for delta in progress.deltas for part in parts_of(delta)]
        return map(self.write, self._events(parts, progress.outputs))

    def pieces(self, outputs: Sequence[RequestOutput]) -> Iterator[str]:
        done = outputs[0].outputs[0]
        if self.request.reply:
            parser = self.request.reply.parser(self.request.prompts[0], 0, self.request.params)
            has_stop_string = done.finish_reason == "stop" and isinstance(done.stop_reason, str)
            parts = parser.feed(done.text, "stop string" if has_stop_string else done.finish_reason)
        else:
            parts = [Part("content", done.text)] if done.text else []
        list(self._events(parts, outputs))
        yield from json_pieces(self.whole(outputs[0]))

    def _events(self, parts: list[Part], outputs: Sequence[RequestOutput]) -> Iterator[Json]:
        check_outputs(outputs)
        for part in parts:
            if self._held_call and part.kind == "arguments":
                self._held_call.append(part)
                continue
            yield from self._release_call()
            if part.kind == "call" and self.holds_call(part.text):
                self._held_call.append(part)
            else:
                yield from self._add(part)
        for output in outputs:
            yield from self._release_call()
            if self.open_block:
                yield from self.close(self.open_block, cut=output.finish_reason != "stop")
            self.open_block = None
            yield from self.end(output)

    def _release_call(self) -> Iterator[Json]:
        if not self._held_call:
            return
        call, *pieces = self._held_call
        self._held_call = []
        written = "".join(piece.text for piece in pieces)
        arguments = self.held_arguments(call.text, written)
        if arguments is None:
            text = f'{{"name": {to_json(call.text)}, "arguments": {written}'
            yield from self._add(Part("content", text))
        else:
            yield from self._add(call)
            yield from self._add(Part("arguments", arguments, call.call_id))

    def _add(self, part: Part) -> Iterator[Json]:
        block = self.open_block
        kind = "call" if part.kind == "arguments" else part.kind
        if block is None or block.kind != kind or part.kind == "call":
            if block:
                yield from self.close(block, cut=False)
            name = part.text if part.kind == "call" else ""
            block = Block(kind, len(self.blocks), part.call_id, name)
            self.blocks.append(block)
            self.open_block = block
            yield from self.open(block)
        if part.kind != "call":
            block.pieces.append(part.text)
            yield from self.grow(block, part.text)

    def write(self, content: Json) -> str:
        return event(content, named=True)

    @abstractmethod
    def holds_call(self, name: str) -> bool:
        """Whether a call of this tool is sent only when it has ended."""

    @abstractmethod
    def held_arguments(self, name: str, written: str) -> str | None:
        """The text of a held call's block, or None if the protocol cannot say what was written."""

    @abstractmethod
    def begin(self) -> list[Json]: ...

    @abstractmethod
    def open(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def grow(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def close(self, block: Block, *, cut: bool) -> list[Json]: ...

    @abstractmethod
    def end(self, output: RequestOutput) -> list[Json]: ...

    @abstractmethod
    def whole(self, output: RequestOutput) -> Json: ...

    @abstractmethod
    def keep_alive(self) -> str: ...

    @abstractmethod
    def error_events(self, error: ApiError) -> str: ...
