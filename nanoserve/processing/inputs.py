"""Checks what users submit and makes jobs of it. Nothing here queues work."""

import numbers
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import accumulate, chain, count
from typing import Any

from nanoserve.cache.layout import Limits
from nanoserve.loading.files import ModelFiles
from nanoserve.processing.request_group import Completion, RequestGroup
from nanoserve.request import Request
from nanoserve.sampling_params import SamplingParams
from nanoserve.support import checks
from nanoserve.text.detokenizer import Detokenizer
from nanoserve.text.tokenizer import Tokenizer, encode_within

Prompt = str | Sequence[int] | Mapping[str, Any]
OneOrEach = SamplingParams | Sequence[SamplingParams | None] | None
NewRequest = Callable[..., Request]
# The seam of KV policies: from a prompt's length, boundary, documents' ends and parameters, to its
# kind of request and the length that it can reach. It raises ValueError to refuse the prompt.
Planner = Callable[[int, int, list[int], SamplingParams], tuple[NewRequest, int]]

_PROMPT_FORMS = ("prompt", "prompt_token_ids", "chunks")
_MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_CHAT_OPTIONS = (
    "chat_template",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
)


@dataclass(frozen=True, slots=True)
class _Tokenized:
    text: str | None
    ids: list[int]
    salt: str = ""
    boundary: int | None = None
    documents: tuple[int, ...] = ()  # where each chunk but the last ends
    new_request: NewRequest = Request
    longest: int = 0


def _ids(name: str, value: Any) -> list[int]:
    ids = checks.listed(name, value)
    return (
        ids if set(map(type, ids)) == {int} else [checks.integer("each token id", t) for t in ids]
    )


class InputProcessor:
    def __init__(
        self,
        files: ModelFiles,
        tokenizer: Tokenizer | None,
        limits: Limits,
        seed: int,
        planner: Planner | None,
    ) -> None:
        self.model, self._tokenizer, self._limits = files.name, tokenizer, limits
        self._planner = planner
        self._ids, self._seeds = count(), random.Random(str(seed))
        stated = files.json("generation_config.json")
        defaults = {name: stated[name] for name in _MODEL_DEFAULTS if stated.get(name) is not None}
        eos = stated.get("eos_token_id")
        eos = files.json("config.json").get("eos_token_id") if eos is None else eos
        eos = [*(eos if isinstance(eos, list) else [eos]), tokenizer and tokenizer.eos_token_id]
        try:
            self.defaults = SamplingParams(
                **defaults, max_tokens=stated.get("max_new_tokens") or 256
            )
            ids = {checks.integer("eos_token_id", token) for token in eos if token is not None}
        except (TypeError, ValueError) as error:
            raise ValueError(f"generation_config.json of {files.name}: {error}") from None
        self._eos_ids = frozenset(token for token in ids if 0 <= token < limits.vocab_size)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError(f"{self.model} has no tokenizer.json, so it takes only token ids")
        return self._tokenizer

    def prompt_groups(self, prompts: Any, params: OneOrEach) -> list[RequestGroup]:
        """Jobs for one prompt or many."""
        many = (
            [prompts] if isinstance(prompts, str | Mapping) else checks.listed("prompts", prompts)
        )
        if many and isinstance(many[0], numbers.Number):
            many = [many]
        return self._jobs(many, params, self._read_prompt)

    def prompt_group(self, prompt: Any, params: SamplingParams | None) -> RequestGroup:
        return self._jobs([prompt], [params], self._read_prompt)[0]

    def stream_group(self, prompt: Any, params: Any, chat_options: dict[str, Any]) -> RequestGroup:
        """The job for one prompt or one conversation, whose output is one text."""
        checks.known_names("keyword", chat_options, _CHAT_OPTIONS)
        self.tokenizer  # noqa: B018 (without one there is no text to stream)
        if isinstance(params, SamplingParams) and params.n != 1:
            raise ValueError("a stream is one completion; for n > 1 use generate() or step()")
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            return self.chat_groups([prompt], [params], **chat_options)[0]
        if chat_options:
            raise TypeError(f"{next(iter(chat_options))} is for conversations, not plain prompts")
        return self.prompt_group(prompt, params)

    def chat_groups(
        self,
        conversations: Any,
        params: OneOrEach,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
    ) -> list[RequestGroup]:
        """Jobs for one conversation or many."""
        many = checks.listed("messages", conversations)
        if many and not isinstance(many[0], list | tuple):
            many = [many]
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise TypeError("chat_template_kwargs must be a dict")

        def read(messages: Any) -> _Tokenized:
            (text,) = self.tokenizer.apply_chat_template(
                [checks.listed("a conversation", messages)],
                tokenize=False,
                chat_template=chat_template,
                add_generation_prompt=checks.flag("add_generation_prompt", add_generation_prompt),
                continue_final_message=checks.flag(
                    "continue_final_message", continue_final_message
                ),
                **(chat_template_kwargs or {}),
            )
            return _Tokenized(text, self._encode(text, add_special_tokens=False))

        return self._jobs(many, params, read)

    def _jobs(
        self, prompts: list[Any], params: OneOrEach, read: Callable[[Any], _Tokenized]
    ) -> list[RequestGroup]:
        """Check everything first, so that a refusal uses up no id and no seed."""
        one = not isinstance(params, list | tuple)
        each = [params] * len(prompts) if one else checks.listed("sampling_params", params)
        if len(each) != len(prompts):
            raise ValueError(
                f"there are {len(prompts)} prompts and {len(each)} SamplingParams; "
                "pass one SamplingParams, or one for each prompt"
            )
        checked: list[tuple[_Tokenized, SamplingParams]] = []
        for index, (prompt, given) in enumerate(zip(prompts, each, strict=True)):
            try:
                own = checked[0][1] if one and checked else self._check_params(given)
                checked.append((self._check_prompt(read(prompt), own), own))
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"prompt {index}: {error}") from None
        return [self._job(prompt, own) for prompt, own in checked]

    def _read_prompt(self, prompt: Any) -> _Tokenized:
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        if "role" in prompt:
            raise TypeError("this is a chat message; pass conversations to chat()")
        checks.known_names("prompt key", prompt, (*_PROMPT_FORMS, "cache_salt", "kv_boundary"))
        if sum(form in prompt for form in _PROMPT_FORMS) != 1:
            raise ValueError("a dict needs either prompt, prompt_token_ids or chunks")
        salt = prompt.get("cache_salt")
        salt = "" if salt is None else checks.text("cache_salt", salt)
        if "prompt" in prompt:
            text = checks.text("the prompt", prompt["prompt"])
            read = _Tokenized(text, self._encode(text, add_special_tokens=True))
        elif "chunks" in prompt:
            read = self._read_chunks(checks.listed("chunks", prompt["chunks"]))
        else:
            read = _Tokenized(None, _ids("a prompt that is not text", prompt["prompt_token_ids"]))
        return replace(read, salt=salt, boundary=prompt.get("kv_boundary"))

    def _read_chunks(self, chunks: list[Any]) -> _Tokenized:
        """Each is tokenised alone, whatever its neighbours are. Only the first gets a BOS."""
        parts, length = list[list[int]](), 0
        for chunk in chunks:
            if isinstance(chunk, str):
                ids = self._encode(checks.text("a chunk", chunk), add_special_tokens=not parts)
            else:
                ids = _ids("a chunk that is not text", chunk)
            parts += [ids] if ids else []
            if (length := length + len(ids)) > self._limits.max_model_len:
                raise self._too_long(f"at least {length} tokens")
        text = "".join(chunks) if all(isinstance(chunk, str) for chunk in chunks) else None
        ends = tuple(accumulate(map(len, parts[:-1])))
        return _Tokenized(text, list(chain.from_iterable(parts)), documents=ends)

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        most = self._limits.max_model_len
        ids = encode_within(self.tokenizer, text, most, add_special_tokens=add_special_tokens)
        if ids is None:
            raise self._too_long(f"{len(text)} characters")
        return ids

    def _too_long(self, size: str) -> ValueError:
        return ValueError(
            f"it is too long: {size}, and max_model_len is {self._limits.max_model_len} tokens, "
            "output included. Shorten it, or raise max_model_len if the model and KV pool allow"
        )

    def _check_prompt(self, prompt: _Tokenized, params: SamplingParams) -> _Tokenized:
        if not prompt.ids:
            raise ValueError("it is empty; give at least one token")
        if len(prompt.ids) + (params.max_tokens != 0) > self._limits.max_model_len:
            raise self._too_long(f"{len(prompt.ids)} tokens")
        self._check_ids("it", prompt.ids)
        length = len(prompt.ids)
        boundary = length if prompt.boundary is None else prompt.boundary
        checks.integer("kv_boundary", boundary, 1, length)
        if self._planner is None:
            return replace(prompt, longest=self._limits.max_model_len)
        new_request, longest = self._planner(length, boundary, list(prompt.documents), params)
        return replace(prompt, new_request=new_request, longest=longest)

    def _check_ids(self, name: str, ids: Sequence[int]) -> None:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self._limits.vocab_size:
                last = self._limits.vocab_size - 1
                raise ValueError(f"{name} has the id {token}; the vocabulary is ids 0 to {last}")

    def _check_params(self, given: Any) -> SamplingParams:
        if not isinstance(given, SamplingParams | None):
            raise TypeError(f"sampling_params must be SamplingParams, not {checks.brief(given)}")
        given = given or self.defaults  # its checked copy is safe from later changes
        params = SamplingParams(**{f.name: getattr(given, f.name) for f in fields(SamplingParams)})
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            self._check_ids(name, list(getattr(params, name) or ()))
        for name in ("logprobs", "prompt_logprobs"):
            checks.integer(name, getattr(params, name) or 0, 0, self._limits.vocab_size)
        if params.stop and self._tokenizer is None:
            raise ValueError(f"stop strings need a tokenizer, and {self.model} has none")
        allowed = params.allowed_token_ids or range(self._limits.vocab_size)
        if params.min_tokens and self._stop_ids(params).issuperset(allowed):
            raise ValueError("min_tokens cannot be met: every allowed token is a stop token")
        return params

    def _stop_ids(self, params: SamplingParams) -> frozenset[int]:
        eos = frozenset() if params.ignore_eos else self._eos_ids
        return eos.union(params.stop_token_ids or ())

    def _job(self, prompt: _Tokenized, params: SamplingParams) -> RequestGroup:
        job_id, limit = str(next(self._ids)), prompt.longest
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        most = limit if params.max_tokens is None else params.max_tokens
        completions = []
        for index in range(params.n):
            text = Detokenizer(self._tokenizer, prompt.ids, params) if self._tokenizer else None
            request = prompt.new_request(
                id=f"{job_id}.{index}" if index else job_id,
                params=params,
                tokens=list(prompt.ids),
                max_length=min(len(prompt.ids) + most, limit),
                seed=seed,
                index=index,
                cache_salt=prompt.salt,
                stop_ids=self._stop_ids(params),
                text=text,
            )
            completions.append(Completion(request, text))
        return RequestGroup(
            id=job_id,
            prompt=prompt.text,
            completions=completions,
            tokenizer=self._tokenizer,
            block_bytes=self._limits.block_bytes,
        )
