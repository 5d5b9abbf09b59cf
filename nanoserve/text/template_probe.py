"""Finds out what a chat template does, by rendering small conversations with it.

Its source would not tell: a template may name `tools` and never show them, or name `<think>` in a
comment. Each answer is found when it is first needed, and is kept for the template.
"""

from functools import cached_property, lru_cache
from typing import Any

from nanoserve.text.chat_template import REASONING_KEYS, render
from nanoserve.text.sandbox import NotTakenError
from nanoserve.text.tokenizer import Tokenizer

QUESTION = {"role": "user", "content": "probe-question"}
ANSWER = {"role": "assistant", "content": "probe-answer"}
REASONING = "probe-reasoning"
REASONED = dict.fromkeys(REASONING_KEYS, REASONING)  # to be added to a message

_RULE = {"role": "system", "content": "probe-rule"}
_CALL = {"id": "probe0001", "type": "function", "function": {"name": "probe", "arguments": {}}}
_RESULT = {"role": "tool", "tool_call_id": "probe0001", "content": "probe-result"}


def probe_of(tokenizer: Tokenizer, source: str) -> "Probe":
    return _cached_probe(source, tuple(tokenizer._named.items()))


@lru_cache(16)
def _cached_probe(source: str, named_tokens: tuple[tuple[str, str], ...]) -> "Probe":
    return Probe(source, dict(named_tokens))


class Probe:
    def __init__(self, source: str, named_tokens: dict[str, str]) -> None:
        self._source = source
        self._variables = {**named_tokens, "documents": None, "add_generation_prompt": True}

    def render(self, messages: list[Any], **variables: Any) -> str:
        """The prompt, or an empty text if the template refuses. A limit's error is raised."""
        if "tools" not in variables:
            variables["tools"] = self.no_tools
        variables = {**self._variables, **variables}
        try:
            return render(self._source, messages, variables, continue_final_message=False)
        except NotTakenError:
            return ""

    @cached_property
    def no_tools(self) -> list[Any] | None:
        """The value of `tools` for a chat with none: None, or [] if the template needs a list."""
        if self.render([QUESTION], tools=None) or not self.render([QUESTION], tools=[]):
            return None
        return []

    @cached_property
    def system_goes_last(self) -> bool:
        """Mistral Nemo's template puts the system message into the last turn of the user."""
        prompt = self.render([_RULE, QUESTION, ANSWER, QUESTION])
        return _RULE["content"] in prompt.partition(ANSWER["content"])[2]

    @cached_property
    def knows_opening_developer(self) -> bool:
        return self._knows_developer([])

    @cached_property
    def knows_later_developer(self) -> bool:
        return self._knows_developer([_RULE])

    def _knows_developer(self, before: list[Any]) -> bool:
        """Many templates write out any role, even one that their model has never seen."""
        given = {"role": "developer", "content": "probe-order"}
        prompt = self.render([*before, given, QUESTION]).lower()
        made_up = self.render([*before, given | {"role": "stranger"}, QUESTION]).lower()
        return given["content"] in prompt and prompt != made_up.replace("stranger", "developer")

    @cached_property
    def thinking_prompt(self) -> str:
        return self.render([QUESTION], enable_thinking=True, thinking=True)

    @cached_property
    def reasoning_samples(self) -> str:
        """Prompts from all the places where a template may write the markers of reasoning."""
        calling = {"role": "assistant", "tool_calls": [_CALL], **REASONED}
        samples = [
            self.render([QUESTION]),
            self.render([QUESTION], enable_thinking=False, thinking=False),
            self.thinking_prompt,
            self.render([QUESTION, ANSWER | REASONED], add_generation_prompt=False),
            self.render([QUESTION, calling, _RESULT], enable_thinking=True, thinking=True),
        ]
        return "\n".join(samples)

    def removes_reasoning(self, opener: str, closer: str) -> bool:
        """Whether the template cuts what stands between these markers out of an earlier answer."""
        answer = ANSWER | {"content": f"{opener}{REASONING}{closer}{ANSWER['content']}"}
        prompt = self.render([QUESTION, answer, QUESTION, ANSWER, QUESTION])
        return ANSWER["content"] in prompt and REASONING not in prompt

    @cached_property
    def knows_reasoning(self) -> bool:
        """Whether the template has any notion of reasoning, which replies may then contain."""
        samples = self.reasoning_samples
        if REASONING in samples or "think" in samples.lower() or "<|channel" in samples:
            return True
        markers = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>", "<channel|>")]
        return any(self.removes_reasoning(opener, closer) for opener, closer in markers)
