"""Gives the scheduler the hook that makes a request wait."""

from nanoserve.feature import Feature, Parts
from nanoserve.features.shared_states.waiting import WaitForSnapshots


class SharedStates(Feature):
    def attach(self, parts: Parts) -> None:
        if self.setup.config.enable_prefix_caching:
            parts.scheduler_hooks.append(WaitForSnapshots(parts.blocks))
