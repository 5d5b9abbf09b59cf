"""Builds the `Grammar` of a request from its form, its tools and its thinking budget."""

from collections.abc import Callable
from functools import partial

from nanoserve.features.structured import formats
from nanoserve.features.structured.budget import Budget, BudgetedGrammar
from nanoserve.features.structured.choice import CallOrAnswer, Choice
from nanoserve.features.structured.drafter import Forcing
from nanoserve.features.structured.formats import ReasoningFormat
from nanoserve.features.structured.grammars import LINE_BREAKS, GrammarWriter
from nanoserve.features.structured.matcher import Compiler
from nanoserve.features.structured.parser import Layout
from nanoserve.sampling_params import SamplingParams
from nanoserve.text.token_bytes import token_bytes
from nanoserve.text.tokenizer import Tokenizer

NewGrammar = Callable[[], Forcing]  # makes one for each completion


class Constraints:
    def __init__(
        self,
        tokenizer: Tokenizer,
        compiler: Callable[[], Compiler],  # is called only if a grammar has to be compiled
        params: SamplingParams,
        layout: Layout,
        stop_ids: frozenset[int],
    ) -> None:
        self._tokenizer = tokenizer
        self._compiler = compiler
        self._params = params
        self._layout = layout
        self._stop_ids = stop_ids

    def grammars(self) -> NewGrammar | None:
        layout = self._layout
        is_enforced = layout.is_enforced(self._params)
        whole = self._reply(may_reason=True) if is_enforced else None
        tokens = self._params.thinking_token_budget
        if tokens is None or layout.reasoning is None:
            return whole
        # Without a grammar, gpt-oss could start its next message with more reasoning.
        answer = self._reply(may_reason=False) if is_enforced or layout.has_channels else None
        return partial(BudgetedGrammar, self._budget(tokens, layout.reasoning), whole, answer)

    def _reply(self, may_reason: bool) -> NewGrammar:
        """The whole reply, or only what follows reasoning that the budget has closed."""
        layout = self._layout
        wanted = self._params.structured_outputs
        writer = GrammarWriter(self._compiler().special_id)
        start = writer.output(wanted) if wanted else ""
        if layout.has_channels:  # its header lets the model choose between a call and an answer
            return self._compile(writer, writer.channels(layout, start or None, may_reason))
        if layout.calling:
            if layout.may_wrap_answer(self._params):
                start = writer.maybe_after_opener(layout.calling[1], start)
            start = writer.calls(*layout.calling, start or None)
        if not may_reason:
            start = f"{LINE_BREAKS} ({start})"
        elif layout.reasoning:
            opened = layout.is_reasoning
            start = writer.after_reasoning(layout.reasoning, opened, start, layout.calling)
        grammar = self._compile(writer, start)
        if not (wanted and layout.calling) or layout.calling[0].required:
            return grammar
        form = layout.calling[1]
        choice = Choice(
            openers=self._first_tokens(list(form.openers or [form.lead])),
            line_breaks=self._first_tokens(["\n", "\n\n"]),
            stop_ids=self._stop_ids,
            reasoning=layout.reasoning if may_reason else None,
            is_reasoning=layout.is_reasoning,
            token_bytes=partial(token_bytes, self._tokenizer),
        )
        return partial(CallOrAnswer, grammar, choice)

    def _first_tokens(self, markers: list[str]) -> int:
        """A bit for each token that can start one of these markers."""
        writer = GrammarWriter(self._compiler().special_id)
        grammar = writer.finish(writer.any_of(markers))
        mask = self._compiler().matchers(grammar, frozenset())().mask((), None)
        assert mask
        return int.from_bytes(mask.bits, "little")

    def _compile(self, writer: GrammarWriter, start: str) -> NewGrammar:
        return self._compiler().matchers(writer.finish(start), self._stop_ids)

    def _budget(self, tokens: int, form: ReasoningFormat) -> Budget:
        closing = form.closer
        if form == formats.CHANNELS:
            closing += f"{formats.START}assistant"
        encode = partial(self._tokenizer.encode, add_special_tokens=False)
        return Budget(
            tokens=tokens,
            form=form,
            is_open=self._layout.is_reasoning,
            label=tuple(encode(form.label)),
            closing=tuple(encode(closing)),
            token_bytes=partial(token_bytes, self._tokenizer),
        )
