"""Watch the engine work: a recorder, ready scenarios, and a stepper. See docs/debugging.md."""

from nanoserve.trace.recorder import Recorder
from nanoserve.trace.scenarios import run_scenario, stand_in_engine

__all__ = ["Recorder", "run_scenario", "stand_in_engine"]
