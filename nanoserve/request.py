"""One completion as the scheduler sees it: a list of tokens, and how many of them have KV.

    tokens     | prompt . . . . . . . . . . | output . . . . |
    computed   |------------------->|                          KV is stored
    scheduled  |------------------------------->|              KV is stored, or being computed

There is no prefill phase and no decode phase. A request has some uncomputed tokens, and when the
last of them is computed, it samples a new one. Plans depend on counts alone, so a token can be
scheduled while it is still "in flight": being sampled by an earlier step.
"""

import time
from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import xxhash

from nanoserve.outputs import FinishReason, Logprobs
from nanoserve.sampling_params import SamplingParams
from nanoserve.step import History, SampleSpec, Scoring, Tables, TokenMask
from nanoserve.text.bad_words import BadWords
from nanoserve.text.detokenizer import Detokenizer


class Grammar(Protocol):
    """Follows one completion, and says which tokens may come next."""

    @property
    def error(self) -> str | None:
        """Why no token can come next, if none can."""

    def mask(self, drafts: Sequence[int], base_mask: TokenMask | None) -> TokenMask | None:
        """For the token that follows the output and these drafts. It includes `base_mask`."""

    def advance(self, token: int) -> bool:
        """Add a token to the output. Returns True if nothing can follow it."""


@dataclass(eq=False, repr=False, kw_only=True)
class Request:
    id: str
    params: SamplingParams
    tokens: list[int]
    max_length: int  # it ends with "length" at this many tokens, prompt included
    seed: int = 0
    index: int = 0  # among the `n` completions of one prompt
    priority: int = 0  # only a scheduler hook reads it
    cache_salt: str = ""  # only requests with the same salt share blocks
    shares_output: bool = True  # whether its output may supply drafts to others with that salt
    stop_ids: frozenset[int] = frozenset()
    suppressed: frozenset[int] = frozenset()  # tokens that the model's files forbid
    suppressed_first: frozenset[int] = frozenset()  # the same, for the first token of the output
    bad_words: BadWords | None = None
    grammar: Grammar | None = None
    detokenizer: Detokenizer | None = None
    attachments: Mapping[type, Any] = field(default_factory=dict)  # from features, by their types

    prompt_length: int = field(init=False)
    token_array: "array[int]" = field(default_factory=lambda: array("i"))  # int32, for penalties
    scheduled: int = 0
    computed: int = 0
    num_in_flight: int = 0  # tokens that are being sampled, and are not yet in `tokens`
    tables: Tables = ()  # this and the next two are for the block manager
    held_blocks: int = 0
    block_hashes: list[bytes] = field(default_factory=list)

    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # from the second token on
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    error: str | None = None  # from a feature: the cause to give if no token can be sampled
    cached_tokens: int | None = None  # found in the prefix cache when it was first admitted
    preemptions: int = 0
    lost_until: int = 0  # for reports: the positions before this one have been computed once
    peak_blocks: int = 0
    final_blocks: int = 0
    first_token_time: float | None = None
    finish_time: float = 0.0

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        bans = self.suppressed or self.bad_words or self.grammar or self.params.allowed_token_ids
        self._always_edits_logits = bool(bans or self.params.penalizes)

    def __repr__(self) -> str:
        return f"Request({self.id}, {self.computed} of {len(self.tokens)} tokens computed)"

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def num_unscheduled_tokens(self) -> int:
        """Tokens that no step has been given yet, including any in flight."""
        length = len(self.tokens) + self.num_in_flight
        if self.num_in_flight and length >= self.max_length:
            return 0  # the token in flight ends the request, so it needs no KV
        return length - self.scheduled

    @property
    def needs_prompt_logprobs(self) -> bool:
        wanted = self.params.prompt_logprobs is not None and self.index == 0
        return wanted and len(self.prompt_logprobs) < self.prompt_length - 1

    @property
    def max_cache_hit(self) -> int:
        """The most tokens that it may take from the prefix cache, which stores no logits."""
        return len(self.prompt_logprobs) if self.needs_prompt_logprobs else len(self.tokens) - 1

    def sample_specs_after(self, end: int) -> tuple[SampleSpec, ...]:
        """What a chunk that ends at `end` samples: one token, or none if it is mid-prompt."""
        reaches_last_token = len(self.tokens) + self.num_in_flight <= end < self.max_length
        return (self.sample_spec_at(end),) if reaches_last_token else ()

    def sample_spec_at(self, position: int, drafts: Sequence[int] = ()) -> SampleSpec:
        """How to sample the token at this position, which may follow some drafts."""
        noise_key = xxhash.xxh3_64_intdigest(b"%d %d %d" % (self.seed, self.index, position))
        if position > self.prompt_length + self.params.min_tokens and not self._always_edits_logits:
            return SampleSpec(self.params, noise_key)
        mask = self._mask_at(position, drafts)
        history = self._history_at(position, drafts) if self.params.penalizes else None
        return SampleSpec(self.params, noise_key, mask, history)

    def scoring_within(self, start: int, end: int) -> Scoring | None:
        """The prompt log-probabilities that are still missing for these positions, if any."""
        if start >= self.prompt_length or not self.needs_prompt_logprobs:
            return None
        start = max(start, len(self.prompt_logprobs))
        targets = tuple(self.tokens[start + 1 : min(end + 1, self.prompt_length)])
        return Scoring(start, targets, self.params.prompt_logprobs or 0) if targets else None

    def append(self, token: int) -> bool:
        """Take a sampled token. True if it is a stop token, or ends a stop string or a grammar."""
        self.tokens.append(token)
        if self.first_token_time is None:
            self.first_token_time = time.perf_counter()
        if token in self.stop_ids:
            if self.detokenizer and self.params.include_stop_str_in_output:
                self.detokenizer.add(token, may_stop=False)
            self.stop_reason = token if token in (self.params.stop_token_ids or ()) else None
            return True
        if self.detokenizer is not None:
            may_stop = len(self.tokens) - self.prompt_length > self.params.min_tokens
            self.stop_reason = self.detokenizer.add(token, may_stop=may_stop)
        if self.stop_reason is not None:
            return True
        return self.grammar is not None and self.grammar.advance(token)

    def _mask_at(self, position: int, drafts: Sequence[int]) -> TokenMask | None:
        """The tokens that may not be sampled, or None if all may."""
        output_index = position - self.prompt_length
        banned: Collection[int] = self.suppressed_first if output_index == 0 else self.suppressed
        if output_index < self.params.min_tokens:
            banned = [*banned, *self.stop_ids]
        if self.bad_words:
            output = [*self.tokens[self.prompt_length :], *drafts]
            banned = [*banned, *self.bad_words.banned_after(output)]
        mask = None
        if banned or self.params.allowed_token_ids:
            mask = TokenMask(self.params.allowed_token_ids or (), banned)
        return self.grammar.mask(drafts, mask) if self.grammar else mask

    def _history_at(self, position: int, drafts: Sequence[int]) -> History:
        self.token_array.extend(self.tokens[len(self.token_array) :])
        prompt = b""
        if self.params.repetition_penalty != 1:
            prompt = self.token_array[: self.prompt_length].tobytes()
        output = self.token_array[self.prompt_length :] + array("i", drafts)
        last_in_flight = position > len(self.tokens) + len(drafts)
        return History(prompt, output.tobytes(), last_in_flight)
