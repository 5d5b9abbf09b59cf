"""Formats log-probabilities in OpenAI's two ways: one for chats, and one for completions."""

import sys
from collections.abc import Iterator, Sequence
from itertools import chain

from nanoserve.outputs import Logprob, Logprobs
from nanoserve.server.json_text import Json, Rows
from nanoserve.server.offsets import DecodedOffsets, prompt_offsets
from nanoserve.server.protocol import ApiRequest
from nanoserve.text.token_bytes import token_bytes
from nanoserve.text.tokenizer import Tokenizer


class LogprobFormat:
    def __init__(self, tokenizer: Tokenizer, request: ApiRequest) -> None:
        self._tokenizer = tokenizer
        self._request = request
        self._offsets: dict[int, DecodedOffsets] = {}  # by choice
        self._echo_offsets: list[int] = []  # of the prompt whose choices are being written

    def of(
        self,
        index: int,
        tokens: list[int],
        rows: Sequence[Logprobs],
        prompt_rows: Sequence[Logprobs | None] | None,
    ) -> Json:
        """For the next tokens of choice `index`. With `prompt_rows`, choices must come in order."""
        if self._request.chat:
            return {"content": Rows(map(self._chat_row, tokens, rows)), "refusal": None}
        request = self._request
        skip_special = self._request.params.skip_special_tokens
        number, completion = divmod(index, request.params.n)
        prompt = request.prompts[number]
        echo = request.echoes[number] if request.echoes else ""
        if index not in self._offsets:
            self._offsets[index] = DecodedOffsets(self._tokenizer, prompt, skip_special, len(echo))
        offsets = self._offsets[index].of(tokens)
        if prompt_rows is None:
            return self._columns(tokens, rows, offsets)
        if completion == 0:
            self._echo_offsets = prompt_offsets(self._tokenizer, prompt, echo, skip_special)
        offsets = chain(self._echo_offsets, offsets)
        return self._columns(prompt + tokens, [*prompt_rows, *rows], offsets)

    def _chat_row(self, token: int, row: Logprobs) -> Json:
        top = _ranked(row)[: self._request.params.logprobs]
        entries = [self._chat_entry(other, row[other]) for other in top]
        return {**self._chat_entry(token, row[token]), "top_logprobs": entries}

    def _chat_entry(self, token: int, entry: Logprob) -> Json:
        raw = token_bytes(self._tokenizer, token)
        return {"token": raw.decode(errors="replace"), "logprob": _finite(entry), "bytes": [*raw]}

    def _columns(
        self, tokens: list[int], rows: Sequence[Logprobs | None], offsets: Iterator[int]
    ) -> Json:
        """A prompt's first token has no row."""
        pairs = zip(tokens, rows, strict=True)
        return {
            "tokens": Rows(map(self._name, tokens)),
            "token_logprobs": Rows(_finite(row[token]) if row else None for token, row in pairs),
            "top_logprobs": Rows(map(self._by_name, tokens, rows)),
            "text_offset": Rows(offsets),
        }

    def _by_name(self, token: int, row: Logprobs | None) -> dict[str, float] | None:
        """Likeliest first. A token whose name is taken goes by its id, so that no entry is lost."""
        if not row:
            return None
        top = {}
        owners = {self._name(token): token}
        for other in _ranked(row):
            name = self._name(other)
            is_taken = owners.setdefault(name, other) != other
            top[f"token_id:{other}" if is_taken else name] = _finite(row[other])
        return top

    def _name(self, token: int) -> str:
        """Its text, or OpenAI's spelling of its bytes if they are not whole characters."""
        raw = token_bytes(self._tokenizer, token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _ranked(row: Logprobs) -> list[int]:
    return sorted(row, key=lambda token: row[token].rank)


def _finite(entry: Logprob) -> float:
    """JSON has no infinity. -9999 is OpenAI's stand-in, and only a logit can be positive."""
    return min(max(-9999.0, entry.logprob), sys.float_info.max)
