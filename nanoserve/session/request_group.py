"""One prompt as its user sees it: a request for each of its `n` completions, and one output."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from nanoserve.outputs import (
    CompletionOutput,
    Delta,
    Logprobs,
    Part,
    RequestMetrics,
    RequestOutput,
    ToolCall,
)
from nanoserve.request import Request
from nanoserve.support.log import logger
from nanoserve.text.replies import ReplyFormat, ReplyParser
from nanoserve.text.tokenizer import Tokenizer


@dataclass(eq=False, slots=True)
class Completion:
    """A request, and how much of its output has been reported."""

    request: Request
    parser: ReplyParser | None = None
    reply: ReplyFormat | None = None
    parts: list[Part] = field(default_factory=list)  # what the parser has found so far
    tokens_reported: int = 0
    pieces_reported: int = 0
    pieces_parsed: int = 0
    end_reported: bool = False

    @property
    def pieces(self) -> list[str]:
        if (detokenizer := self.request.detokenizer) is None:
            return []
        if self.request.finish_reason:
            detokenizer.finish()
        return detokenizer.pieces

    @property
    def ending(self) -> str | None:
        request = self.request
        has_stop_string = request.finish_reason == "stop" and isinstance(request.stop_reason, str)
        return "stop string" if has_stop_string else request.finish_reason

    @property
    def reasoning_tokens(self) -> int:
        if self.reply is None:
            return 0
        request = self.request
        output = request.tokens[request.prompt_length :]
        if output and output[-1] in request.stop_ids:
            output.pop()
        return self.reply.reasoning_tokens(output, self.ending or "length", request.params)

    def parse(self) -> list[Part]:
        """The parts of the reply that the text has gained since the last call."""
        assert self.parser
        first = self.pieces_parsed
        self.pieces_parsed = len(self.pieces)
        parts = self.parser.feed("".join(self.pieces[first:]), self.ending)
        self.parts += parts
        return parts

    def divided_text(self) -> dict[str, Any]:
        """The fields of `CompletionOutput` for reasoning, tool calls and content."""
        if self.parser is None:
            return {}
        self.parse()
        texts = defaultdict[tuple[str, str], list[str]](list)
        for part in self.parts:
            texts[part.kind, part.call_id].append(part.text)
        calls = [
            ToolCall(id=call_id, name=name, arguments="".join(texts["arguments", call_id]))
            for kind, name, call_id in self.parts
            if kind == "call"
        ]
        reasoning, content = ("".join(texts[kind, ""]) for kind in ("reasoning", "content"))
        return {"reasoning": reasoning or None, "tool_calls": calls, "_content": content}


@dataclass(eq=False, slots=True)
class RequestGroup:
    id: str
    prompt: str | None
    completions: list[Completion]
    tokenizer: Tokenizer | None
    block_bytes: int
    arrival_time: float = field(default_factory=time.perf_counter)

    @staticmethod
    def id_of(request_id: str) -> str:
        """The requests of group "7" are "7", "7.1", "7.2" and so on."""
        return request_id.partition(".")[0]

    @staticmethod
    def all_requests(groups: Iterable["RequestGroup"]) -> list[Request]:
        return [completion.request for group in groups for completion in group.completions]

    @property
    def aborted(self) -> bool:
        return any(request.finish_reason == "abort" for request in self.requests)

    @property
    def error(self) -> str | None:
        return next((str(r.stop_reason) for r in self.requests if r.finish_reason == "error"), None)

    @property
    def unfinished(self) -> list[Request]:
        return [request for request in self.requests if request.finish_reason is None]

    @property
    def requests(self) -> list[Request]:
        return [completion.request for completion in self.completions]

    @property
    def finished(self) -> bool:
        last = self.completions[-1].request  # in most steps, no other needs a look
        return bool(last.finish_reason) and all(r.finish_reason for r in self.requests)

    def take_deltas(self) -> list[Delta]:
        """What the completions gained since the last call."""
        deltas = []
        for c in self.completions:
            request = c.request
            pieces = c.pieces
            first = c.tokens_reported
            tokens = request.tokens[request.prompt_length + first :]
            if tokens or (request.finish_reason and not c.end_reported):
                delta = Delta(
                    request_id=self.id,
                    index=request.index,
                    text="".join(pieces[c.pieces_reported :]),
                    token_ids=tokens,
                    logprobs=self._logprobs(request, first),
                    finish_reason=request.finish_reason,
                    stop_reason=request.stop_reason,
                    _parts=c.parse() if c.parser else None,
                )
                deltas.append(delta)
                c.tokens_reported, c.pieces_reported = first + len(tokens), len(pieces)
                c.end_reported = request.finish_reason is not None
        return deltas

    def end_stream(self) -> None:
        """A stream is only text, so it has to say in other ways that it did not end well."""
        if self.error:
            raise RuntimeError(self.error)
        if any(_has_form(r) and r.finish_reason == "length" for r in self.requests):
            logger.warning("The structured output is unfinished, as it reached its length limit.")

    def output(self) -> RequestOutput:
        requests = self.requests
        first = self.completions[0].request
        first_tokens = [r.first_token_time for r in requests if r.first_token_time is not None]
        scores = [None, *map(self._with_text, first.prompt_logprobs)]
        return RequestOutput(
            request_id=self.id,
            finished=self.finished,
            prompt=self.prompt,
            prompt_token_ids=first.tokens[: first.prompt_length],
            prompt_logprobs=None if first.params.prompt_logprobs is None else scores,
            num_cached_tokens=first.cached_tokens or 0,
            outputs=[self._completion_output(completion) for completion in self.completions],
            metrics=RequestMetrics(
                time_to_first_token=min(first_tokens) - self.arrival_time if first_tokens else None,
                total_time=max(r.finish_time for r in requests) - self.arrival_time,
                preemptions=sum(r.preemptions for r in requests),
                kv_bytes_peak=sum(r.peak_blocks for r in requests) * self.block_bytes,
                kv_bytes_final=sum(r.final_blocks for r in requests) * self.block_bytes,
            ),
        )

    def _completion_output(self, completion: Completion) -> CompletionOutput:
        request = completion.request
        tokens = request.tokens[request.prompt_length :]
        logprobs = self._logprobs(request, 0)
        chosen = (row[token].logprob for token, row in zip(tokens, request.logprobs, strict=True))
        return CompletionOutput(
            index=request.index,
            text="".join(completion.pieces),
            token_ids=tokens,
            logprobs=logprobs,
            cumulative_logprob=None if logprobs is None else sum(chosen, 0.0),
            finish_reason=request.finish_reason,
            stop_reason=request.stop_reason,
            reasoning_tokens=completion.reasoning_tokens,
            **completion.divided_text(),
        )

    def _logprobs(self, request: Request, first: int) -> list[Logprobs] | None:
        if request.params.logprobs is None:
            return None
        return [self._with_text(row) for row in request.logprobs[first:]]

    def _with_text(self, row: Logprobs) -> Logprobs:
        if self.tokenizer is None:
            return row
        # Decoded alone, a word's leading space is dropped; decoded after itself, it is not.
        decode = self.tokenizer.decode
        return {
            token: replace(entry, decoded_token=decode([token, token])[len(decode(token)) :])
            for token, entry in row.items()
        }


def _has_form(request: Request) -> bool:
    """A thinking budget is a `Grammar` too, but it gives the text no form."""
    params = request.params
    has_budget = params.thinking_token_budget is not None
    return bool(params.structured_outputs or (request.grammar and not has_budget))
