"""Leaves the choice between a call and a structured answer to the model.

A model that wants to answer in words puts little weight on an opener, and less still on the `{`
that the form demands. A plain mask would take the words away, and the opener would win. So the
sampler first draws a token without the mask, and a call can start only if that token starts it.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal, NamedTuple

from nanoserve.features.structured.drafter import Forcing
from nanoserve.features.structured.formats import ReasoningFormat, to_json
from nanoserve.step import TokenMask
from nanoserve.text.replies import Conversation


def with_answer_schema(chat: Conversation) -> Conversation:
    """Tell the model the form of its answer, which agents send only as a `response_format`.

    The words join the last message of the user. A new system message would replace the template's
    own, which may be what tells the model how to call tools.
    """
    asking = [i for i, message in enumerate(chat.messages) if message["role"] == "user"]
    if chat.answer_schema is None or not chat.messages:
        return chat
    words = (
        "Call tools first if you need them. "
        f"Give your final answer as JSON that fits this schema: {chat.answer_schema}"
    )
    keys = json.loads(chat.answer_schema).get("properties")
    # Without an example, small models copy the schema itself. But one that sees the example before
    # it has any result fills it in with invented values.
    if isinstance(keys, dict) and keys and chat.messages[-1]["role"] == "tool":
        pairs = ", ".join(f"{to_json(key)}: ..." for key in keys)
        words += f"\nWrite that answer as plain text, like {{{pairs}}}"
    messages = list(chat.messages)
    at = asking[-1] if asking else 0
    messages[at] = {**messages[at], "content": f"{messages[at]['content']}\n\n{words}"}
    return replace(chat, messages=messages)


class Stage(NamedTuple):
    """How near a reply is to the choice. At its `start`, it may still open its reasoning."""

    phase: Literal["start", "reasoning", "choosing", "calling", "answering"]
    text: str = ""  # the end of the text so far, in which a marker may have begun


@dataclass(frozen=True, kw_only=True)
class Choice:
    """It is made by the first token after any reasoning that is not only line breaks.

    After each whole call it is made again, between another call and the end of the reply.
    """

    openers: int  # a bit for each token that can start an opener
    line_breaks: int  # and for each that can come before one
    stop_ids: frozenset[int]
    reasoning: ReasoningFormat | None
    is_reasoning: bool  # the prompt has opened the reasoning
    token_bytes: Callable[[int], bytes]

    def start(self) -> Stage:
        if self.reasoning is None:
            return Stage("choosing")
        return Stage("reasoning" if self.is_reasoning else "start")

    def after(self, stage: Stage, token: int) -> Stage:
        if stage.phase in ("calling", "answering"):
            return stage
        text = stage.text + self.token_bytes(token).decode("latin-1")  # markers are ASCII
        form = self.reasoning
        if form and stage.phase != "choosing":
            if stage.phase == "reasoning" or text.startswith(form.opener):
                if form.closer not in text:
                    return Stage("reasoning", text[-len(form.closer) :])
                text = text.partition(form.closer)[2]
            elif form.opener.startswith(text):
                return Stage("start", text)
        if not text.strip("\n"):
            return Stage("choosing")
        # A start that could have opened the reasoning, and did not, is that of an opener.
        is_call = self.openers >> token & 1 or (stage.phase == "start" and stage.text)
        return Stage("calling" if is_call else "answering")

    def is_open(self, stage: Stage, allowed: int) -> bool:
        """`allowed` has a bit for each token that the grammar allows next."""
        if stage.phase == "calling":
            return any(allowed >> token & 1 for token in self.stop_ids)
        return stage in (Stage("start"), Stage("choosing"))


class CallOrAnswer(Forcing):
    def __init__(self, new_grammar: Callable[[], Forcing], choice: Choice) -> None:
        self._grammar = new_grammar()
        self._choice = choice
        self._stage = choice.start()

    @property
    def error(self) -> str | None:
        return self._grammar.error

    def mask(self, drafts: Sequence[int], base_mask: TokenMask | None) -> TokenMask | None:
        mask = self._grammar.mask(drafts, base_mask)
        choice = self._choice
        stage = reduce(choice.after, drafts, self._stage)
        if mask is None:
            return None
        allowed = int.from_bytes(mask.bits, "little")
        if not choice.is_open(stage, allowed):
            return mask
        if mask.allowed:
            allowed &= sum(1 << token for token in set(mask.allowed))
        optional = allowed & (choice.openers | choice.line_breaks)
        if not allowed & choice.openers or optional == allowed:
            return mask
        # These hold for the draw without the mask too.
        banned = base_mask.banned if base_mask else ()
        return mask._replace(banned=banned, only_if_drawn=_tokens(optional))

    def advance(self, token: int) -> bool:
        self._stage = self._choice.after(self._stage, token)
        return self._grammar.advance(token)

    def forced(self) -> list[int]:
        return self._grammar.forced()


def _tokens(bits: int) -> list[int]:
    tokens = []
    while bits:
        tokens.append(bits.bit_length() - 1)
        bits ^= 1 << tokens[-1]
    return tokens
