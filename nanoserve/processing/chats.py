"""Turns a conversation into the text of a prompt."""

from collections.abc import Callable, Mapping
from os.path import commonprefix
from typing import Any, NamedTuple

from nanoserve.seams.replies import Conversation, ReplyFormat, Structure
from nanoserve.support import checks
from nanoserve.text.chat_template import with_end_of_context
from nanoserve.text.control_tokens import ControlTokens, with_plain_breaks
from nanoserve.text.tokenizer import Tokenizer, template_source


class RenderedChat(NamedTuple):
    text: str
    context: str | None  # the start of the text, up to any `kv_boundary`
    reply: ReplyFormat | None
    tokenizer: Tokenizer  # for these texts, which may have the breaks of `control_tokens.py`


def render_chat(
    tokenizer: Tokenizer,
    structure: Callable[[], Structure],
    may_reason: bool,  # even if the template does not say so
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
    if breaker:
        messages, variables = breaker.conversation(messages, variables)
    chat = Conversation(
        messages=messages,
        template=template,
        answer_schema=answer_schema,
        continues=continue_final_message,
        tools=tools,
        tool_choice=tool_choice,
        parallel_tool_calls=checks.flag("parallel_tool_calls", parallel_tool_calls),
    )
    has_parts = (
        tools or tool_choice or chat.has_calls or may_reason or "think" in chat.template.lower()
    )
    chat, format_of = structure().chat(chat) if has_parts else (chat, lambda _: None)
    marked = with_end_of_context(chat.messages)
    text, *probe = tokenizer.apply_chat_template(
        [chat.messages, marked] if marked else [chat.messages],
        tokenize=False,
        chat_template=chat.template,
        add_generation_prompt=checks.flag("add_generation_prompt", add_generation_prompt),
        continue_final_message=checks.flag("continue_final_message", continue_final_message),
        **{"tools": chat.tools, **variables},
    )
    if probe == [text]:
        raise ValueError("the chat template drops the message that has kv_boundary")
    if control_tokens and breaker and breaker.count:
        tokenizer = control_tokens.dropping_breaks
        text, *probe = map(with_plain_breaks, [text, *probe])
    context = commonprefix([text, *probe]) if marked else None
    return RenderedChat(text, context, format_of(text), tokenizer)


CHAT_OPTIONS = tuple(render_chat.__kwdefaults__ or ())
