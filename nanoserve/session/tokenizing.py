"""Turns a plain prompt, in any of its forms, into token ids. `chats.py` does conversations."""

from collections.abc import Collection, Mapping
from itertools import accumulate, chain
from typing import Any

from nanoserve.prompts import TokenizedPrompt
from nanoserve.sampling_params import SamplingParams
from nanoserve.support import checks
from nanoserve.text.codec import encode_end, encode_within
from nanoserve.text.tokenizer import Tokenizer

_FORMS = ("prompt", "prompt_token_ids", "chunks")


class PromptTooLongError(ValueError):
    size: str  # in tokens, or in characters if it was too long to tokenise


class PromptTokenizer:
    def __init__(
        self, model: str, tokenizer: Tokenizer | None, max_model_len: int, refusal: str = ""
    ) -> None:
        self.refusal = refusal  # of every prompt, if the model writes no text
        self._model = model
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError(
                f"{self._model} has no tokenizer.json, so it takes only token ids. To make one "
                "from vocab.json or tokenizer.model, save the tokenizer again with transformers"
            )
        return self._tokenizer

    def tokenize(
        self, prompt: Any, params: SamplingParams | None = None, add_special_tokens: bool = True
    ) -> TokenizedPrompt:
        self.require_generation()
        return self.read(prompt, params, add_special_tokens)

    @property
    def special_ids(self) -> Collection[int]:
        return self._tokenizer.all_special_ids if self._tokenizer is not None else ()

    def require_generation(self) -> None:
        if self.refusal:
            raise ValueError(self.refusal)

    def token_ids(self, given: Any) -> list[int]:
        return _token_ids("a prompt that is not text", given)

    def read(
        self, prompt: Any, params: SamplingParams | None = None, add_special_tokens: bool = True
    ) -> TokenizedPrompt:
        """`params` may ask for the prompt to be truncated."""
        if isinstance(prompt, TokenizedPrompt):
            return prompt
        if params and params.thinking_token_budget is not None:
            raise ValueError("thinking_token_budget is for chats, whose template marks reasoning")
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        if "role" in prompt:
            raise TypeError("this is a chat message; pass conversations to chat()")
        checks.known_names("prompt key", prompt, (*_FORMS, "cache_salt", "kv_boundary"))
        if len(prompt.keys() & _FORMS) != 1:
            raise ValueError("a dict needs either prompt, prompt_token_ids or chunks")
        salt = prompt.get("cache_salt")
        salt = "" if salt is None else checks.text("cache_salt", salt)
        boundary = prompt.get("kv_boundary")
        keep = self.tokens_to_keep(params, has_boundary="chunks" in prompt or bool(boundary))

        if "prompt" in prompt:
            text = checks.text("the prompt", prompt["prompt"])
            ids = self.encode(text, keep, add_special_tokens=add_special_tokens)
            return TokenizedPrompt(text, ids, salt, boundary)
        if "chunks" in prompt:
            return self._tokenize_chunks(checks.listed("chunks", prompt["chunks"]), salt, boundary)
        ids = self.token_ids(prompt["prompt_token_ids"])
        return TokenizedPrompt(None, ids[-keep:] if keep else ids, salt, boundary)

    def encode(
        self,
        text: str,
        keep: int | None = None,  # only this many tokens, from the end
        *,
        add_special_tokens: bool,
        tokenizer: Tokenizer | None = None,
    ) -> list[int]:
        if tokenizer is None:
            tokenizer = self.tokenizer
        if keep:
            return encode_end(tokenizer, text, keep, add_special_tokens=add_special_tokens)
        most = self._max_model_len
        ids = encode_within(tokenizer, text, most, add_special_tokens=add_special_tokens)
        if ids is None:
            raise self._too_long(f"{len(text)} characters")
        return ids

    def tokens_to_keep(self, params: SamplingParams | None, has_boundary: bool) -> int | None:
        if params is None or params.truncate_prompt_tokens is None:
            return None
        if has_boundary:
            raise ValueError("truncate_prompt_tokens does not work with chunks or kv_boundary")
        keep = params.truncate_prompt_tokens
        if keep == -1:  # all that leave room for the output, unless that alone fills the context
            keep = self._max_model_len - (params.max_tokens or 0)
        longest = self._longest_prompt(params)
        return min(keep, longest) if keep > 0 else longest

    def check_length(self, prompt: TokenizedPrompt, params: SamplingParams) -> None:
        if len(prompt.ids) > self._longest_prompt(params):
            raise self._too_long(f"{len(prompt.ids)} tokens")

    def _longest_prompt(self, params: SamplingParams) -> int:
        """It must leave room for one token, unless the request only scores its prompt."""
        return self._max_model_len if params.max_tokens == 0 else self._max_model_len - 1

    def _tokenize_chunks(self, chunks: list[Any], salt: str, boundary: Any) -> TokenizedPrompt:
        """Each is tokenised alone, whatever its neighbours are. Only the first gets a BOS."""
        parts: list[list[int]] = []
        length = 0
        for chunk in chunks:
            if isinstance(chunk, str):
                ids = self.encode(checks.text("a chunk", chunk), add_special_tokens=not parts)
            else:
                ids = _token_ids("a chunk that is not text", chunk)
            if ids:
                parts.append(ids)
            length += len(ids)
            if length > self._max_model_len:
                raise self._too_long(f"at least {length} tokens")
        text = "".join(chunks) if all(isinstance(chunk, str) for chunk in chunks) else None
        ends = tuple(accumulate(map(len, parts[:-1])))
        return TokenizedPrompt(text, list(chain.from_iterable(parts)), salt, boundary, ends)

    def _too_long(self, size: str) -> PromptTooLongError:
        error = PromptTooLongError(
            f"it is too long: {size}, and max_model_len is {self._max_model_len} tokens, "
            "output included. Shorten it, or raise max_model_len if the model and KV pool allow"
        )
        error.size = size
        return error


def _token_ids(name: str, value: Any) -> list[int]:
    ids = checks.listed(name, value)
    if set(map(type, ids)) == {int}:
        return ids
    return [checks.integer("each token id", token) for token in ids]
