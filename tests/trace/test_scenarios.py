import re

import pytest

from nanoserve.trace import Recorder, run_scenario, stand_in
from nanoserve.trace.scenarios import SCENARIOS
from tests.trace.helpers import experiment, page_data, reports

EVENTS = {
    "prefix-sharing": "cache_hit",
    "chunked-prefill": "chunked",
    "preemption": "preempted",
    "eviction": "evicted",
    "offloading": "host_hit",
    "speculation": "drafted",
    "sliding-window": "released",
    "kv-compression": "compressed",
}


def kinds(data):
    return {kind for frame in data["frames"] for _, kind, _ in frame["events"]}


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_scenario_shows_its_event_and_owns_up_to_the_stand_in(name, caplog):
    data = page_data(run_scenario(name)._page())
    assert EVENTS[name] in kinds(data) and EVENTS[name] == SCENARIOS[name].event
    assert stand_in.LABEL in data["about"]
    assert not caplog.records


@pytest.mark.parametrize("name", SCENARIOS)
def test_tracing_changes_no_plan_no_event_and_no_output(name):
    def run(engine):
        return [(r.plan, r.events, r.deltas) for r in reports(engine)]

    engine = experiment(name).engine
    with Recorder(engine) as trace:
        traced = run(engine)
    assert traced == run(experiment(name).engine)
    assert repr(trace).startswith(f"Recorder({len(traced)} steps")


def test_speculation_has_drafts_of_both_fates():
    engine = experiment("speculation").engine
    reports(engine)
    assert 0 < engine.stats.accepted_tokens < engine.stats.draft_tokens


def test_a_model_of_ones_own_takes_the_stand_ins_place(hybrid):
    folder, options = hybrid
    data = page_data(run_scenario("sliding-window", folder, **options)._page())
    assert "released" in kinds(data) and "group 0, window of 8 tokens" in str(data["requests"])
    assert str(folder) in data["about"] and stand_in.LABEL not in data["about"]


def test_the_settings_are_shown_as_flags_that_give_the_same_run(command):
    about = experiment("eviction", num_blocks=9, enable_prefix_caching=False).about
    flags = about.splitlines()[-1].split()
    assert {"--num-blocks=9", "--max-num-seqs=1", "--no-enable-prefix-caching"} < set(flags)
    assert about in command("debug", "eviction", *flags)[1]


def test_settings_that_spoil_a_scenario_get_a_warning(caplog):
    run_scenario("preemption", kv_cache_memory_bytes=2**20)
    assert "no 'preempted' event" in caplog.text


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("preempt", {}, "one of prefix-sharing, "),
        ("eviction", {"prompts": "one text"}, "prompts must be a list"),
        ("eviction", {"prompts": ["fine", "\ud800"]}, "lone surrogate"),
        ("eviction", {"prompts": ["fine", "word " * 40]}, "prompt 'word word"),
        ("eviction", {"max_tokens": -1}, "max_tokens"),
        ("eviction", {"num_block": 3}, "did you mean 'num_blocks'"),
    ],
)
def test_bad_input_is_named(name, options, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        run_scenario(name, **options)


def test_the_trace_command_writes_a_page_and_a_refusal_leaves_it_alone(command, tmp_path):
    status, out, _ = command("trace", "eviction", "-o", "page.html")
    page = (tmp_path / "page.html").read_text()
    assert status == 0 and (tmp_path / "page.html").as_uri() in out
    assert "evicted" in kinds(page_data(page))
    for args, message in [
        (["-o", "page.html", "--block-size=5"], "block_size"),
        (["-o", "missing/page.html"], "a folder that exists"),
        (["-o", "."], "must name a file"),
    ]:
        status, _, err = command("trace", *args)
        assert status == 1 and message in err
    assert (tmp_path / "page.html").read_text() == page
