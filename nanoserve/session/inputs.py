"""Checks what users submit, from Python, HTTP, batch files and Ray alike, and makes its requests.

Nothing here queues work, so any thread may call it.
"""

import numbers
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import count
from typing import TYPE_CHECKING, Any

from nanoserve.cache.layout import Limits
from nanoserve.config import EngineConfig
from nanoserve.prompts import Adapter, LoRARequest, TokenizedPrompt
from nanoserve.request import Request
from nanoserve.sampling_params import SamplingParams
from nanoserve.session.chats import CHAT_OPTIONS, ChatTokenizer
from nanoserve.session.divided_reply import DividedReply
from nanoserve.session.generation_config import read_generation_config
from nanoserve.session.request_group import Completion, RequestGroup
from nanoserve.session.tokenizing import PromptTokenizer
from nanoserve.support import checks
from nanoserve.support.log import logger
from nanoserve.text.bad_words import BadWords
from nanoserve.text.detokenizer import Detokenizer
from nanoserve.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # they import torch, which a batch that has nothing to do need not wait for
    from nanoserve.feature import Feature
    from nanoserve.loading.checkpoint import Checkpoint

CLOSED = "this engine is closed"

OneOrEach = SamplingParams | Sequence[SamplingParams | None] | None


class InputProcessor:
    def __init__(
        self,
        checkpoint: "Checkpoint",
        tokenizer: Tokenizer | None,
        limits: Limits,
        config: EngineConfig,
        features: list["Feature"],
        on_demand: Mapping[str, Callable[[], Any]],  # each adds a feature once, and returns it
    ) -> None:
        assert config.seed is not None
        self.model = checkpoint.name
        self.seed = config.seed
        self.max_model_len = limits.max_model_len
        refusal = "".join(feature.cannot_generate for feature in features)
        self.prompts = PromptTokenizer(checkpoint.name, tokenizer, limits.max_model_len, refusal)
        self.chats = ChatTokenizer(self.prompts, config, features, on_demand["structured"])
        self._tokenizer = tokenizer
        self._limits = limits
        self._features = features
        self._on_demand = on_demand
        self._seeds = random.Random(str(config.seed))
        self._ids = count()
        self._is_closed = False
        self._has_priorities = config.scheduling_policy == "priority"
        self._max_logprobs = min(config.max_logprobs or limits.vocab_size, limits.vocab_size)
        self._has_warned = config.skip_tokenizer_init  # that there is no tokenizer
        if tokenizer is not None:  # cached, because all the prompts of a call have the same words
            self._read_words = lru_cache(8)(partial(BadWords, tokenizer, limits.vocab_size))
        self._generation = read_generation_config(
            checkpoint,
            None if tokenizer is None else tokenizer.eos_token_id,
            limits.vocab_size,
            only_eos=config.generation_config == "vllm",
        )
        self.defaults = self._generation.defaults

    def prompt_groups(
        self, prompts: Any, params: OneOrEach, lora_request: Any = None, priority: Any = None
    ) -> list[RequestGroup]:
        """For one prompt or many."""
        if isinstance(prompts, str | Mapping):
            prompts = [prompts]
        prompts = checks.listed("prompts", prompts)
        if prompts and isinstance(prompts[0], numbers.Number):  # one prompt, of token ids
            prompts = [prompts]
        return self._groups(prompts, params, lora_request, priority, self.prompts.tokenize)

    def prompt_group(
        self,
        prompt: Any,
        params: SamplingParams | None,
        lora_request: Any = None,
        priority: Any = None,
    ) -> RequestGroup:
        (group,) = self._groups(
            [prompt], [params], [lora_request], [priority], self.prompts.tokenize
        )
        return group

    def chat_groups(
        self,
        messages: Any,
        params: OneOrEach,
        lora_request: Any = None,
        priority: Any = None,
        **options: Any,
    ) -> list[RequestGroup]:
        """For one conversation or many."""
        chats = checks.listed("messages", messages)
        if chats and not isinstance(chats[0], list | tuple):
            chats = [chats]
        tokenize = partial(self.chats.tokenize, **options)
        return self._groups(chats, params, lora_request, priority, tokenize)

    def stream_group(self, prompt: Any, params: Any, chat_options: dict[str, Any]) -> RequestGroup:
        """For one prompt or one conversation, whose output is one text."""
        checks.known_names("keyword", chat_options, (*CHAT_OPTIONS, "lora_request", "priority"))
        chat_options = dict(chat_options)
        lora_request = chat_options.pop("lora_request", None)
        priority = chat_options.pop("priority", None)
        self.prompts.tokenizer  # noqa: B018 (it raises if there is none, and so no text to stream)
        if isinstance(params, SamplingParams) and params.n != 1:
            raise ValueError("a stream is one completion; for n > 1 use generate() or step()")
        if isinstance(params, SamplingParams) and not params.detokenize:
            raise ValueError("a stream is text, so it needs detokenize=True")
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            (group,) = self.chat_groups(
                [prompt], [params], [lora_request], [priority], **chat_options
            )
            return group
        if chat_options:
            raise TypeError(f"{next(iter(chat_options))} is for conversations, not plain prompts")
        return self.prompt_group(prompt, params, lora_request, priority)

    def pooling(self, adapter: Adapter | None = None) -> Any:
        """What makes the `Call` of `embed`, `score`, `choose` or `hidden_states`.

        A server gives an `adapter` that it has opened already, in place of a `lora_request`.
        """
        if self._is_closed:
            raise RuntimeError(CLOSED)
        return self._on_demand["pooling"]().calls(self, adapter)

    def checked_group(self, prompt: TokenizedPrompt, params: SamplingParams) -> RequestGroup:
        """For a feature's own request, whose `params` need no check and never change."""
        return self._group(self._prepare(prompt, params, None), params)

    def check_prompt(self, prompt: TokenizedPrompt, params: SamplingParams) -> None:
        """Refuse now what `checked_group` would refuse later."""
        self._prepare(prompt, params, None)

    def open_adapter(self, request: LoRARequest | None) -> Adapter | None:
        for feature in self._features:
            if adapter := feature.open_adapter(request):
                return adapter
        if request is not None:
            raise ValueError("lora_request needs an Engine that was made with enable_lora=True")
        return None

    def warm_up(self) -> None:
        """Do now what the first requests would wait for, since it would stall running streams."""
        if self._tokenizer is not None and not self.prompts.refusal:
            self._on_demand["structured"]()
        for feature in self._features:
            with suppress(ValueError):  # only a request that needs this feature has to know
                feature.warm_up()

    def close(self) -> None:
        """Let go of the features, which may hold weights."""
        self._is_closed = True
        self._features.clear()

    def _groups(
        self,
        prompts: list[Any],
        params: OneOrEach,
        lora_request: Any,
        priority: Any,
        tokenize: Callable[..., TokenizedPrompt],
    ) -> list[RequestGroup]:
        """Check everything first, so that a refusal uses up no id and no seed."""
        if self._is_closed:
            raise RuntimeError(CLOSED)
        self.prompts.require_generation()
        all_params = _one_for_each(params, len(prompts), "SamplingParams", "SamplingParams")
        lora_requests = _one_for_each(lora_request, len(prompts), "in lora_request", "LoRARequest")
        priorities = _one_for_each(priority, len(prompts), "priorities", "priority")
        # An object that several prompts share is read only once.
        distinct = {id(request): request for request in lora_requests}
        adapters = {key: self.open_adapter(request) for key, request in distinct.items()}
        checked_params: dict[int, SamplingParams] = {}
        checked = []
        for index, (prompt, given) in enumerate(zip(prompts, all_params, strict=True)):
            try:
                if id(given) not in checked_params:
                    checked_params[id(given)] = self._check_params(given)
                prompt_params = checked_params[id(given)]
                tokenized = tokenize(prompt, prompt_params)
                if priorities[index] is not None:
                    tokenized = replace(tokenized, priority=self.check_priority(priorities[index]))
                adapter = adapters[id(lora_requests[index])]
                checked.append((self._prepare(tokenized, prompt_params, adapter), prompt_params))
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"prompt {index}: {error}") from None
        return [self._group(prompt, prompt_params) for prompt, prompt_params in checked]

    def _check_params(self, given: Any) -> SamplingParams:
        """Returns a checked copy, which the caller's later changes do not affect."""
        if not isinstance(given, SamplingParams | None):
            raise TypeError(f"sampling_params must be SamplingParams, not {checks.brief(given)}")
        params = (given or self.defaults).clone()
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            self.check_ids(name, list(getattr(params, name) or ()))
        for name in ("logprobs", "prompt_logprobs"):
            checks.integer(name, getattr(params, name) or 0, 0, self._max_logprobs)
        for name in ("stop", "bad_words", "structured_outputs"):
            if getattr(params, name) and self._tokenizer is None:
                needy = "stop strings" if name == "stop" else name
                raise ValueError(f"{needy} need a tokenizer, and {self.model} has none")
        self._check_that_a_token_is_left(params)
        return params

    def _check_that_a_token_is_left(self, params: SamplingParams) -> None:
        allowed = params.allowed_token_ids or range(self._limits.vocab_size)
        early_stops = self._stop_ids(params) if params.min_tokens else frozenset()
        if early_stops.issuperset(allowed):
            raise ValueError("min_tokens cannot be met: every allowed token is a stop token")
        suppressed = self._generation.suppressed_first
        if suppressed.issuperset(allowed):
            raise ValueError("the model's generation_config.json suppresses every allowed token")
        words = self._bad_words(params)
        endings = (
            {token for tokens in words.endings.values() for token in tokens} if words else set()
        )
        if endings.issuperset(allowed):
            raise ValueError("bad_words could ban every one of allowed_token_ids")
        if endings.union(early_stops, suppressed).issuperset(allowed):
            raise ValueError(
                "bad_words, min_tokens and the tokens that the model suppresses could together "
                "ban every allowed token"
            )

    def _prepare(
        self, prompt: TokenizedPrompt, params: SamplingParams, adapter: Adapter | None
    ) -> TokenizedPrompt:
        if not prompt.ids:
            raise ValueError("it is empty; give at least one token")
        self.prompts.check_length(prompt, params)
        self.check_ids("it", prompt.ids)
        if prompt.kv_boundary is not None:
            checks.integer("kv_boundary", prompt.kv_boundary, 1, len(prompt.ids))
        prompt = replace(
            prompt,
            # A feature may put a NUL and its own text first, which no user's salt can then equal.
            cache_salt=prompt.cache_salt.replace("\0", "\0\0"),
            adapter=prompt.adapter or adapter,
            max_length=self._limits.max_model_len,
            stop_ids=self._stop_ids(params),
        )
        if params.structured_outputs or prompt.reply:
            self._on_demand["structured"]()
        if params.logits_processors:
            self._on_demand["processors"]()
        for feature in self._features:
            prompt = feature.prepare(prompt, params)
        return prompt

    def check_priority(self, given: Any) -> int:
        priority = checks.integer("priority", given)
        if priority and not self._has_priorities:
            raise ValueError("a priority other than 0 needs scheduling_policy='priority'")
        return priority

    def check_ids(self, name: str, ids: Sequence[int]) -> None:
        last = self._limits.vocab_size - 1
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token <= last:
                raise ValueError(f"{name} has the id {token}; the vocabulary is ids 0 to {last}")

    def _bad_words(self, params: SamplingParams) -> BadWords | None:
        return self._read_words(tuple(params.bad_words)) if params.bad_words else None

    def _stop_ids(self, params: SamplingParams) -> frozenset[int]:
        eos = frozenset() if params.ignore_eos else self._generation.eos_ids
        return eos.union(params.stop_token_ids or ())

    def _group(self, prompt: TokenizedPrompt, params: SamplingParams) -> RequestGroup:
        group_id = str(next(self._ids))
        tokenizer = self._tokenizer if params.detokenize else None
        if params.detokenize and tokenizer is None and not self._has_warned:
            self._has_warned = True
            logger.warning(f"{self.model} has no tokenizer.json, so `text` stays empty.")
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        max_length = prompt.max_length
        if params.max_tokens is not None:
            max_length = min(max_length, len(prompt.ids) + params.max_tokens)
        markers = prompt.reply.markers if prompt.reply else ()
        completions = []
        for index in range(params.n):
            detokenizer = None
            if tokenizer is not None:
                detokenizer = Detokenizer(tokenizer, prompt.ids, params, markers)
            request = Request(
                id=f"{group_id}.{index}" if index else group_id,
                params=params,
                tokens=list(prompt.ids),
                max_length=max_length,
                seed=seed,
                index=index,
                priority=prompt.priority,
                cache_salt=prompt.cache_salt,
                shares_output=prompt.shares_output,
                stop_ids=prompt.stop_ids,
                suppressed=self._generation.suppressed,
                suppressed_first=self._generation.suppressed_first,
                bad_words=self._bad_words(params),
                grammar=prompt.new_grammar() if prompt.new_grammar else None,
                detokenizer=detokenizer,
                attachments=prompt.attachments,
            )
            reply = DividedReply(prompt.reply, request) if prompt.reply else None
            completions.append(Completion(request, reply))
        return RequestGroup(group_id, prompt.text, completions, tokenizer, self._limits.block_bytes)


def _one_for_each(given: Any, prompts: int, plural: str, kind: str) -> list[Any]:
    if not isinstance(given, list | tuple | range):
        return [given] * prompts
    if len(given) != prompts:
        raise ValueError(
            f"there are {prompts} prompts and {len(given)} {plural}; "
            f"pass one {kind}, or one for each prompt"
        )
    return list(given)
