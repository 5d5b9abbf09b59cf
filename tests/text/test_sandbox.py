"""A chat template cannot hang its caller or take the machine's memory."""

import os
import pickle
import subprocess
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
    for worker in sandbox._pools[sandbox.__file__, os.getpid()].idle:
        worker.kill()
        worker.wait()
    assert apply("{{ 2 }}") == "2"


# It is killed as often as there are files in the folder that its job names.
MORTAL = """
import os, pathlib, signal
from nanoserve.text import sandbox

def answer(folder):
    for file in pathlib.Path(folder).iterdir():
        file.unlink()
        os.kill(os.getpid(), signal.SIGTERM)
    return "done", ""

sandbox.work(answer)
"""


def ask_a_worker_that_is_killed(times, tmp_path):
    script = tmp_path / "mortal.py"
    script.write_text(MORTAL)
    folder = tmp_path / "deaths"
    folder.mkdir()
    for number in range(times):
        (folder / str(number)).touch()
    return sandbox.ask_worker(str(script), pickle.dumps((str(folder),)))


def test_a_job_whose_worker_is_killed_is_tried_again(tmp_path):
    assert ask_a_worker_that_is_killed(1, tmp_path) == ("done", "")
    assert not any((tmp_path / "deaths").iterdir())


def test_a_job_is_not_blamed_for_two_killed_workers(tmp_path):
    with pytest.raises(RuntimeError, match="killed twice"):
        ask_a_worker_that_is_killed(3, tmp_path)
    assert len(list((tmp_path / "deaths").iterdir())) == 1


SLOW_START = """
import time
from nanoserve.text import sandbox

def answer(_):
    with sandbox.setting_up():
        time.sleep(2 * sandbox.MAX_SECONDS)
        kept = bytes(600 << 20)
    return (len(kept) + len(bytes(100 << 20))) >> 20, ""

sandbox.MAX_SECONDS = 0.5
sandbox.work(answer)
"""


def test_a_workers_own_setting_up_counts_against_no_limit(tmp_path):
    script = tmp_path / "slow.py"
    script.write_text(SLOW_START)
    assert sandbox.ask_worker(str(script), pickle.dumps((0,))) == (700, "")


CROWD = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import psutil
from nanoserve import Engine, SamplingParams

first = Engine(sys.argv[1], backend="reference", num_blocks=200)
second = Engine(sys.argv[1], backend="reference", num_blocks=200)
together = threading.Barrier(24)

def render(_):
    together.wait()
    return first.get_tokenizer().apply_chat_template([{"role": "user", "content": "Hi"}])

def workers():
    return sum(".py" in child.cmdline()[-1] for child in psutil.Process().children())

with ThreadPoolExecutor(24) as threads:
    assert all(threads.map(render, range(24)))
first.generate("Hi", SamplingParams(structured_outputs={"regex": "a"}), use_tqdm=False)
first.close()
print(workers())
second.close()
print(workers())
"""


@pytest.mark.processes
def test_many_threads_share_a_few_workers_that_end_with_the_last_engine(tiny):
    command = [sys.executable, "-c", CROWD, str(tiny)]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    while_one_is_open, at_last = map(int, printed.split())
    assert 2 <= while_one_is_open <= sandbox.MAX_WORKERS + 1  # and one for the grammar
    assert at_last == 0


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
