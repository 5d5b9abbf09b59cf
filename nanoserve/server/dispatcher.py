"""Adds API requests to an engine, and works out which of them each step's results belong to.

An API request may have several prompts, each of which is one request to the engine. This module is
not thread-safe.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from nanoserve.outputs import Delta, RequestOutput
from nanoserve.server.protocol import ApiError, Order

if TYPE_CHECKING:
    from nanoserve.engine import Engine


@dataclass(frozen=True, slots=True)
class Progress:
    """What one step produced for one API request."""

    deltas: list[Delta]  # each `index` is a choice number
    outputs: list[RequestOutput]  # empty until all prompts are done; then one for each prompt


class Dispatcher:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._ids: dict[Order, list[str]] = {}  # the engine's request id for each prompt
        # By the engine's request id: its API request, and the number of its first choice.
        self._places: dict[str, tuple[Order, int]] = {}
        # Finished prompts whose API request still has others running.
        self._outputs: dict[str, RequestOutput] = {}

    def add(self, order: Order) -> None:
        """Queue all of the request's prompts. If one is refused, none is queued."""
        self._ids[order] = []
        for index, ids in enumerate(order.prompts):
            prompt = {"prompt_token_ids": ids, "cache_salt": order.cache_salt}
            try:
                request_id = self._engine.add_request(prompt, order.params)
            except (TypeError, ValueError) as error:
                self.remove(order)
                raise ApiError(400, str(error).replace("prompt 0", f"prompt {index}", 1)) from None
            self._ids[order].append(request_id)
            self._places[request_id] = order, index * order.params.n

    def remove(self, order: Order) -> None:
        """Forget the request, and abort any of its prompts that are still running."""
        for request_id in self._ids.pop(order, ()):
            self._engine.abort_request(request_id)
            self._outputs.pop(request_id, None)
            del self._places[request_id]

    def step(self) -> dict[Order, Progress]:
        """Run a step. Returns progress for requests that finished, and streams that advanced."""
        report = self._engine.step()
        deltas: dict[Order, list[Delta]] = defaultdict(list)
        for delta in report.deltas:
            if delta.request_id in self._places:  # else it was aborted
                order, first = self._places[delta.request_id]
                deltas[order].append(replace(delta, index=first + delta.index))
        self._outputs |= {o.request_id: o for o in report.finished if o.request_id in self._places}
        news = {}
        for order, own in deltas.items():
            if all(request_id in self._outputs for request_id in self._ids[order]):
                news[order] = Progress(own, [self._outputs[i] for i in self._ids[order]])
                self.remove(order)
            elif order.stream:
                news[order] = Progress(own, [])
        return news
