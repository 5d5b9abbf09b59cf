"""A chat template cannot hang its caller or take the machine's memory."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nanoserve.text import sandbox
from nanoserve.text.chat_template import render

CHAT = [{"role": "user", "content": "Hi"}]
ENDLESS = [
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) ~ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{{ 9 ** (9 ** 9) > 1 }}",
]
GREEDY = [
    "{{ 'x' * 10**9 }}",
    "{{ messages[0].content.ljust(10**10) }}",
    "{{ '%1999999999d' % 1 }}",
    "{% set n = namespace(s='x') %}{% for _ in range(40) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
]


def apply(template, messages=CHAT, **variables):
    return render(template, messages, variables, continue_final_message=False)


def test_endless_templates_are_stopped_and_hold_up_no_other():
    with ThreadPoolExecutor(len(ENDLESS)) as threads:
        stuck = [threads.submit(apply, template) for template in ENDLESS]
        assert apply("{{ messages[0].content }}") == "Hi"
        assert not any(future.done() for future in stuck)
        for future in stuck:
            with pytest.raises(ValueError, match=r"chat template .* limit of 3 seconds"):
                future.result(30)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
@pytest.mark.parametrize("template", GREEDY)
def test_a_template_cannot_fill_the_memory(template):
    with pytest.raises(ValueError, match=r"chat template .* limit of 512 MB"):
        apply(template)
    assert apply("{{ messages[0].content }}") == "Hi"


def test_a_huge_result_stays_in_the_worker():
    with pytest.raises(ValueError, match=r"chat template .* 32,000,000 characters"):
        apply("{{ messages[0].content * 17_000_000 }}")


def test_a_worker_that_died_while_idle_is_replaced():
    assert apply("{{ 1 }}") == "1"
    for worker in sandbox._idle[sandbox.__file__, os.getpid()]:
        worker.kill()
        worker.wait()
    assert apply("{{ 2 }}") == "2"


def test_the_callers_own_objects_reach_the_template():
    assert apply("{{ shout(messages[0].content) }}", shout=str.upper) == "HI"


def test_numpy_strings_stay_text():
    assert apply("{{ word }}", word=np.str_("Hi")) == "Hi"


def test_safe_strings_come_back_as_text():
    assert apply("{{ '<' | safe }}") == "<"


@pytest.mark.parametrize("calls", [[], None])
def test_empty_tool_calls_are_no_calls(calls):
    template = "{% for m in messages %}{{ 'tool_calls' in m }}:{{ m.content }}{% endfor %}"
    assert (
        apply(template, [{"role": "assistant", "content": "a", "tool_calls": calls}]) == "False:a"
    )
    assert (
        apply(template, [{"role": "assistant", "content": None, "tool_calls": calls}]) == "False:"
    )
    calling = {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}
    assert apply(template, [calling]) == "True:"
