"""A local Ray cluster. It runs where the `ray` extra is installed, which CI leaves out for time."""

import runpy
import sys
from pathlib import Path

import psutil
import pytest

from nanoserve import SamplingParams
from tests.helpers import run

ray = pytest.importorskip("ray")
PARAMS = SamplingParams(seed=5, max_tokens=100, ignore_eos=True)


@pytest.fixture(scope="module")
def generate(tmp_path_factory):
    from nanoserve.ray_data import generate

    # Without this file Ray asks the clouds' metadata servers where it runs, even with reports off.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        ray.init(
            address="local",
            num_cpus=4,
            num_gpus=0,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
        )
        yield generate
        ray.shutdown()


def actors():
    children = psutil.Process().children(recursive=True)
    return [
        c
        for c in children
        if c.status() != psutil.STATUS_ZOMBIE and "_Actor" in " ".join(c.cmdline())
    ]


def test_two_actors_answer_each_row_once_though_one_is_killed(generate, make_engine, tiny):
    prompts = [f"prompt {i}" for i in range(400)]
    rows = ray.data.from_items(
        [{"id": i, "prompt": p} for i, p in enumerate(prompts)], override_num_blocks=100
    )
    answers, killed = [], None
    job = generate(rows, tiny, PARAMS, actors=2, batch_size=4, kv_cache_dtype="float32")
    for row in job.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        answers += row.to_pylist()
        if len(answers) >= 40 and not killed:
            (killed, _) = before = actors()
            killed.kill()
        if killed:
            before = {*before, *actors()}
    assert len(before) == 3, "no actor took the place of the killed one"
    expected = run(make_engine(), prompts, PARAMS)
    assert sorted(
        (row["id"], row["generated_token_ids"], row["generated_text"]) for row in answers
    ) == [(i, out.token_ids, out.text) for i, out in enumerate(expected)]


def test_bad_rows_get_errors_and_the_others_answers(generate, make_engine, tiny):
    chat = [{"role": "user", "content": "Hi"}]
    empty = dict.fromkeys(["prompt", "prompt_token_ids", "messages"])
    given = [
        {"messages": chat},
        {"prompt": ""},
        {"prompt_token_ids": [259]},
        {},
        {"messages": [{"role": "user"}]},
        {"prompt": "x" * 2000},
        {"messages": [{"role": "user", "content": "x" * 10**6}]},  # refused before it has tokens
    ]
    rows = ray.data.from_items(
        [empty | row | {"id": i} for i, row in enumerate(given)], override_num_blocks=1
    )
    job = generate(rows, tiny, PARAMS, kv_cache_dtype="float32")
    good, *bad = sorted(job.take_all(), key=lambda row: row["id"])
    assert good["error"] is None
    assert good["generated_text"] == make_engine().chat(chat, PARAMS, use_tqdm=False)[0].text
    causes = ["empty", "259", "exactly one", "content", "too long", " characters"]
    for row, cause in zip(bad, causes, strict=True):
        assert cause in row["error"] and row["generated_text"] is None


def test_actors_do_not_repeat_each_others_unseeded_samples(generate, tiny):
    rows = ray.data.from_items([{"prompt": "a"}] * 200, override_num_blocks=50)
    job = generate(
        rows, tiny, SamplingParams(max_tokens=40, ignore_eos=True), actors=2, batch_size=4
    )
    assert len({tuple(row["generated_token_ids"]) for row in job.take_all()}) == 200


def test_bad_options_are_refused_before_any_actor_starts(generate, tiny):
    rows = ray.data.from_items([{"prompt": "a"}])
    with pytest.raises(TypeError, match="did you mean 'num_threads'"):
        generate(rows, tiny, num_thread=1)
    with pytest.raises(ValueError, match="one completion"):
        generate(rows, tiny, SamplingParams(n=2))


def test_the_example_runs(generate, tiny, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["ray_batch.py", str(tiny)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "ray_batch.py"))
    printed = capsys.readouterr().out
    assert printed.count("'The capital of") == 4 and "it is empty" in printed
