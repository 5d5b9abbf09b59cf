"""A conversation with a model: its turns, its settings, and the request for the next reply."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from nanoserve.cli.chat_display import Display
from nanoserve.outputs import CompletionOutput, Part
from nanoserve.prompts import TokenizedPrompt
from nanoserve.sampling_params import SamplingParams
from nanoserve.session.tokenizing import PromptTooLongError

if TYPE_CHECKING:
    from nanoserve.engine import Engine

EFFORTS = ("low", "medium", "high")
_MAKE_ROOM = "/forget drops the oldest turn, and /clear drops all"


class Turn(NamedTuple):
    question: str
    reply: dict[str, Any]  # the assistant's message, with any reasoning apart from its content


class Talk:
    """A call that is refused, or that brings no answer, leaves the turns as they were."""

    def __init__(
        self,
        engine: "Engine",
        params: SamplingParams,
        *,
        system: str | None,
        template: str | None,
        variables: Mapping[str, Any],
        hide_reasoning: bool,
    ) -> None:
        self._engine = engine
        self._params = params
        self._system = system
        self._template = template
        self._variables = dict(variables)
        self._hide_reasoning = hide_reasoning
        self._turns: list[Turn] = []
        self._unanswered: str | None = None  # the last question, if it has not become a turn
        self._probe()  # so that a template that cannot work is refused before anything is typed

    def ask(self, question: str) -> None:
        self._unanswered = question
        self._answer(self._turns, question)

    def ask_again(self) -> None:
        if self._unanswered is not None:
            self._answer(self._turns, self._unanswered)
        elif self._turns:
            self._answer(self._turns[:-1], self._turns[-1].question)
        else:
            raise ValueError("there is no message to answer again")

    def clear(self) -> None:
        self._turns = []
        self._unanswered = None

    def forget_oldest(self) -> int:
        """Returns how many turns are left."""
        if not self._turns:
            raise ValueError("there is no turn to forget")
        del self._turns[0]
        return len(self._turns)

    def set_system(self, text: str) -> None:
        self._system = text

    def set_hidden(self, hide_reasoning: bool) -> None:
        self._hide_reasoning = hide_reasoning

    def set_thinking(self, think: bool | str) -> None:
        """Turn reasoning on or off, or choose one of the `EFFORTS`.

        Only a template's variables can do that, so it is refused if they change no prompt.
        """
        on = self._probe(**_thinking(True))
        has_switch = on.ids != self._probe(**_thinking(False)).ids
        has_efforts = self._probe(**_thinking("low")).ids != self._probe(**_thinking("high")).ids
        reasons = on.reply is not None
        if think in EFFORTS and not has_efforts:
            raise ValueError("this model's chat template has no levels of reasoning")
        if think is True and not (reasons or has_switch or has_efforts):
            raise ValueError("this model's chat template has no reasoning to turn on")
        if think is False and reasons and not has_switch:
            raise ValueError(
                "this model's chat template cannot turn reasoning off. "
                "To hide it, use --hide-thinking or /set hidethinking"
            )
        self._variables |= _thinking(think)

    def _probe(self, **variables: Any) -> TokenizedPrompt:
        return self._prompt([], "Hi", **variables)

    def _prompt(self, turns: list[Turn], question: str, **variables: Any) -> TokenizedPrompt:
        messages = [{"role": "system", "content": self._system}] if self._system else []
        for turn in turns:
            messages += [{"role": "user", "content": turn.question}, turn.reply]
        messages.append({"role": "user", "content": question})
        return self._engine.session.inputs.chats.tokenize(
            messages, chat_template=self._template, chat_template_kwargs=self._variables | variables
        )

    def _fitting_prompt(self, turns: list[Turn], question: str) -> TokenizedPrompt | None:
        """None, if the prompt leaves no room for a reply."""
        try:
            prompt = self._prompt(turns, question)
        except PromptTooLongError:
            return None
        return prompt if len(prompt.ids) < self._engine.max_model_len else None

    def _answer(self, earlier: list[Turn], question: str) -> None:
        prompt = self._fitting_prompt(earlier, question)
        if prompt is None:
            raise ValueError(self._why_too_long(question))
        display = Display(self._hide_reasoning)
        try:
            with display:
                output = self._stream(prompt, display)
        except KeyboardInterrupt:  # the model is to remember what the user has read
            self._keep(earlier, Turn(question, {"role": "assistant", "content": display.answer}))
            raise
        if output.finish_reason == "error":
            raise ValueError(f"the reply failed: {output.stop_reason}")
        if output.finish_reason == "length":
            print(self._why_cut(output), file=sys.stderr)
        self._keep(earlier, Turn(question, output.message))

    def _stream(self, prompt: TokenizedPrompt, display: Display) -> CompletionOutput:
        request_id = self._engine.add_request(prompt, self._params)
        try:
            while True:
                report = self._engine.step()  # it may also report a reply that Ctrl-C stopped
                for delta in report.deltas:
                    if delta.request_id == request_id:
                        whole = [Part("content", delta.text)]
                        for part in whole if delta.parts is None else delta.parts:
                            display.add(part)
                for output in report.finished:
                    if output.request_id == request_id:
                        return output.outputs[0]
        finally:
            self._engine.abort_request(request_id)

    def _keep(self, earlier: list[Turn], turn: Turn) -> None:
        if turn.reply["content"]:
            self._turns = [*earlier, turn]
            self._unanswered = None
        else:  # some templates refuse an empty message
            print("There is no answer to remember. /regen tries again.", file=sys.stderr)

    def _why_too_long(self, question: str) -> str:
        context = f"the context of {self._engine.max_model_len:,} tokens (--max-model-len)"
        if self._fitting_prompt([], question) is None:
            return f"this message does not fit {context} even alone, so it was not sent"
        return (
            f"the talk has outgrown {context}, so this message was not sent. Nothing is "
            f"forgotten: {_MAKE_ROOM}. After /forget, /regen sends the message"
        )

    def _why_cut(self, output: CompletionOutput) -> str:
        if len(output.token_ids) == self._params.max_tokens:
            return f"The reply was cut at --max-tokens {self._params.max_tokens}."
        context = f"the context of {self._engine.max_model_len:,} tokens"
        return f"The reply was cut, because {context} is full. {_MAKE_ROOM}."


def _thinking(think: bool | str) -> dict[str, Any]:
    """Qwen, SmolLM3 and Gemma read `enable_thinking`, and Granite and DeepSeek `thinking`."""
    variables: dict[str, Any] = {"enable_thinking": bool(think), "thinking": bool(think)}
    if think in EFFORTS:
        variables["reasoning_effort"] = think
    return variables
