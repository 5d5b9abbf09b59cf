"""Prepares chats that have tools or reasoning, and compiles what replies must obey."""

from dataclasses import replace
from functools import partial
from typing import cast

from nanoserve.feature import Feature, Parts, Setup
from nanoserve.features.structured.choice import with_answer_schema
from nanoserve.features.structured.constraints import Constraints
from nanoserve.features.structured.drafter import ForcedTokens
from nanoserve.features.structured.fitting import fit_calls, fit_tools
from nanoserve.features.structured.formats import REASONING_FORMATS, check_overrides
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
from nanoserve.prompts import TokenizedPrompt
from nanoserve.sampling_params import SamplingParams
from nanoserve.support.once import once
from nanoserve.text.replies import Conversation
from nanoserve.text.template_probe import probe_of
from nanoserve.text.tokenizer import Tokenizer


class Structured(Feature):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        check_overrides(setup.config)
        self._reasoning_parser = setup.config.reasoning_parser
        self._tool_call_parser = setup.config.tool_call_parser
        self._compiler = once(lambda: Compiler(_tokenizer_of(setup), setup.model_config.vocab_size))

    def attach(self, parts: Parts) -> None:
        parts.drafters.insert(0, ForcedTokens(parts.stats))  # no guess can be better

    def warm_up(self) -> None:
        if self.setup.tokenizer:
            self._compiler()

    def prepare_chat(self, given: Conversation) -> Conversation:
        tokenizer = _tokenizer_of(self.setup)
        tools = read_tools(replace(given, tools=given.callable_tools))
        probe = probe_of(tokenizer, given.template)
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
        reply_format = partial(replies_to, tokenizer, reasoning, calling, begun)
        return replace(chat, reply_format=reply_format)

    def prepare(self, prompt: TokenizedPrompt, params: SamplingParams) -> TokenizedPrompt:
        """Compile what the parameters and the reply's format demand."""
        if not (params.structured_outputs or prompt.reply):
            return prompt
        layout = cast(Replies, prompt.reply).layout if prompt.reply else Layout()
        tokenizer = _tokenizer_of(self.setup)
        constraints = Constraints(tokenizer, self._compiler, params, layout, prompt.stop_ids)
        return replace(prompt, new_grammar=constraints.grammars())


def _tokenizer_of(setup: Setup) -> Tokenizer:
    assert setup.tokenizer, "without one, chats and structured outputs are refused earlier"
    return setup.tokenizer
