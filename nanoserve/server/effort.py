"""Turns a request's reasoning effort into a budget of tokens, which holds for every model.

Few chat templates read the effort. Without a budget, a low one would change nothing.
"""

import math

from nanoserve.server.json_text import Json, present
from nanoserve.support import checks

# For each effort: the share of the reply's room that reasoning may take, and its most tokens.
_BUDGETS = {
    "none": (0.0, 0),
    "minimal": (0.1, 256),
    "low": (0.25, 1024),
    "medium": (0.5, 8192),
    "high": (0.8, math.inf),
    "xhigh": (0.9, math.inf),
    "max": (0.9, math.inf),
}


def read_effort(body: Json) -> str | None:
    """Some clients put it into a `reasoning` object, as in the Responses API."""
    nested = present(body.get("reasoning", {}), "reasoning")
    checks.known_names("key of reasoning", nested, ("effort", "summary"))
    effort = body.get("reasoning_effort", nested.get("effort"))
    return None if effort is None else checks.one_of("reasoning_effort", effort, _BUDGETS)


def thinking_budget(body: Json, room: int) -> int | None:
    """`room` is the most tokens that the reply can have."""
    effort = read_effort(body)
    if effort is None:
        return None
    if effort == "none" and body.get("chat_template_kwargs", {}).get("enable_thinking"):
        return None  # the template's own switch wins
    share, most = _BUDGETS[effort]
    return int(min(share * room, most))
