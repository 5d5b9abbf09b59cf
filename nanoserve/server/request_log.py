"""Writes one line to the log for each request, when its reply has ended.

A line holds no part of a body, no query and no header's value. It does not hold an error's message
either, since that may quote the prompt.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nanoserve.outputs import RequestOutput
from nanoserve.server.errors import ApiError
from nanoserve.support.log import logger

_KEY = "nanoserve.outcome"
_LONGEST = 200  # characters of a text that the client chose


@dataclass(slots=True)
class Outcome:
    """What has become of one request so far."""

    status: int | None = None
    error: ApiError | None = None
    tokens: str = ""
    is_complete: bool = False  # whether the reply's last byte has been handed over

    @staticmethod
    def of(scope: Scope) -> "Outcome":
        outcome: Outcome = scope.setdefault(_KEY, Outcome())
        return outcome

    def note_error(self, error: ApiError) -> None:
        self.error = self.error or error  # the first one causes any others

    def note_outputs(self, outputs: Sequence[RequestOutput]) -> None:
        read = sum(len(output.prompt_token_ids) for output in outputs)
        cached = sum(output.num_cached_tokens for output in outputs)
        written = sum(len(choice.token_ids) for output in outputs for choice in output.outputs)
        self.note_tokens(read, cached, written)

    def note_tokens(self, read: int, cached: int, written: int) -> None:
        self.tokens = f"prompt={read} cached={cached} generated={written}"

    def details(self) -> list[str]:
        details = [self.tokens] if self.tokens else []
        if self.error and self.error.status != self.status:  # a stream had begun
            details.append(f"error={self.error.status}")
        if self.error and self.error.code:
            details.append(f"code={self.error.code}")
        if not self.is_complete:
            details.append("unfinished")
        return details


class RequestLog:
    """It wraps the whole application, and so also sees refusals and faults."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        outcome = Outcome.of(scope)
        began = time.monotonic()
        has_left = False

        async def watched_receive() -> Message:
            nonlocal has_left
            message = await receive()
            has_left = has_left or message["type"] == "http.disconnect"
            return message

        async def watched_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                outcome.status = outcome.status or message["status"]
            elif not message.get("more_body") and not has_left:
                outcome.is_complete = True
            await send(message)

        try:
            await self._app(scope, watched_receive, watched_send)
        finally:
            client, _ = scope.get("client") or ("-", 0)  # a local proxy's header may have set it
            request = map(_harmless, (client, scope["method"], scope["path"]))
            seconds = f"{time.monotonic() - began:.3f}s"
            logger.info(" ".join([*request, str(outcome.status), seconds, *outcome.details()]))


def _harmless(text: str) -> str:
    """One short word of printable ASCII, which can neither forge a line nor control a terminal."""
    word = quote(text[: _LONGEST + 1], safe="/:", errors="replace")
    return word if len(word) <= _LONGEST else word[:_LONGEST] + "..."
