"""Generates conversations in which each part has words of its own, and looks for those words."""

import json
from dataclasses import dataclass, field
from itertools import count

from hypothesis import strategies as st

AWKWARD = ["", ' "é" \\\n', " {{ 1 }} <b> "]  # for the middle of a text


@dataclass
class Talk:
    messages: list = field(default_factory=list)
    options: dict = field(default_factory=dict)  # of `chat`
    words: list = field(default_factory=list)  # which every prompt must have
    open_reasoning: list = field(default_factory=list)  # the words of the unfinished turn's


class _Writer:
    def __init__(self, draw):
        self.draw = draw
        self.talk = Talk()
        self.numbers = count()

    def word(self, kind):
        self.talk.words.append(f"{kind}{next(self.numbers)}z")
        return self.talk.words[-1]

    def text(self, kind):
        return f"{self.word(kind)} {self.draw(st.sampled_from(AWKWARD))} {self.word(kind)}"

    def tool(self):
        function = {"name": self.word("tool")}
        style = self.draw(st.sampled_from(["full", "full", "null", "bare", "flat"]))
        if style == "null":
            function |= {"description": None, "parameters": None}
        elif style != "bare":
            properties = {self.word("key"): {"type": "string", "description": "Any text"}}
            function["description"] = self.text("description")
            function["parameters"] = {"type": "object", "properties": properties}
        return function if style == "flat" else {"type": "function", "function": function}

    def say(self, role):
        message = {"role": role, "content": self.text(role)}
        if self.draw(st.booleans()):
            message["content"] = [{"type": "text", "text": message["content"]}]
        if role == "assistant" and self.draw(st.booleans()):
            message["reasoning"] = "An earlier thought."
        self.talk.messages.append(message)
        self.talk.open_reasoning.clear()

    def call(self):
        arguments = {self.word("key"): self.text("value")}
        spellings = [json.dumps(arguments), arguments, json.dumps(arguments)[:-1]]
        function = {"name": self.word("called"), "arguments": self.draw(st.sampled_from(spellings))}
        return {"id": f"call_{next(self.numbers)}", "type": "function", "function": function}

    def result(self, call_id):
        content = self.text("result")
        self.talk.messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    def calls(self, are_answered):
        calls = [self.call() for _ in range(self.draw(st.integers(1, 3)))]
        text = self.text("aside") if self.draw(st.booleans()) else None
        message = {"role": "assistant", "content": text, "tool_calls": calls}
        if key := self.draw(st.sampled_from([None, "reasoning", "reasoning_content"])):
            message[key] = f"thought{next(self.numbers)}z"
            self.talk.open_reasoning.append(message[key])
        self.talk.messages.append(message)
        for call in self.draw(st.permutations(calls)) if are_answered else ():
            self.result(call["id"])

    def step(self, kind):
        if kind == "stray result":
            self.result("call_of_a_turn_that_was_cut_off")
        elif kind == "empty reply":
            self.talk.messages.append({"role": "assistant", "content": ""})
            self.talk.open_reasoning.clear()
        elif kind.endswith("calls"):
            self.calls(are_answered=kind == "calls")
        else:
            self.say(kind)


_SPEECH = ["user", "user", "assistant", "assistant", "system", "developer", "empty reply"]
_TOOL_USE = ["calls", "calls", "calls", "unanswered calls", "stray result"]


@st.composite
def talks(draw):
    """Any roles in any order. Most start and end as people's conversations do."""
    writer = _Writer(draw)
    has_calls = draw(st.booleans())
    kinds = st.sampled_from(_SPEECH + _TOOL_USE if has_calls else _SPEECH)
    opening = draw(st.sampled_from([["user"], ["system", "user"], ["system", "developer"], []]))
    ending = draw(st.sampled_from(["user", "calls" if has_calls else "system", "assistant"]))
    for kind in [*opening, *draw(st.lists(kinds, max_size=6)), ending]:
        writer.step(kind)
    options = writer.talk.options
    if tools := [writer.tool() for _ in range(draw(st.integers(0, 2)))]:
        options["tools"] = tools
    if ending == "assistant":
        options["continue_final_message"] = draw(st.booleans())
    if draw(st.integers(0, 5)) == 5:
        options["chat_template_kwargs"] = {"documents": [{"text": writer.text("document")}]}
    return writer.talk


def prompt_of(engine, template, messages, **options):
    return engine.session.inputs.chats.render(messages, chat_template=template, **options).text


def missing(engine, template, talk):
    """The words that the model would not see."""
    prompt = prompt_of(engine, template, talk.messages, **talk.options)
    lost = [word for word in talk.words if word not in prompt]
    lost_reasoning = [word for word in talk.open_reasoning if word not in prompt]
    if lost_reasoning and not _cuts_reasoning_out_of_text(engine, template):
        lost += lost_reasoning
    return lost


def _cuts_reasoning_out_of_text(engine, template):
    question = {"role": "user", "content": "Why?"}
    for text in ("<think>musing</think>So.", "<|channel>musing<channel|>So."):
        first, second = ({"role": "assistant", "content": each} for each in (text, "Just so."))
        prompt = prompt_of(engine, template, [question, first, question, second, question])
        if "musing" not in prompt:
            return True
    return False
