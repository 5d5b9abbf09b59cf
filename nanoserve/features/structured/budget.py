"""Closes a reply's reasoning when it has used up `thinking_token_budget`.

Where the reasoning stands is a pure function of the tokens so far. So drafts are masked as real
tokens would be, and batching and preemption change nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from nanoserve.features.structured import formats
from nanoserve.features.structured.drafter import Forcing
from nanoserve.features.structured.formats import ReasoningFormat
from nanoserve.step import TokenMask

_LONGEST_HEADER = 400  # characters that are kept of what comes before the reasoning


class Progress(NamedTuple):
    """`closing` and `closed` are for reasoning that the budget ended; `over` is for all other."""

    phase: Literal["before", "inside", "closing", "closed", "over"]
    text: str = ""  # the end of the text so far, in which a marker may have begun
    used: int = 0
    forced: tuple[int, ...] = ()  # the tokens that must come next


@dataclass(frozen=True, kw_only=True)
class Budget:
    tokens: int
    form: ReasoningFormat
    is_open: bool  # the prompt has opened the reasoning
    label: tuple[int, ...]  # the tokens of the form's label
    closing: tuple[int, ...]  # the tokens that end the reasoning
    token_bytes: Callable[[int], bytes]

    def start(self) -> Progress:
        return self._inside("", 0) if self.is_open else Progress("before")

    def after(self, progress: Progress, token: int) -> Progress:
        if progress.phase in ("closed", "over"):
            return progress
        if progress.forced[1:]:
            return progress._replace(forced=progress.forced[1:])
        if progress.phase == "closing":
            return Progress("closed")
        if progress.forced:  # the label has ended
            return self._inside("", progress.used)
        text = progress.text + self.token_bytes(token).decode("latin-1")  # markers are ASCII
        if progress.phase == "inside":
            return self._inside(text, progress.used + 1)
        if self.form == formats.CHANNELS:
            return self._between_thoughts(text, progress.used)
        return self._before(text.lstrip(" \t\r\n"))

    def _before(self, text: str) -> Progress:
        opener = self.form.opener
        if not text.startswith(opener):
            return Progress("before", text) if opener.startswith(text) else Progress("over")
        if rest := text.removeprefix(opener):  # one token ends the opener and begins the reasoning
            return self._inside(rest, 1)
        return Progress("inside", forced=self.label) if self.label else self._inside("", 0)

    def _between_thoughts(self, text: str, used: int) -> Progress:
        """gpt-oss may reason in several messages, which share the budget."""
        header, marker, _ = text.partition(formats.MESSAGE)
        if not marker:
            return Progress("before", text[-_LONGEST_HEADER:], used)
        if formats.is_analysis(header.rpartition(formats.END)[2]):
            return self._inside("", used)
        return Progress("before", "", used)

    def _inside(self, text: str, used: int) -> Progress:
        if self.form == formats.CHANNELS:
            for marker in (formats.END, formats.START, formats.CHANNEL):
                if marker in text:
                    return Progress("before", marker, used - 1)
        elif self.form.closer in text:
            return Progress("over")
        if used >= self.tokens:
            return Progress("closing", forced=self.closing)
        return Progress("inside", text[-len(formats.CHANNEL + self.form.closer) :], used)


class BudgetedGrammar(Forcing):
    """A `Grammar` that adds a budget to another, or to none.

    The budget may cut the reasoning anywhere, even within a character, where the grammar of the
    whole reply could not go on. So a second grammar, of the answer alone, takes over from there.
    """

    def __init__(
        self,
        budget: Budget,
        new_whole: Callable[[], Forcing] | None,
        new_answer: Callable[[], Forcing] | None,
    ) -> None:
        self._budget = budget
        self._progress = budget.start()
        self._whole = new_whole() if new_whole else None
        self._answer = new_answer() if new_answer else None

    @property
    def error(self) -> str | None:
        grammar = self._grammar(self._progress)
        return grammar.error if grammar else None

    def mask(self, drafts: Sequence[int], base_mask: TokenMask | None) -> TokenMask | None:
        progress = self._progress
        first = 0  # of the drafts that the grammar in charge has to see
        for count, token in enumerate(drafts, 1):
            if progress.phase == "closing":
                first = count
            progress = self._budget.after(progress, token)
        if progress.forced:
            token = progress.forced[0]
            return TokenMask((), (), (1 << token).to_bytes(token // 8 + 1, "little"))
        grammar = self._grammar(progress)
        return grammar.mask(drafts[first:], base_mask) if grammar else base_mask

    def advance(self, token: int) -> bool:
        grammar = self._grammar(self._progress)
        self._progress = self._budget.after(self._progress, token)
        return grammar.advance(token) if grammar else False

    def forced(self) -> list[int]:
        if self._progress.forced:
            return list(self._progress.forced)
        grammar = self._grammar(self._progress)
        return grammar.forced() if grammar else []

    def _grammar(self, progress: Progress) -> Forcing | None:
        if progress.phase == "closing":
            return None
        return self._answer if progress.phase == "closed" else self._whole
