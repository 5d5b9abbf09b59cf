"""What users get back. These are plain data, and hold no reference to an engine."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

FinishReason = Literal["stop", "length", "abort", "error"]
PartKind = Literal["reasoning", "content", "call", "arguments"]


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability under the raw model. The likeliest token has rank 1."""

    logprob: float
    rank: int
    decoded_token: str | None = None


Logprobs = dict[int, Logprob]  # one position's, by token id: the actual token, then the top k


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object. It is unfinished only if the completion was cut


@dataclass(frozen=True, slots=True, kw_only=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprobs] | None
    cumulative_logprob: float | None
    finish_reason: FinishReason | None
    stop_reason: int | str | None  # the stop string or token id, or the error; None for EOS
    # In a chat, `text` is divided into these two and the `content`.
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning_tokens: int = 0  # those of `token_ids` that stand between the reasoning's markers
    _content: str | None = field(default=None, repr=False)

    @property
    def content(self) -> str:
        return self.text if self._content is None else self._content

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, in OpenAI's form, to continue the conversation with."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning is not None:
            message["reasoning"] = self.reasoning
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": c.id,
                    "type": "function",
                    "function": {"name": c.name, "arguments": c.arguments},
                }
                for c in self.tool_calls
            ]
        return message


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestMetrics:
    """Times are seconds since the request was added. Counts are sums over its completions."""

    time_to_first_token: float | None
    total_time: float
    preemptions: int
    kv_bytes_peak: int
    kv_bytes_final: int


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestOutput:
    request_id: str
    finished: bool
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None
    num_cached_tokens: int
    outputs: list[CompletionOutput]
    metrics: RequestMetrics

    def __getitem__(self, name: Literal["text", "token_ids"]) -> Any:
        """As in nano-vllm, whose outputs are dicts."""
        return {"text": self.text, "token_ids": self.token_ids}[name]

    def __contains__(self, name: object) -> bool:
        return name in ("text", "token_ids")

    @property
    def text(self) -> str:
        return self.outputs[0].text

    @property
    def content(self) -> str:
        return self.outputs[0].content

    @property
    def token_ids(self) -> list[int]:
        return self.outputs[0].token_ids

    @property
    def logprobs(self) -> list[Logprobs] | None:
        return self.outputs[0].logprobs

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.outputs[0].finish_reason


class Part(NamedTuple):
    """A piece of a reply. A `call` has a tool's name as its text, and its `arguments` follow."""

    kind: PartKind
    text: str
    call_id: str = ""


@dataclass(slots=True)  # made for every token, and frozen ones are slower to make
class Delta:
    """What one completion gained since the last report."""

    request_id: str
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprobs] | None
    finish_reason: FinishReason | None
    stop_reason: int | str | None = None
    parts: list[Part] | None = field(default=None, repr=False)  # if it may be more than content


@dataclass(slots=True, kw_only=True)
class Stats:
    """Totals since the engine was built, and the bytes that are in use now."""

    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    forced_tokens: int = 0  # accepted drafts that a grammar supplied
    failed_requests: int = 0
    host_hit_tokens: int = 0
    disk_hit_tokens: int = 0
    kv_bytes_used: int = 0  # in the pool, by live requests
    host_bytes_used: int = 0
    adapter_loads: int = 0  # into one of the `max_loras` slots
