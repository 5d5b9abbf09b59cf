"""Formats outputs as OpenAI responses: one whole body, or the chunks of a stream."""

import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nanoserve.outputs import CompletionOutput, Delta, Logprob, Logprobs, RequestOutput
from nanoserve.sampling_params import SamplingParams
from nanoserve.server.protocol import ApiRequest
from nanoserve.server.tracker import Progress
from nanoserve.text.detokenizer import Detokenizer
from nanoserve.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from nanoserve.engine import Engine

Json = dict[str, Any]


class Reply:
    def __init__(self, engine: "Engine", model: str, request: ApiRequest) -> None:
        self._engine, self._request = engine, request
        self._head: Json = {
            "id": f"{'chatcmpl' if request.chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" if request.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._begun: set[int] = set()  # the numbers of the choices whose first part has been sent
        self._offsets: dict[int, _Offsets] = {}

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        return {**self._head, "choices": self._choices(outputs, "message"), "usage": usage(outputs)}

    def chunks(self, progress: Progress) -> Iterator[Json]:
        request, head = self._request, dict(self._head)
        if request.chat:
            head["object"] = "chat.completion.chunk"
        if request.stream_usage:
            head["usage"] = None
        if request.params.prompt_logprobs is None:
            choices = [choice for delta in progress.deltas for choice in self._parts(delta)]
        # The prompt's log-probabilities go first, but the engine reports them only at the end.
        else:
            choices = self._choices(progress.outputs, "delta")
        yield from ({**head, "choices": [choice]} for choice in choices)
        if progress.outputs and request.stream_usage:
            yield {**head, "choices": [], "usage": usage(progress.outputs)}

    def _parts(self, delta: Delta) -> Iterator[Json]:
        """The stream's choices for one delta. A chat's role is sent in a chunk of its own.

        OpenAI's client would count log-probabilities twice if they came in the first chunk.
        """
        if self._request.chat and delta.index not in self._begun:
            nothing = replace(delta, text="", token_ids=[], logprobs=None, finish_reason=None)
            yield self._choice(delta.index, nothing, "delta")
        yield self._choice(delta.index, delta, "delta")

    def _choices(self, outputs: Sequence[RequestOutput], key: str) -> list[Json]:
        pairs = ((output, part) for output in outputs for part in output.outputs)
        return [self._choice(i, part, key, o.prompt_logprobs) for i, (o, part) in enumerate(pairs)]

    def _choice(
        self,
        index: int,
        part: CompletionOutput | Delta,
        key: str,
        prompt_rows: Sequence[Logprobs | None] | None = None,
    ) -> Json:
        """All of a choice, or its next part. The first part brings the role or the echo."""
        request, first = self._request, index not in self._begun
        self._begun.add(index)
        choice: Json = {"index": index, "finish_reason": part.finish_reason, "logprobs": None}
        if request.chat:
            choice[key] = {"role": "assistant"} if first else {}
            choice[key]["content"] = part.text
            if part.logprobs is not None:
                rows = zip(part.token_ids, part.logprobs, strict=True)
                choice["logprobs"] = {"content": [self._chat_logprobs(*row) for row in rows]}
        else:
            echo = request.echoes[index // request.params.n] if request.echoes and first else ""
            choice["text"] = echo + part.text
            if part.logprobs is not None:
                choice["logprobs"] = self._text_logprobs(index, part, echo, prompt_rows)
        return choice

    def _chat_logprobs(self, token: int, row: Logprobs) -> Json:
        top = sorted(row.values(), key=lambda entry: entry.rank)[: self._request.params.logprobs]
        return {**_chat_entry(row[token]), "top_logprobs": [_chat_entry(entry) for entry in top]}

    def _text_logprobs(
        self,
        index: int,
        part: CompletionOutput | Delta,
        echo: str,
        prompt_rows: Sequence[Logprobs | None] | None,
    ) -> Json:
        tokenizer, params = self._engine.get_tokenizer(), self._request.params
        prompt = self._request.prompts[index // params.n]
        if index not in self._offsets:
            self._offsets[index] = _Offsets(tokenizer, prompt, params, start=len(echo))
        ids, rows = part.token_ids, [*(prompt_rows or ()), *(part.logprobs or ())]
        offsets = self._offsets[index].of(ids)
        if prompt_rows is not None:
            as_echoed = SamplingParams(skip_special_tokens=tokenizer.decode(prompt) != echo)
            ids, offsets = prompt + ids, _Offsets(tokenizer, [], as_echoed).of(prompt) + offsets
        pairs = list(zip(ids, rows, strict=True))  # a prompt's first token has no row
        return {
            "tokens": [row[i].decoded_token if row else tokenizer.decode(i) for i, row in pairs],
            "token_logprobs": [_finite(row[i]) if row else None for i, row in pairs],
            "top_logprobs": [_by_text(row) if row else None for row in rows],
            "text_offset": offsets,
        }


class _Offsets:
    """Finds where each token starts in the text.

    Adding up the tokens' lengths would be wrong for skipped special tokens, and for characters that
    span several tokens.
    """

    def __init__(
        self, tokenizer: Tokenizer, before: list[int], params: SamplingParams, start: int = 0
    ) -> None:
        self._text, self._length = Detokenizer(tokenizer, before, replace(params, stop=None)), start

    def of(self, tokens: list[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._length)
            self._text.add(token, may_stop=False)
            self._length += sum(map(len, self._text.pieces))
            self._text.pieces.clear()
        return offsets


def usage(outputs: Sequence[RequestOutput]) -> Json:
    read = sum(len(output.prompt_token_ids) for output in outputs)
    written = sum(len(part.token_ids) for output in outputs for part in output.outputs)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": sum(o.num_cached_tokens for o in outputs)},
    }


def _finite(entry: Logprob) -> float:
    return max(-9999.0, entry.logprob)  # JSON has no infinity; this is OpenAI's stand-in


def _by_text(row: Logprobs) -> dict[str | None, float]:
    """Log-probabilities by token text, likeliest first. For equal texts, the likeliest is kept."""
    top: dict[str | None, float] = {}
    for entry in sorted(row.values(), key=lambda entry: entry.rank):
        top.setdefault(entry.decoded_token, _finite(entry))
    return top


def _chat_entry(entry: Logprob) -> Json:
    text = entry.decoded_token or ""
    raw = None if "\N{REPLACEMENT CHARACTER}" in text else list(text.encode())
    return {"token": text, "logprob": _finite(entry), "bytes": raw}
