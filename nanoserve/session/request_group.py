"""One prompt as its user sees it: a request for each of its `n` completions, and one output."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from nanoserve.outputs import (
    CompletionOutput,
    Delta,
    Logprobs,
    RequestMetrics,
    RequestOutput,
)
from nanoserve.request import Request
from nanoserve.session.divided_reply import DividedReply
from nanoserve.support.log import logger
from nanoserve.text.tokenizer import Tokenizer


@dataclass(eq=False, slots=True)
class Completion:
    """A request, and how much of its output has been reported."""

    request: Request
    reply: DividedReply | None = None  # in a chat whose model may reason or call tools
    tokens_reported: int = 0
    pieces_reported: int = 0
    end_reported: bool = False

    @property
    def pieces(self) -> list[str]:
        """Its text so far."""
        detokenizer = self.request.detokenizer
        if detokenizer is None:
            return []
        if self.request.finish_reason:
            detokenizer.finish()
        return detokenizer.pieces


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
        for completion in self.completions:
            request = completion.request
            pieces = completion.pieces
            tokens = request.tokens[request.prompt_length + completion.tokens_reported :]
            has_just_ended = request.finish_reason is not None and not completion.end_reported
            if not (tokens or has_just_ended):
                continue
            text = "".join(pieces[completion.pieces_reported :])
            logprobs = self._logprobs(request, completion.tokens_reported)
            parts = completion.reply.parse(pieces) if completion.reply else None
            reasons = (request.finish_reason, request.stop_reason)
            # Keywords would double the time that this takes.
            deltas.append(Delta(self.id, request.index, text, tokens, logprobs, *reasons, parts))
            completion.tokens_reported += len(tokens)
            completion.pieces_reported = len(pieces)
            completion.end_reported = request.finish_reason is not None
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
        output = CompletionOutput(
            index=request.index,
            text="".join(completion.pieces),
            token_ids=tokens,
            logprobs=logprobs,
            cumulative_logprob=None if logprobs is None else sum(chosen, 0.0),
            finish_reason=request.finish_reason,
            stop_reason=request.stop_reason,
        )
        return completion.reply.divide(output, completion.pieces) if completion.reply else output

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
