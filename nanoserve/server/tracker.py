"""Adds API requests to an engine, and works out which of them each step's results belong to.

An API request may have several prompts, each of which is one request to the engine. The tracker is
not thread-safe.

The scheduler serves requests in order of arrival, so one API request with hundreds of choices would
take every place in the batch. The tracker therefore holds choices back, and releases them as there
is room.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from nanoserve.outputs import Delta, RequestOutput
from nanoserve.processing.request_group import RequestGroup
from nanoserve.request import Request
from nanoserve.server.errors import ApiError
from nanoserve.server.protocol import ApiRequest

if TYPE_CHECKING:
    from nanoserve.engine import Engine


@dataclass(frozen=True, slots=True)
class Progress:
    """What one step produced for one API request."""

    deltas: list[Delta]  # each `index` is a choice number
    # Empty until the request ends. Then one for each prompt, or just the one that failed.
    outputs: list[RequestOutput]


def failure(output: RequestOutput) -> str | None:
    """Why the engine could not compute this output, if it could not."""
    return next((str(c.stop_reason) for c in output.outputs if c.finish_reason == "error"), None)


def prepare(engine: "Engine", request: ApiRequest) -> list[RequestGroup]:
    """Check all the prompts and build the engine's requests for them. Any thread may call it."""
    prompts = [
        {"prompt_token_ids": ids, "cache_salt": request.cache_salt, "kv_boundary": boundary}
        for ids, boundary in zip(request.prompts, request.boundaries, strict=True)
    ]
    try:
        groups = engine._inputs.prompt_groups(prompts, request.params)
    except (TypeError, ValueError) as error:
        raise ApiError(400, str(error)) from None
    for group in groups:
        # A reply names its tokens itself. With a tokenizer, the group would decode every token of
        # its log-probabilities on the engine's thread, and all other requests would wait.
        group.tokenizer = None
    return groups


class RequestTracker:
    def __init__(self, engine: "Engine", *, fair: bool) -> None:
        """Without `fair`, no choice is held back. That suits a batch, which has only one client."""
        self._engine, self._fair = engine, fair
        self._held: dict[ApiRequest, deque[Request]] = {}  # choices that the scheduler has not seen
        self._released: dict[ApiRequest, list[Request]] = {}  # the others, if some are held
        self._ids: dict[ApiRequest, list[str]] = {}  # the engine's request id for each prompt
        # By the engine's request id: its API request, and the number of its first choice.
        self._owners: dict[str, tuple[ApiRequest, int]] = {}
        # Finished prompts whose API request still has others running.
        self._outputs: dict[str, RequestOutput] = {}

    def add(self, request: ApiRequest, groups: list[RequestGroup]) -> None:
        """Take the groups that `prepare` built. They start in the next step, if there is room."""
        with self._engine._guard.held():
            self._engine._outputs.add(groups, via_step=True)
        self._held[request] = deque(RequestGroup.all_requests(groups))
        self._released[request] = []
        self._ids[request] = [group.id for group in groups]
        for index, group in enumerate(groups):
            self._owners[group.id] = request, index * request.params.n

    def remove(self, request: ApiRequest) -> None:
        """Forget the request, and abort any of its prompts that are still running."""
        self._held.pop(request, None)
        self._released.pop(request, None)
        for request_id in self._ids.pop(request, ()):
            self._engine.abort_request(request_id)
            self._outputs.pop(request_id, None)
            del self._owners[request_id]

    def step(self) -> dict[ApiRequest, Progress]:
        """Run a step. Returns progress for requests that finished, and streams that advanced."""
        with self._engine._guard.held():
            self._release_choices()
        report = self._engine.step()
        deltas: dict[ApiRequest, list[Delta]] = defaultdict(list)
        for delta in report.deltas:
            if delta.request_id in self._owners:  # else it was aborted
                request, first = self._owners[delta.request_id]
                deltas[request].append(replace(delta, index=first + delta.index))
        failed: dict[ApiRequest, RequestOutput] = {}
        for output in report.finished:
            if output.request_id in self._owners:
                self._outputs[output.request_id] = output
                if failure(output):
                    failed[self._owners[output.request_id][0]] = output
        updates = {}
        for request, own in deltas.items():
            if request in failed:  # its other prompts would be computed in vain
                updates[request] = Progress([], [failed[request]])
                self.remove(request)
            elif all(request_id in self._outputs for request_id in self._ids[request]):
                updates[request] = Progress(own, [self._outputs[i] for i in self._ids[request]])
                self.remove(request)
            elif request.stream:
                updates[request] = Progress(own, [])
        return updates

    def _release_choices(self) -> None:
        """Each API request gets a few places. More go to it only while others would find room."""
        scheduler = self._engine._scheduler
        few, crowded = max(1, scheduler.max_running // 16), scheduler.max_running * 3 // 4
        for request, held in list(self._held.items()):
            released = [r for r in self._released[request] if r.finish_reason is None]
            waiting, running = len(scheduler.waiting), len(scheduler.running)
            count = max(few - len(released), min(few - waiting, crowded - running - waiting))
            for _ in range(min(count, len(held)) if self._fair else len(held)):
                released.append(held.popleft())
                scheduler.add(released[-1])
            self._released[request] = released
            if not held:
                del self._held[request], self._released[request]
