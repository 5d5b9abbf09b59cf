"""Formats outputs as OpenAI responses: one whole body, or the chunks of a stream.

A reply may run to hundreds of megabytes, so its long lists are iterators, which `json_text` turns
into text a piece at a time.
"""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING

from nanoserve.outputs import CompletionOutput, Delta, Logprobs, Part, RequestOutput
from nanoserve.server.errors import ApiError, failed_completion
from nanoserve.server.json_text import Json, Rows, event, json_pieces
from nanoserve.server.logprobs import LogprobFormat
from nanoserve.server.protocol import ApiRequest
from nanoserve.session.jobs import Progress, failure

if TYPE_CHECKING:
    from nanoserve.engine import Engine

_DONE = "data: [DONE]\n\n"


class Reply:
    """Each public method raises an `ApiError` if the engine could not compute the answer."""

    def __init__(self, engine: "Engine", model: str, request: ApiRequest) -> None:
        self._request = request
        self._head: Json = {
            "id": f"{'chatcmpl' if request.chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" if request.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._begun: set[int] = set()  # the numbers of the choices whose first part has been sent
        self._calls = defaultdict[int, dict[str, int]](dict)  # each choice's call numbers, by id
        scored = request.params.logprobs is not None
        self._logprobs = LogprobFormat(engine.get_tokenizer(), request) if scored else None

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        """The body, for `json_pieces`. Its long lists are made only as they are written."""
        check_outputs(outputs)
        choices = self._choices(outputs, "message")
        return {**self._head, **self._chat_prompt(), "choices": choices, "usage": usage(outputs)}

    def pieces(self, outputs: Sequence[RequestOutput]) -> Iterator[str]:
        """The body as JSON text."""
        yield from json_pieces(self.whole(outputs))

    def opening_events(self) -> str:
        """A chat's stream starts at once, with the role of each choice in a chunk of its own.

        OpenAI's client would count log-probabilities twice if they came in the first chunk.
        """
        if not self._request.chat:
            return ""
        empty = [
            Delta(
                request_id="", index=index, text="", token_ids=[], logprobs=None, finish_reason=None
            )
            for index in range(self._request.params.n)
        ]
        return "".join(self.events(Progress(empty, [])))

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"  # a comment, which clients skip

    def chunks(self, progress: Progress) -> Iterator[Json]:
        """Write each chunk, with `to_json` or `json_pieces`, before taking the next."""
        check_outputs(progress.outputs)
        request = self._request
        head = dict(self._head)
        if request.chat:
            head["object"] = "chat.completion.chunk"
        if request.stream_usage:
            head["usage"] = None
        choices: Iterator[Json]
        if request.params.prompt_logprobs is None:
            choices = (self._choice(delta.index, delta, "delta") for delta in progress.deltas)
        # The prompt's log-probabilities go first, but the engine reports them only at the end.
        else:
            choices = self._choices(progress.outputs, "delta")
        once = {} if self._begun else self._chat_prompt()  # for the stream's first chunk
        for choice in choices:
            yield {**head, **once, "choices": [choice]}
            once = {}
        if progress.outputs and request.stream_usage:
            yield {**head, "choices": [], "usage": usage(progress.outputs)}

    def _chat_prompt(self) -> Json:
        """As in vLLM, a chat's prompt ids stand beside its choices, and not in each."""
        wanted = self._request.chat and self._request.return_token_ids
        return {"prompt_token_ids": Rows(self._request.prompts[0])} if wanted else {}

    def _choices(self, outputs: Sequence[RequestOutput], key: str) -> Iterator[Json]:
        pairs = ((output, part) for output in outputs for part in output.outputs)
        return (self._choice(i, part, key, o.prompt_logprobs) for i, (o, part) in enumerate(pairs))

    def _choice(
        self,
        index: int,
        part: CompletionOutput | Delta,
        key: str,
        prompt_rows: Sequence[Logprobs | None] | None = None,
    ) -> Json:
        """All of a choice, or its next part. The first part brings the role or the echo."""
        request = self._request
        first = index not in self._begun
        self._begun.add(index)
        choice: Json = {"index": index, "finish_reason": part.finish_reason, "logprobs": None}
        if request.chat:
            choice[key] = {"role": "assistant"} if first else {}
            choice[key] |= self._delta(part) if isinstance(part, Delta) else _message(part)
            called = self._calls[index] if isinstance(part, Delta) else part.tool_calls
            if called and part.finish_reason == "stop" and not isinstance(part.stop_reason, str):
                choice["finish_reason"] = "tool_calls"
        else:
            echo = request.echoes[index // request.params.n] if request.echoes and first else ""
            choice["text"] = echo + part.text
        if request.return_token_ids:
            choice["token_ids"] = Rows(part.token_ids)
            if first and not request.chat:
                choice["prompt_token_ids"] = Rows(request.prompts[index // request.params.n])
        if self._logprobs and part.logprobs is not None:
            choice["logprobs"] = self._logprobs.of(
                index, part.token_ids, part.logprobs, prompt_rows
            )
        return choice

    def _delta(self, delta: Delta) -> Json:
        fields: Json = {"content": ""}
        numbers = self._calls[delta.index]
        calls: dict[str, Json] = {}
        for kind, text, call_id in parts_of(delta):
            if kind == "call":
                numbers[call_id] = len(numbers)
                function = {"name": text, "arguments": ""}
                calls[call_id] = {"id": call_id, "type": "function", "function": function}
            elif kind == "arguments":
                call = calls.setdefault(call_id, {"function": {"arguments": ""}})
                call["function"]["arguments"] += text
            else:
                fields[kind] = fields.get(kind, "") + text
        if "reasoning" in fields:
            fields["reasoning_content"] = fields["reasoning"]
        if calls:
            fields["tool_calls"] = [{"index": numbers[i], **call} for i, call in calls.items()]
        return fields

    def events(self, progress: Progress) -> Iterator[str]:
        for chunk in self.chunks(progress):
            if self._request.params.prompt_logprobs is None:
                yield event(chunk)
            else:  # it holds a whole choice
                yield from chain(["data: "], json_pieces(chunk), ["\n\n"])
        yield _DONE if progress.outputs else ""

    def error_events(self, error: ApiError) -> str:
        return event(error.body) + _DONE


def _message(completion: CompletionOutput) -> Json:
    message: Json = completion.message | {"refusal": None, "annotations": []}
    if completion.tool_calls and not completion.content:
        message["content"] = None
    return message


def parts_of(delta: Delta) -> list[Part]:
    if delta.parts is not None:
        return delta.parts
    return [Part("content", delta.text)] if delta.text else []


def check_outputs(outputs: Sequence[RequestOutput]) -> None:
    for output in outputs:
        if cause := failure(output):
            raise failed_completion(cause)


def usage(outputs: Sequence[RequestOutput]) -> Json:
    read = sum(len(output.prompt_token_ids) for output in outputs)
    written = sum(len(part.token_ids) for output in outputs for part in output.outputs)
    thought = sum(part.reasoning_tokens for output in outputs for part in output.outputs)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": sum(o.num_cached_tokens for o in outputs)},
        "completion_tokens_details": {"reasoning_tokens": thought},
    }
