"""A conversation on its way to the chat template, and how the replies to it are read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from nanoserve.outputs import Part
from nanoserve.sampling_params import SamplingParams


class ReplyParser(Protocol):
    def feed(self, text: str, ending: str | None) -> list[Part]:
        """Take the next piece of a completion's text. Where the text is cut makes no difference.

        The last piece has the finish reason as its `ending`, or "stop string" if one ended it.
        """


class ReplyFormat(Protocol):
    """How the replies to one conversation mark their reasoning and their tool calls."""

    @property
    def markers(self) -> frozenset[int]:
        """Special tokens that must stay in the text."""

    def parser(self, prompt: Sequence[int], index: int, params: SamplingParams) -> ReplyParser:
        """The prompt and the completion's `index` make the ids of calls unique."""

    def reasoning_tokens(self, output: Sequence[int], ending: str, params: SamplingParams) -> int:
        """How many tokens of a completion stand between the markers of its reasoning."""


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """What a chat template is given."""

    messages: list[dict[str, Any]]  # at least one, and each has one string as its content
    template: str  # its source
    continues: bool = False  # the reply goes on from the last message
    tools: Sequence[Any] | None = None
    callable_tools: Sequence[Any] | None = None  # the same without breaks, for reading calls
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    answer_schema: str | None = None  # the JSON Schema that an answer in words must fit
    # If the template has lost or refused these, they are to be written into the messages' text.
    tools_as_text: bool = False
    calls_as_text: bool = False  # with their results
    # From a feature's `prepare_chat`. It is given the rendered prompt.
    reply_format: Callable[[str], ReplyFormat | None] = lambda _: None

    @property
    def has_calls(self) -> bool:
        return any(message.get("tool_calls") for message in self.messages)
