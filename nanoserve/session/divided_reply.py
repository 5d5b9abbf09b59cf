"""Follows a chat's completion, and divides its text into reasoning, content and tool calls."""

from collections import defaultdict
from dataclasses import replace

from nanoserve.outputs import CompletionOutput, Part, ToolCall
from nanoserve.request import Request
from nanoserve.text.replies import ReplyFormat


class DividedReply:
    def __init__(self, reply_format: ReplyFormat, request: Request) -> None:
        self._format = reply_format
        self._request = request
        self._parser = reply_format.parser(list(request.tokens), request.index, request.params)
        self._parts: list[Part] = []  # what the parser has found so far
        self._pieces_parsed = 0

    def parse(self, pieces: list[str]) -> list[Part]:
        """The parts that the text has gained since the last call. `pieces` is all of the text."""
        new_text = "".join(pieces[self._pieces_parsed :])
        self._pieces_parsed = len(pieces)
        parts = self._parser.feed(new_text, self._ending())
        self._parts += parts
        return parts

    def divide(self, output: CompletionOutput, pieces: list[str]) -> CompletionOutput:
        self.parse(pieces)
        texts: dict[tuple[str, str], list[str]] = defaultdict(list)  # by kind and call
        for part in self._parts:
            texts[part.kind, part.call_id].append(part.text)
        calls = [
            ToolCall(id=call_id, name=name, arguments="".join(texts["arguments", call_id]))
            for kind, name, call_id in self._parts
            if kind == "call"
        ]
        return replace(
            output,
            reasoning="".join(texts["reasoning", ""]) or None,
            reasoning_tokens=self._count_reasoning_tokens(output.token_ids),
            tool_calls=calls,
            _content="".join(texts["content", ""]),
        )

    def _ending(self) -> str | None:
        request = self._request
        has_stop_string = request.finish_reason == "stop" and isinstance(request.stop_reason, str)
        return "stop string" if has_stop_string else request.finish_reason

    def _count_reasoning_tokens(self, tokens: list[int]) -> int:
        if tokens and tokens[-1] in self._request.stop_ids:
            tokens = tokens[:-1]
        ending = self._ending() or "length"
        return self._format.reasoning_tokens(tokens, ending, self._request.params)
