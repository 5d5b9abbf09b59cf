"""Adds API requests to an engine, and works out which of them each step's results belong to.

An API request may have several prompts, each of which is one request to the engine. This module is
not thread-safe.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from nanoserve.outputs import Delta, RequestOutput
from nanoserve.server.protocol import ApiError, ApiRequest

if TYPE_CHECKING:
    from nanoserve.engine import Engine


@dataclass(frozen=True, slots=True)
class Progress:
    """What one step produced for one API request."""

    deltas: list[Delta]  # each `index` is a choice number
    outputs: list[RequestOutput]  # empty until all prompts are done; then one for each prompt


class RequestTracker:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._ids: dict[ApiRequest, list[str]] = {}  # the engine's request id for each prompt
        # By the engine's request id: its API request, and the number of its first choice.
        self._owners: dict[str, tuple[ApiRequest, int]] = {}
        # Finished prompts whose API request still has others running.
        self._outputs: dict[str, RequestOutput] = {}

    def add(self, request: ApiRequest) -> None:
        """Queue all of the request's prompts. If one is refused, none is queued."""
        self._ids[request] = []
        for index, ids in enumerate(request.prompts):
            prompt = {"prompt_token_ids": ids, "cache_salt": request.cache_salt}
            try:
                request_id = self._engine.add_request(prompt, request.params)
            except (TypeError, ValueError) as error:
                self.remove(request)
                raise ApiError(400, str(error).replace("prompt 0", f"prompt {index}", 1)) from None
            self._ids[request].append(request_id)
            self._owners[request_id] = request, index * request.params.n

    def remove(self, request: ApiRequest) -> None:
        """Forget the request, and abort any of its prompts that are still running."""
        for request_id in self._ids.pop(request, ()):
            self._engine.abort_request(request_id)
            self._outputs.pop(request_id, None)
            del self._owners[request_id]

    def step(self) -> dict[ApiRequest, Progress]:
        """Run a step. Returns progress for requests that finished, and streams that advanced."""
        report = self._engine.step()
        deltas: dict[ApiRequest, list[Delta]] = defaultdict(list)
        for delta in report.deltas:
            if delta.request_id in self._owners:  # else it was aborted
                request, first = self._owners[delta.request_id]
                deltas[request].append(replace(delta, index=first + delta.index))
        self._outputs |= {o.request_id: o for o in report.finished if o.request_id in self._owners}
        updates = {}
        for request, own in deltas.items():
            if all(request_id in self._outputs for request_id in self._ids[request]):
                updates[request] = Progress(own, [self._outputs[i] for i in self._ids[request]])
                self.remove(request)
            elif request.stream:
                updates[request] = Progress(own, [])
        return updates
