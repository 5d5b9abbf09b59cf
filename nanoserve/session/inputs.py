"""Tokenises and checks what users submit, from Python, HTTP, batch files and Ray alike.

Nothing here queues work, so any thread may call it.
"""

import numbers
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate, chain, count
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, NamedTuple

from nanoserve.cache.layout import Limits
from nanoserve.config import EngineConfig
from nanoserve.request import Adapter, Grammar, Request
from nanoserve.sampling_params import SamplingParams
from nanoserve.session.adapters import OpenAdapter, adapters_for, no_adapters, salted
from nanoserve.session.chats import CHAT_OPTIONS, RenderedChat, render_chat
from nanoserve.session.generation_config import read_generation_config
from nanoserve.session.request_group import Completion, RequestGroup
from nanoserve.support import checks
from nanoserve.support.log import logger
from nanoserve.text.bad_words import BadWords
from nanoserve.text.codec import encode_end, encode_within
from nanoserve.text.control_tokens import BREAK, ControlTokens
from nanoserve.text.detokenizer import Detokenizer
from nanoserve.text.replies import ReplyFormat, Structure
from nanoserve.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # it imports torch, which a batch that has nothing to do need not wait for
    from nanoserve.loading.checkpoint import Checkpoint

_PROMPT_FORMS = ("prompt", "prompt_token_ids", "chunks")


@dataclass(frozen=True, slots=True)
class TokenizedPrompt:
    text: str | None
    ids: list[int]
    cache_salt: str = ""
    kv_boundary: int | None = None
    chunk_ends: tuple[int, ...] = ()  # of all its `chunks` but the last
    reply: ReplyFormat | None = None  # of a chat in which the model may reason or call tools
    adapter: Adapter | None = None


class Accepted(NamedTuple):
    max_length: int  # that a request for this prompt can reach
    register: Callable[[Request], None] = lambda _: None  # is called with each such request
    new_grammar: Callable[[], Grammar] | None = None


Prompt = str | Sequence[int] | Mapping[str, Any] | TokenizedPrompt
OneOrEach = SamplingParams | Sequence[SamplingParams | None] | None
PromptCheck = Callable[[TokenizedPrompt, SamplingParams], Accepted]  # a seam; it may refuse


class PromptTooLongError(ValueError):
    size: str  # in tokens, or in characters if it was too long to tokenise


def _ids(name: str, value: Any) -> list[int]:
    ids = checks.listed(name, value)
    all_plain = set(map(type, ids)) == {int}
    return ids if all_plain else [checks.integer("each token id", token) for token in ids]


class InputProcessor:
    def __init__(
        self,
        checkpoint: "Checkpoint",
        tokenizer: Tokenizer | None,
        limits: Limits,
        config: EngineConfig,
        check: PromptCheck | None,
        structure: Callable[[], Structure],  # is called only if a request needs it
        open_adapter: OpenAdapter = no_adapters,
    ) -> None:
        self.open_adapter = open_adapter
        self.structure = structure
        self._reasons = bool(config.reasoning_parser)
        self.model = checkpoint.name
        self._tokenizer = tokenizer
        self._limits = limits
        self._accept = check or (lambda *_: Accepted(limits.max_model_len))
        assert config.seed is not None
        self.seed = config.seed
        self._seeds = random.Random(str(config.seed))
        self._ids = count()
        self._max_logprobs = min(config.max_logprobs or limits.vocab_size, limits.vocab_size)
        self._warned = config.skip_tokenizer_init  # that there is no tokenizer
        if tokenizer:  # cached, because all the prompts of a call have the same words
            self._read_words = lru_cache(8)(partial(BadWords, tokenizer, limits.vocab_size))
        protects = tokenizer and not config.parse_special_tokens
        self._control_tokens = ControlTokens(self.tokenizer) if protects else None
        self._generation = read_generation_config(
            checkpoint,
            tokenizer.eos_token_id if tokenizer else None,
            limits.vocab_size,
            only_eos=config.generation_config == "vllm",
        )
        self.defaults = self._generation.defaults

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError(
                f"{self.model} has no tokenizer.json, so it takes only token ids. To make one "
                "from vocab.json or tokenizer.model, save the tokenizer again with transformers"
            )
        return self._tokenizer

    def prompt_groups(
        self, prompts: Any, params: OneOrEach, lora: Any = None
    ) -> list[RequestGroup]:
        """For one prompt or many."""
        one = isinstance(prompts, str | Mapping)
        many = [prompts] if one else checks.listed("prompts", prompts)
        if many and isinstance(many[0], numbers.Number):
            many = [many]
        return self._groups(many, params, lora, self.tokenize)

    def prompt_group(
        self, prompt: Any, params: SamplingParams | None, lora: Any = None
    ) -> RequestGroup:
        return self._groups([prompt], [params], [lora], self.tokenize)[0]

    def chat_groups(
        self, messages: Any, params: OneOrEach, lora_request: Any = None, **options: Any
    ) -> list[RequestGroup]:
        """For one conversation or many."""
        many = checks.listed("messages", messages)
        if many and not isinstance(many[0], list | tuple):
            many = [many]
        return self._groups(many, params, lora_request, partial(self.tokenize_chat, **options))

    def stream_group(self, prompt: Any, params: Any, chat_options: dict[str, Any]) -> RequestGroup:
        """For one prompt or one conversation, whose output is one text."""
        checks.known_names("keyword", chat_options, (*CHAT_OPTIONS, "lora_request"))
        chat_options = dict(chat_options)
        lora = chat_options.pop("lora_request", None)
        self.tokenizer  # noqa: B018 (it raises if there is none, and so no text to stream)
        if isinstance(params, SamplingParams) and params.n != 1:
            raise ValueError("a stream is one completion; for n > 1 use generate() or step()")
        if isinstance(params, SamplingParams) and not params.detokenize:
            raise ValueError("a stream is text, so it needs detokenize=True")
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            return self.chat_groups([prompt], [params], [lora], **chat_options)[0]
        if chat_options:
            raise TypeError(f"{next(iter(chat_options))} is for conversations, not plain prompts")
        return self.prompt_group(prompt, params, lora)

    def tokenize(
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
        checks.known_names("prompt key", prompt, (*_PROMPT_FORMS, "cache_salt", "kv_boundary"))
        if sum(form in prompt for form in _PROMPT_FORMS) != 1:
            raise ValueError("a dict needs either prompt, prompt_token_ids or chunks")
        salt = prompt.get("cache_salt")
        salt = "" if salt is None else checks.text("cache_salt", salt)
        keep = self._tokens_to_keep(params, "chunks" in prompt or bool(prompt.get("kv_boundary")))
        if "prompt" in prompt:
            text = checks.text("the prompt", prompt["prompt"])
            ids = self._encode(text, keep, add_special_tokens=add_special_tokens)
            read = TokenizedPrompt(text, ids)
        elif "chunks" in prompt:
            read = self._tokenize_chunks(checks.listed("chunks", prompt["chunks"]))
        else:
            ids = _ids("a prompt that is not text", prompt["prompt_token_ids"])
            read = TokenizedPrompt(None, ids[-keep:] if keep else ids)
        return replace(read, cache_salt=salt, kv_boundary=prompt.get("kv_boundary"))

    def render_chat(
        self,
        conversation: Any,
        params: SamplingParams | None = None,
        *,
        max_characters: int | None = None,  # a server's limit on the text that it tokenises
        **options: Any,
    ) -> RenderedChat:
        form = params.structured_outputs if params else None
        chat = render_chat(
            self.tokenizer,
            self.structure,
            self._reasons,
            self._control_tokens,
            conversation,
            form.json if form else None,
            **options,
        )
        if max_characters and len(chat.text) > max_characters:
            raise ValueError(
                f"the chat template makes {len(chat.text):,} characters of this request, and the "
                f"limit for a request of its size is {max_characters:,}"
            )
        return chat

    def tokenize_chat(
        self, conversation: Any, params: SamplingParams | None = None, **options: Any
    ) -> TokenizedPrompt:
        chat = self.render_chat(conversation, params, **options)
        keep = self._tokens_to_keep(params, has_boundary=chat.context is not None)
        encode = partial(self._encode, tokenizer=chat.tokenizer, add_special_tokens=False)
        ids = encode(chat.text, keep)
        shared = commonprefix([ids, encode(chat.context or "")])
        text = chat.text if chat.tokenizer is self._tokenizer else chat.text.replace(BREAK, "")
        return TokenizedPrompt(text, ids, kv_boundary=len(shared) or None, reply=chat.reply)

    def check_length(self, prompt: TokenizedPrompt, params: SamplingParams) -> None:
        if len(prompt.ids) + (params.max_tokens != 0) > self._limits.max_model_len:
            raise self._too_long(f"{len(prompt.ids)} tokens")

    def _groups(
        self,
        prompts: list[Any],
        params: OneOrEach,
        lora: Any,
        tokenize: Callable[..., TokenizedPrompt],
    ) -> list[RequestGroup]:
        """Check everything first, so that a refusal uses up no id and no seed."""
        one = not isinstance(params, list | tuple)
        each = [params] * len(prompts) if one else checks.listed("sampling_params", params)
        if len(each) != len(prompts):
            raise ValueError(
                f"there are {len(prompts)} prompts and {len(each)} SamplingParams; "
                "pass one SamplingParams, or one for each prompt"
            )
        checked: list[tuple[TokenizedPrompt, SamplingParams, Accepted]] = []
        adapters = adapters_for(lora, len(prompts), self.open_adapter)
        for index, (prompt, given) in enumerate(zip(prompts, each, strict=True)):
            try:
                own = checked[0][1] if one and checked else self._check_params(given)
                tokenized = tokenize(prompt, own)
                adapter = tokenized.adapter or adapters[index]
                salt = salted(tokenized.cache_salt, adapter)
                tokenized = replace(tokenized, adapter=adapter, cache_salt=salt)
                checked.append((tokenized, own, self._check_prompt(tokenized, own)))
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"prompt {index}: {error}") from None
        return [self._group(*entry) for entry in checked]

    def _tokenize_chunks(self, chunks: list[Any]) -> TokenizedPrompt:
        """Each is tokenised alone, whatever its neighbours are. Only the first gets a BOS."""
        parts = list[list[int]]()
        length = 0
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
        return TokenizedPrompt(text, list(chain.from_iterable(parts)), chunk_ends=ends)

    def _tokens_to_keep(self, params: SamplingParams | None, has_boundary: bool) -> int | None:
        if params is None or (keep := params.truncate_prompt_tokens) is None:
            return None
        if has_boundary:
            raise ValueError("truncate_prompt_tokens does not work with chunks or kv_boundary")
        most = self._limits.max_model_len - (params.max_tokens != 0)
        if keep == -1:  # all that leave room for the output, unless that alone fills the context
            keep = self._limits.max_model_len - (params.max_tokens or 0)
        return min(keep, most) if keep > 0 else most

    def _encode(
        self,
        text: str,
        keep: int | None = None,
        *,
        add_special_tokens: bool,
        tokenizer: Tokenizer | None = None,
    ) -> list[int]:
        tokenizer = tokenizer or self.tokenizer
        if keep:
            return encode_end(tokenizer, text, keep, add_special_tokens=add_special_tokens)
        most = self._limits.max_model_len
        ids = encode_within(tokenizer, text, most, add_special_tokens=add_special_tokens)
        if ids is None:
            raise self._too_long(f"{len(text)} characters")
        return ids

    def _too_long(self, size: str) -> PromptTooLongError:
        error = PromptTooLongError(
            f"it is too long: {size}, and max_model_len is {self._limits.max_model_len} tokens, "
            "output included. Shorten it, or raise max_model_len if the model and KV pool allow"
        )
        error.size = size
        return error

    def _check_prompt(self, prompt: TokenizedPrompt, params: SamplingParams) -> Accepted:
        if not prompt.ids:
            raise ValueError("it is empty; give at least one token")
        self.check_length(prompt, params)
        self._check_ids("it", prompt.ids)
        if prompt.kv_boundary is not None:
            checks.integer("kv_boundary", prompt.kv_boundary, 1, len(prompt.ids))
        accepted = self._accept(prompt, params)
        if not (params.structured_outputs or prompt.reply):
            return accepted
        grammars = self.structure().grammars(params, prompt.reply, self._stop_ids(params))
        return accepted._replace(new_grammar=grammars)

    def _check_ids(self, name: str, ids: Sequence[int]) -> None:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self._limits.vocab_size:
                last = self._limits.vocab_size - 1
                raise ValueError(f"{name} has the id {token}; the vocabulary is ids 0 to {last}")

    def _check_params(self, given: Any) -> SamplingParams:
        """Returns a checked copy, which the caller's later changes do not affect."""
        if not isinstance(given, SamplingParams | None):
            raise TypeError(f"sampling_params must be SamplingParams, not {checks.brief(given)}")
        params = (given or self.defaults).clone()
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            self._check_ids(name, list(getattr(params, name) or ()))
        for name in ("logprobs", "prompt_logprobs"):
            checks.integer(name, getattr(params, name) or 0, 0, self._max_logprobs)
        for name in ("stop", "bad_words", "structured_outputs"):
            if getattr(params, name) and self._tokenizer is None:
                needy = "stop strings" if name == "stop" else name
                raise ValueError(f"{needy} need a tokenizer, and {self.model} has none")
        allowed = params.allowed_token_ids or range(self._limits.vocab_size)
        if params.min_tokens and self._stop_ids(params).issuperset(allowed):
            raise ValueError("min_tokens cannot be met: every allowed token is a stop token")
        if self._generation.suppressed_first.issuperset(allowed):
            raise ValueError("the model's generation_config.json suppresses every allowed token")
        words = self._bad_words(params)
        endings = set[int]().union(*words.endings.values()) if words else set()
        if endings.issuperset(allowed):
            raise ValueError("bad_words could ban every one of allowed_token_ids")
        stops = self._stop_ids(params) if params.min_tokens else ()
        if endings.union(stops, self._generation.suppressed_first).issuperset(allowed):
            raise ValueError(
                "bad_words, min_tokens and the tokens that the model suppresses could together "
                "ban every allowed token"
            )
        return params

    def _bad_words(self, params: SamplingParams) -> BadWords | None:
        return self._read_words(tuple(params.bad_words)) if params.bad_words else None

    def _stop_ids(self, params: SamplingParams) -> frozenset[int]:
        eos = frozenset() if params.ignore_eos else self._generation.eos_ids
        return eos.union(params.stop_token_ids or ())

    def _group(
        self, prompt: TokenizedPrompt, params: SamplingParams, accepted: Accepted
    ) -> RequestGroup:
        group_id = str(next(self._ids))
        tokenizer = self._tokenizer if params.detokenize else None
        if params.detokenize and tokenizer is None and not self._warned:
            self._warned = True
            logger.warning(f"{self.model} has no tokenizer.json, so `text` stays empty.")
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        most = accepted.max_length if params.max_tokens is None else params.max_tokens
        completions = []
        bad_words = self._bad_words(params)
        markers = prompt.reply.markers if prompt.reply else ()
        for index in range(params.n):
            request = Request(
                id=f"{group_id}.{index}" if index else group_id,
                params=params,
                tokens=list(prompt.ids),
                max_length=min(len(prompt.ids) + most, accepted.max_length),
                seed=seed,
                index=index,
                cache_salt=prompt.cache_salt,
                adapter=prompt.adapter,
                stop_ids=self._stop_ids(params),
                suppressed=self._generation.suppressed,
                suppressed_first=self._generation.suppressed_first,
                bad_words=bad_words,
                grammar=accepted.new_grammar() if accepted.new_grammar else None,
                detokenizer=Detokenizer(tokenizer, prompt.ids, params, markers)
                if tokenizer
                else None,
            )
            accepted.register(request)
            parser = prompt.reply.parser(prompt.ids, index, params) if prompt.reply else None
            completions.append(Completion(request, parser, prompt.reply))
        return RequestGroup(group_id, prompt.text, completions, tokenizer, self._limits.block_bytes)
