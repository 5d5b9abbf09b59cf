"""Turns a conversation into the text of a prompt, in which no part of it is missing.

A template may refuse a part, or drop it without a sign. So the conversation is tried as it is and
then in ever plainer forms, and the first form in which the template loses nothing is the prompt.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, NamedTuple

from nanoserve.config import EngineConfig
from nanoserve.prompts import TokenizedPrompt
from nanoserve.sampling_params import SamplingParams
from nanoserve.session.tokenizing import PromptTokenizer
from nanoserve.step import common_length
from nanoserve.support import checks
from nanoserve.text.chat_template import read_messages, with_end_of_context
from nanoserve.text.control_tokens import BREAK, ControlTokens, with_plain_breaks
from nanoserve.text.lost_parts import Marks
from nanoserve.text.quoted_markers import shielded, unshielded
from nanoserve.text.replies import Conversation, ReplyFormat
from nanoserve.text.sandbox import NotTakenError
from nanoserve.text.template_probe import QUESTION, Probe, probe_of
from nanoserve.text.tokenizer import Tokenizer, template_source
from nanoserve.text.turn_order import REORDERINGS, Messages, with_known_roles

if TYPE_CHECKING:  # it imports torch
    from nanoserve.feature import Feature

_MOST_NAMED = 3  # of the lost parts, in an error


class RenderedChat(NamedTuple):
    text: str
    context: str | None  # the start of the text, up to any `kv_boundary`
    reply: ReplyFormat | None
    tokenizer: Tokenizer  # for these texts, which may have the breaks of `control_tokens.py`


class ChatTokenizer:
    def __init__(
        self,
        prompts: PromptTokenizer,
        config: EngineConfig,
        features: Sequence["Feature"],
        add_on_demand: Callable[[], object],
    ) -> None:
        self._prompts = prompts
        self._config = config
        self._features = features
        self._add_on_demand = add_on_demand

    def tokenize(
        self, conversation: Any, params: SamplingParams | None = None, **options: Any
    ) -> TokenizedPrompt:
        chat = self.render(conversation, params, **options)
        keep = self._prompts.tokens_to_keep(params, has_boundary=chat.context is not None)
        encode = partial(self._prompts.encode, tokenizer=chat.tokenizer, add_special_tokens=False)
        ids = encode(chat.text, keep)
        boundary = common_length(ids, encode(chat.context or ""))
        has_breaks = chat.tokenizer is not self._prompts.tokenizer
        text = chat.text.replace(BREAK, "") if has_breaks else chat.text
        return TokenizedPrompt(text, ids, kv_boundary=boundary or None, reply=chat.reply)

    def render(
        self,
        conversation: Any,
        params: SamplingParams | None = None,
        *,
        max_characters: int | None = None,  # a server's limit on the text that it tokenises
        **options: Any,
    ) -> RenderedChat:
        self._prompts.require_generation()
        form = params.structured_outputs if params else None
        chat = _render_chat(
            self._prompts.tokenizer,
            self._prepare,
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

    @cached_property
    def _control_tokens(self) -> ControlTokens | None:
        return None if self._config.parse_special_tokens else ControlTokens(self._prompts.tokenizer)

    def _prepare(self, chat: Conversation, probe: Probe) -> Conversation:
        """Tools, calls and reasoning are for a feature, which a plain chat does not even import."""
        has_tools = chat.tools or chat.tool_choice or chat.has_calls or chat.calls_as_text
        if not (has_tools or self._config.reasoning_parser or probe.knows_reasoning):
            return chat
        self._add_on_demand()
        for feature in self._features:
            chat = feature.prepare_chat(chat)
        return replace(chat, messages=read_messages(chat.messages))


def _render_chat(
    tokenizer: Tokenizer,
    prepare: Callable[[Conversation, Probe], Conversation],
    control_tokens: ControlTokens | None,  # None lets any message spell them
    conversation: Any,
    answer_schema: str | None = None,  # the JSON Schema that an answer must fit
    *,
    chat_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    add_generation_prompt: bool | None = None,
    continue_final_message: bool = False,
    tools: Any = None,
    tool_choice: Any = None,
    parallel_tool_calls: bool = True,
) -> RenderedChat:
    if add_generation_prompt is None:
        add_generation_prompt = not continue_final_message
    if not isinstance(chat_template_kwargs, Mapping | None):
        raise TypeError("chat_template_kwargs must be a dict")
    variables = chat_template_kwargs or {}
    tools = None if tool_choice == "none" else tools and checks.listed("tools", tools)
    template = template_source(tokenizer, chat_template, variables.get("tools", tools) is not None)
    messages = checks.listed("a conversation", conversation)
    breaker = control_tokens.in_conversation(template) if control_tokens else None
    if breaker:  # before any repair, which may add markup of its own
        messages = breaker.messages(messages)
        variables = breaker.variables(variables)
        answer_schema = breaker.data(answer_schema)
    chat = Conversation(
        messages=read_messages(messages),
        template=template,
        answer_schema=answer_schema,
        continues=checks.flag("continue_final_message", continue_final_message),
        tools=breaker.data(tools) if breaker else tools,
        callable_tools=tools,
        tool_choice=tool_choice,
        parallel_tool_calls=checks.flag("parallel_tool_calls", parallel_tool_calls),
    )
    renderer = _Renderer(
        tokenizer=tokenizer,
        probe=probe_of(tokenizer, template),
        prepare=prepare,
        add_generation_prompt=checks.flag("add_generation_prompt", add_generation_prompt),
        variables=variables,
    )
    with_boundary = with_end_of_context(messages)
    text, form, fitted = renderer.first_whole_prompt(chat)
    texts = [text]
    if with_boundary:
        texts.append(renderer.prompt_in(form, read_messages(with_boundary)))
        if texts[1] == text:
            raise ValueError("the chat template drops the message that has kv_boundary")
    if control_tokens and breaker and breaker.count:
        tokenizer = control_tokens.dropping_breaks
        texts = [with_plain_breaks(each) for each in texts]
    context = commonprefix(texts) if with_boundary else None
    return RenderedChat(texts[0], context, fitted.reply_format(texts[0]), tokenizer)


CHAT_OPTIONS = tuple(_render_chat.__kwdefaults__ or ())


class _Form(NamedTuple):
    """One way of giving a conversation to the template."""

    chat: Conversation  # which says what is to be written as text
    reorder: Callable[[Messages, Probe], Messages]
    documents_as_text: bool


@dataclass(frozen=True, kw_only=True)
class _Renderer:
    tokenizer: Tokenizer
    probe: Probe
    prepare: Callable[[Conversation, Probe], Conversation]
    add_generation_prompt: bool
    variables: Mapping[str, Any]

    def first_whole_prompt(self, chat: Conversation) -> tuple[str, _Form, Conversation]:
        refusals: list[NotTakenError] = []
        lost: list[str] = []
        for form, fitted in self._forms(chat):
            variables = self._variables(form, fitted)
            try:
                if missing := self._lost_parts(fitted, variables):
                    lost = missing
                    continue
                return self._render(fitted, variables), form, fitted
            except NotTakenError as refusal:
                refusals.append(refusal)
        if lost:
            raise ValueError(_leaves_out(lost))
        form, fitted = next(self._forms(chat))
        self._render(fitted, self._variables(form, fitted))  # its own error, which has no marks
        raise refusals[0]

    def prompt_in(self, form: _Form, messages: Messages) -> str:
        """The prompt for other messages, with the same repairs."""
        fitted = self._fitted(replace(form.chat, messages=messages), form.documents_as_text)
        fitted = replace(fitted, messages=form.reorder(fitted.messages, self.probe))
        return self._render(fitted, self._variables(form, fitted))

    def _forms(self, given: Conversation) -> Iterator[tuple[_Form, Conversation]]:
        """Each form with the conversation in it, from the least change to the most."""
        chats = [given]
        if given.tools:
            chats.append(replace(given, tools_as_text=True))
        if given.has_calls or any(message["role"] == "tool" for message in given.messages):
            chats.append(replace(given, tools_as_text=True, calls_as_text=True))
        documents_as_text = self._loses_documents()
        for chat in chats:
            fitted = self._fitted(chat, documents_as_text)
            tried = None
            for reorder in REORDERINGS:
                messages = reorder(fitted.messages, self.probe)
                if messages != tried:
                    form = _Form(chat, reorder, documents_as_text)
                    yield form, replace(fitted, messages=messages)
                tried = messages

    def _fitted(self, chat: Conversation, documents_as_text: bool) -> Conversation:
        chat = replace(chat, messages=with_known_roles(chat.messages, self.probe))
        if documents_as_text:
            messages = _with_documents(chat.messages, self.variables["documents"])
            chat = replace(chat, messages=messages)
        return self.prepare(chat, self.probe)

    def _loses_documents(self) -> bool:
        if not self.variables.get("documents"):
            return False
        marks = Marks()
        documents = marks.documents(self.variables["documents"])
        prompt = self.probe.render([QUESTION], **{**self.variables, "documents": documents})
        if not prompt:  # the template refuses these documents, unless it refuses the question too
            return bool(self.probe.render([QUESTION]))
        return bool(marks.lost_from(prompt))

    def _variables(self, form: _Form, fitted: Conversation) -> dict[str, Any]:
        tools = self.probe.no_tools if fitted.tools is None else fitted.tools
        variables = {"tools": tools, **self.variables}
        if form.documents_as_text:
            variables["documents"] = None
        return variables

    def _lost_parts(self, chat: Conversation, variables: dict[str, Any]) -> list[str]:
        marks = Marks()
        messages = marks.messages(shielded(chat.messages, self.probe, chat.continues))
        marked_variables = variables | {
            "tools": marks.tools(variables["tools"]),
            "documents": marks.documents(variables.get("documents")),
        }
        return marks.lost_from(self._apply_template(chat, messages, marked_variables))

    def _render(self, chat: Conversation, variables: dict[str, Any]) -> str:
        messages = shielded(chat.messages, self.probe, chat.continues)
        text = self._apply_template(chat, messages, variables)
        return text if messages == chat.messages else unshielded(text)

    def _apply_template(
        self, chat: Conversation, messages: Messages, variables: dict[str, Any]
    ) -> str:
        text: str = self.tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            chat_template=chat.template,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=chat.continues,
            **variables,
        )
        return text


def _with_documents(messages: Messages, documents: Any) -> Messages:
    """Other people wrote them, so they go into the user's first turn and not the system message."""
    listed = checks.listed("documents", documents)
    lines = [json.dumps(document, ensure_ascii=False, default=str) for document in listed]
    text = "\n".join(["Documents:", *lines])
    for i, message in enumerate(messages):
        if message["role"] == "user":
            with_text = message | {"content": f"{text}\n\n{message['content']}"}
            return [*messages[:i], with_text, *messages[i + 1 :]]
    return [{"role": "user", "content": text}, *messages]


def _leaves_out(lost: list[str]) -> str:
    named = ", ".join(lost[:_MOST_NAMED])
    more = f", and {len(lost) - _MOST_NAMED} more parts" if len(lost) > _MOST_NAMED else ""
    return (
        f"the chat template drops {named}{more}, which the model would never see. "
        "Leave that out, or use another chat template"
    )
