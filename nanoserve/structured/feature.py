"""The input processor's `Structure`: prepares chats, and compiles what their replies must obey."""

import string
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import count
from typing import Any

import xxhash

from nanoserve.config import EngineConfig
from nanoserve.sampling_params import SamplingParams
from nanoserve.scheduler import Scheduler
from nanoserve.seams.replies import Conversation, ReplyFormat
from nanoserve.structured.drafter import ForcedTokens
from nanoserve.structured.formats import CHANNELS, REASONING_FORMATS, ReasoningFormat, ToolFormat
from nanoserve.structured.grammars import GrammarWriter
from nanoserve.structured.matcher import Compiler
from nanoserve.structured.parser import Parser
from nanoserve.structured.templates import fit_to_template, probe
from nanoserve.structured.tools import ToolSet, read_tools
from nanoserve.support.startup import once
from nanoserve.text.chat_template import read_message
from nanoserve.text.grammar import Grammar
from nanoserve.text.tokenizer import Tokenizer, special_tokens_in

_LETTERS = string.ascii_letters + string.digits


@dataclass(frozen=True)
class Replies:
    """A `ReplyFormat`."""

    reasoning: ReasoningFormat | None
    is_reasoning: bool  # the prompt has opened the reasoning already
    calling: tuple[ToolSet, ToolFormat] | None
    markers: frozenset[int]

    def parser(self, prompt: Sequence[int], index: int) -> Parser:
        return Parser(self.reasoning, self.is_reasoning, self.calling, _call_ids(prompt, index))


def _call_ids(prompt: Sequence[int], index: int) -> Iterator[str]:
    """Nine letters or digits, as Mistral's templates demand. Each turn's prompt gives other ids."""
    seed = xxhash.xxh3_64_intdigest(array("i", [*prompt, index]).tobytes())
    for number in count():
        digest = xxhash.xxh3_128_digest(b"%d" % number, seed)
        yield "".join(_LETTERS[byte % len(_LETTERS)] for byte in digest[:9])


class Structured:
    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, config: EngineConfig, scheduler: Scheduler
    ) -> None:
        self._tokenizer, self._reasoning_parser = tokenizer, config.reasoning_parser
        probing = partial(probe, tokenizer.apply_chat_template, override=config.tool_call_parser)
        self._traits = lru_cache(8)(probing)
        self._compiler = once(partial(Compiler, tokenizer, vocab_size))
        scheduler.drafter = ForcedTokens(scheduler.drafter, scheduler.stats)

    def warm_up(self) -> None:
        self._compiler()

    def chat(self, given: Conversation) -> tuple[Conversation, Callable[[str], ReplyFormat | None]]:
        tools, chat, calling = read_tools(given), given, None
        if tools or chat.has_calls:
            traits = self._traits(chat.template)
            chat = fit_to_template(chat if tools else replace(chat, tools=None), traits)
            if tools:
                calling = replace(tools, parallel=tools.parallel and traits.parallel), traits.format
            else:
                chat = replace(chat, tools=given.tools)
        if self._reasoning_parser:
            reasoning = REASONING_FORMATS[self._reasoning_parser]
        else:
            known = filter(None, REASONING_FORMATS.values())
            reasoning = next((f for f in known if f.is_in(chat.template)), None)
        chat = replace(chat, messages=list(map(_under_all_names, chat.messages)))
        begun = (
            read_message(chat.messages[-1], "the last message")["content"]
            if chat.continues and chat.messages
            else ""
        )
        return chat, partial(self._replies, reasoning, calling, begun)

    def _replies(
        self,
        reasoning: ReasoningFormat | None,
        calling: tuple[ToolSet, ToolFormat] | None,
        begun: str,
        prompt: str,
    ) -> Replies | None:
        end = prompt.rstrip()
        if reasoning and (
            end.endswith(reasoning.closer) or reasoning.closer in begun
        ):  # it is over
            reasoning = None
        markers = [
            *(calling[1].markers if calling else ()),
            *(reasoning.markers if reasoning else ()),
        ]
        ids = frozenset(token for token, _ in special_tokens_in(self._tokenizer, " ".join(markers)))
        opener = reasoning.opener + reasoning.label if reasoning else ""
        opened = bool(opener) and (end.endswith(opener) or opener in begun)
        return Replies(reasoning, opened, calling, ids) if markers else None

    def grammars(
        self, params: SamplingParams, reply: Replies | None, stop_ids: frozenset[int]
    ) -> Callable[[], Grammar] | None:
        wanted, calling = params.structured_outputs, reply.calling if reply else None
        if not wanted and not (calling and calling[0].enforced):
            return None
        compiler = self._compiler()
        writer = GrammarWriter(compiler.special_id)
        start = writer.output(wanted) if wanted else ""
        if reply and (reply.reasoning == CHANNELS or (calling and calling[1].channels)):
            start = writer.channels(calling[0] if calling else None, start or None)
            return compiler.matchers(writer.finish(start), stop_ids)
        start = writer.calls(*calling, start or None) if calling else start
        if reply and reply.reasoning:
            start = writer.after_reasoning(reply.reasoning, reply.is_reasoning, start)
        return compiler.matchers(writer.finish(start), stop_ids)


def _under_all_names(message: Any) -> Any:
    """Clients and templates disagree on what a message's reasoning is called."""
    names = "reasoning", "reasoning_content"
    text = isinstance(message, Mapping) and next(filter(None, map(message.get, names)), None)
    if text and not (message.get("content") and message.get("tool_calls")):
        return {**message, **dict.fromkeys(names, text), "thinking": text}  # gpt-oss takes no more
    return {**message, **dict.fromkeys(names, text)} if text else message
