"""The savings and losses that the page reports, against what the engine really did."""

import pytest

from nanoserve import SamplingParams
from nanoserve.step import counted
from nanoserve.trace.scenarios import SCENARIOS
from tests.trace.helpers import experiment, lines, page_data, record, reports, scenario


def memory(trace):
    return [frame["memory"] for frame in page_data(trace._page())["frames"][1:]]


def leads(trace):
    return [lead for lead, *_ in page_data(trace._page())["findings"]]


def evictions(trace):
    frames = page_data(trace._page())["frames"]
    return [(who, why) for f in frames for who, kind, why in f["events"] if kind == "evicted"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("kv-compression", {}),
        ("kv-compression", {"kv_policy": "streamingllm:sinks=4,window=8"}),
        (
            "kv-compression",
            {"kv_policy": "kivi:group=16,residual=0", "block_size": 16, "max_tokens": 40},
        ),
        ("prefix-sharing", {}),
    ],
)
def test_held_and_saved_add_up_to_what_a_plain_engine_holds(name, options):
    options = {"num_blocks": 32, "max_num_batched_tokens": 64, "max_tokens": 22} | options
    saving = memory(record(experiment(name, **options).engine))
    off = {"kv_policy": None, "enable_prefix_caching": False}
    plain = experiment(name, **options | off).engine
    runner = plain.session.core.worker
    taken, launch = [], runner.launch

    def counting(*args, **keywords):
        taken.append(32 - plain.session.scheduler.blocks.pool.num_free)
        return launch(*args, **keywords)

    runner.launch = counting
    reports(plain)
    steps = [(step, blocks) for step, blocks in zip(saving, taken, strict=True) if step["saved"]]
    assert len(steps) > 15
    assert all(step["held"] + step["shared"] + step["saved"] == blocks for step, blocks in steps)


@pytest.mark.parametrize("overlap", [False, True])
def test_an_engine_that_saves_nothing_claims_nothing(overlap):
    steps = memory(record(experiment("preemption", async_scheduling=overlap).engine))
    assert {step["saved"] for step in steps} == {0} and max(step["held"] for step in steps) == 9


def test_a_request_that_lives_for_one_step_shows_in_the_plot():
    (step,) = memory(record(experiment(prompts=["a b c d e"], max_tokens=1).engine))
    assert (step["held"], step["held_after"]) == (2, 0)


def test_the_steps_saved_are_those_that_an_engine_without_drafts_takes_more():
    off = {"speculative_model": None, "num_speculative_tokens": None}
    plain = reports(experiment("speculation", **off).engine)
    saved = len(plain) - len(memory(scenario("speculation")))
    assert leads(scenario("speculation")) == [f"Speculation saved {saved} steps."]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("blocks", "budget"), [(7, 4), (9, 32), (6, 3), (5, 2)])
def test_the_tokens_computed_again_are_those_that_an_earlier_step_computed(blocks, budget, overlap):
    options = {"num_blocks": blocks, "max_num_batched_tokens": budget, "async_scheduling": overlap}
    data = page_data(record(experiment("preemption", **options).engine)._page())
    seen = set()
    again = 0
    for frame in data["frames"]:
        for request_id, purpose, start, size in frame["chunks"]:
            positions = {(request_id, position) for position in range(start, start + size)}
            repeated = len(positions & seen)
            assert repeated == (size if purpose == "recompute" else 0)
            again += repeated
            seen |= positions
    (text,) = (text for lead, text, *_ in data["findings"] if "preempted" in lead)
    assert again and text.endswith(f"computing {counted(again, 'token')} again.")


def test_an_eviction_says_where_its_kv_goes():
    assert all(why.endswith("moves to host memory") for _, why in evictions(scenario("offloading")))
    assert len(evictions(scenario("offloading"))) == 2


def test_every_scenario_says_what_happened():
    assert {name: leads(scenario(name))[0] for name in SCENARIOS} == {
        "prefix-sharing": "Sharing saved up to 4 blocks (4 KiB).",
        "chunked-prefill": "1 prompt took more than one step to read.",
        "preemption": "Request 2 was preempted.",
        "eviction": "3 cached blocks were evicted.",
        "offloading": "3 cached blocks were evicted.",
        "speculation": "Speculation saved 11 steps.",
        "sliding-window": "The window saved up to 4 blocks (4 KiB).",
        "kv-compression": "Compression saved up to 4 blocks (4 KiB).",
    }


@pytest.mark.parametrize("overlap", [False, True])
def test_an_eviction_is_filed_under_the_request_that_loses_the_blocks(overlap):
    first, *_ = evictions(record(experiment("eviction", async_scheduling=overlap).engine))
    assert first[0] == "0" and first[1].endswith("overwritten, to make room for request 1")


def test_blocks_cached_before_the_recording_have_no_known_loser():
    engine = experiment(prompts=[], num_blocks=3).engine
    engine.generate("a b c d e f g h i", SamplingParams(max_tokens=1), use_tqdm=False)
    engine.add_request("z y x w v", SamplingParams(max_tokens=1))
    assert evictions(record(engine)) == [
        ("1", "it overwrites cached block 1, left by earlier work")
    ]


def test_a_request_can_overwrite_what_it_released_itself():
    (who, why), *_ = evictions(record(experiment("sliding-window", num_blocks=4).engine))
    assert who == "0" and why.endswith("to make room for its own later tokens")


def test_the_stepper_tells_an_eviction_as_the_page_does(command):
    who, why = evictions(scenario("eviction"))[0]
    out = command("debug", "eviction", stdin="until evicted")[1]
    assert f"request {who} evicted: {why}" in lines(out)
