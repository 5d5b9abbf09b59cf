"""What the worker keeps between steps outside the pool: observers' states, and KV on the host.

The scheduler's side gives out the keys, and says in each plan which are still needed. A *run* is a
request from one admission until it finishes or is preempted. A *context* is the cache at a
boundary, which several runs may share.
"""

from collections import defaultdict
from collections.abc import Collection
from copy import deepcopy
from typing import Any

from nanoserve.features.kv_policies.schedule import PolicyWork

State = dict[str, Any]


class History:
    """An observer's state in one layer of one run, which can go back to before a draft."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._before = dict[int, State]()

    def resume_at(self, position: int) -> None:
        self.state = self._before.get(position, self.state)
        self._before = {}

    def note_draft(self, position: int) -> None:
        self._before[position] = deepcopy(self.state)


class Memory:
    def __init__(self) -> None:
        self.kept: dict[int, dict[object, Any]] = defaultdict(dict)  # by run or context

    def keep_only(self, live: Collection[int]) -> None:
        for key in [key for key in self.kept if key not in live]:
            del self.kept[key]

    def history(self, work: PolicyWork, layer: int, task: str) -> History:
        """A run that starts from a shared context starts from that context's state."""
        histories = self.kept[work.run]
        if (layer, task) not in histories:
            histories[layer, task] = History(
                deepcopy(self.kept[work.context].get((layer, task), {}))
            )
        history: History = histories[layer, task]
        return history

    def share_state(self, work: PolicyWork, layer: int, task: str) -> None:
        self.kept[work.context][layer, task] = deepcopy(self.history(work, layer, task).state)
