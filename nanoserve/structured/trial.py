"""Compiles a grammar in a worker process first, under the limits that chat templates have.

llguidance follows references by recursion, and has no bound on the time to compile. So a long chain
of rules could overflow the engine's stack, and a short regex could fill its memory.
"""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher

from nanoserve.text import sandbox

_STACK_BYTES = 1 << 20  # an eighth of what a thread of the engine usually has


def check_within_limits(grammar: str) -> None:
    if sandbox.ask_worker(__file__, pickle.dumps((grammar,)))[1]:
        raise ValueError(
            f"the structured output is too complex to compile in {sandbox.MAX_SECONDS} seconds and "
            f"{sandbox.MAX_MEGABYTES} MB, or its rules refer to each other in too long a chain"
        )


def _compile(grammar: str) -> tuple[str, str]:
    """It only has to come back. The engine's own compilation will name any fault."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(LLMatcher.validate_grammar, grammar).result()
    return "", ""


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    sandbox.work(_compile)
