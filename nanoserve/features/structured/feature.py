"""The input processor's `Structure`: prepares chats, and compiles what their replies must obey."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from nanoserve.config import EngineConfig
from nanoserve.features.structured.choice import with_answer_schema
from nanoserve.features.structured.constraints import Constraints
from nanoserve.features.structured.drafter import ForcedTokens
from nanoserve.features.structured.fitting import fit_calls, fit_tools
from nanoserve.features.structured.formats import REASONING_FORMATS
from nanoserve.features.structured.matcher import Compiler
from nanoserve.features.structured.parser import Layout
from nanoserve.features.structured.replies import Replies, replies_to
from nanoserve.features.structured.template_reasoning import (
    keep_open_reasoning,
    reasoning_format,
    under_all_names,
)
from nanoserve.features.structured.templates import traits_for
from nanoserve.features.structured.tools import read_tools
from nanoserve.request import Grammar
from nanoserve.sampling_params import SamplingParams
from nanoserve.scheduler import Scheduler
from nanoserve.support.startup import once
from nanoserve.text.replies import Conversation, ReplyFormat
from nanoserve.text.template_probe import probe_of
from nanoserve.text.tokenizer import Tokenizer


class Structured:
    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, config: EngineConfig, scheduler: Scheduler
    ) -> None:
        self._tokenizer = tokenizer
        self._reasoning_parser = config.reasoning_parser
        self._tool_call_parser = config.tool_call_parser
        self._compiler = once(partial(Compiler, tokenizer, vocab_size))
        scheduler.drafter = ForcedTokens(scheduler.drafter, scheduler.stats)

    def warm_up(self) -> None:
        self._compiler()

    def chat(self, given: Conversation) -> tuple[Conversation, Callable[[str], ReplyFormat | None]]:
        tools = read_tools(replace(given, tools=given.callable_tools))
        probe = probe_of(self._tokenizer, given.template)
        if self._reasoning_parser:
            reasoning = REASONING_FORMATS[self._reasoning_parser]
        else:
            reasoning = reasoning_format(probe)
        chat = with_answer_schema(given) if tools and not tools.required else given
        calling = None
        if chat.tools or chat.has_calls or chat.calls_as_text:
            traits = traits_for(chat, probe, self._tool_call_parser, may_call=bool(tools))
            messages = keep_open_reasoning(chat, probe, traits, reasoning)
            chat = replace(chat, messages=fit_calls(messages, traits))
            chat = fit_tools(chat, traits, may_call=bool(tools))
            if tools:
                calling = replace(tools, parallel=tools.parallel and traits.parallel), traits.format
        chat = replace(chat, messages=list(map(under_all_names, chat.messages)))
        begun = chat.messages[-1]["content"] if chat.continues else None
        return chat, partial(replies_to, self._tokenizer, reasoning, calling, begun)

    def grammars(
        self, params: SamplingParams, reply: Replies | None, stop_ids: frozenset[int]
    ) -> Callable[[], Grammar] | None:
        layout = reply.layout if reply else Layout()
        return Constraints(self._tokenizer, self._compiler, params, layout, stop_ids).grammars()
