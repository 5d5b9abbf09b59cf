"""A local Ray cluster. It runs where the `ray` extra is installed, as it is in CI."""

import os
import runpy
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from nanoserve import Engine, SamplingParams
from tests.checkpoints import CURSED, spoil
from tests.helpers import run
from tests.pooling.checkpoints import save_embedder

pytestmark = pytest.mark.processes

ray = pytest.importorskip("ray")
PARAMS = SamplingParams(seed=5, max_tokens=100, ignore_eos=True)
# Every Python process of Ray runs this first. In the one that would ask the metadata servers, it
# replaces that lookup with a stand-in, and writes down which provider Ray settles on.
SITE_CUSTOMIZE = """
import sys
from pathlib import Path

if any(word.endswith("dashboard.py") for word in sys.orig_argv):
    from ray._common.usage import usage_lib

    read_config = usage_lib.get_cluster_config_to_report
    assert usage_lib.get_cloud_from_metadata_requests
    usage_lib.get_cloud_from_metadata_requests = lambda: "asked the metadata servers"

    def recording(path):
        config = read_config(path)
        Path(__file__).with_name("partial").write_text(config.cloud_provider)
        Path(__file__).with_name("partial").rename(Path(__file__).with_name("provider"))
        return config

    usage_lib.get_cluster_config_to_report = recording
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Ray as `start_ray` starts it, on a machine that seems to have TPUs, with no real lookups."""
    from ray._private import services
    from ray._private.accelerators import tpu

    from nanoserve.ray_data import start_ray

    folder, lookups = tmp_path_factory.mktemp("site"), []
    (folder / "sitecustomize.py").write_text(SITE_CUSTOMIZE)

    def own_address(*_):
        lookups.append("the route to a public DNS server")
        return "127.0.0.1"

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        patch.setenv("RAY_ADDRESS", "local")  # never join a cluster that the machine has
        patch.setattr(services, "node_ip_address_from_perspective", own_address)
        patch.setattr(tpu, "_get_tpu_metadata", lambda key: lookups.append(key))
        patch.setattr(tpu.TPUAcceleratorManager, "get_current_node_num_accelerators", lambda: 4)
        patch.setattr("requests.get", lambda url, **_: lookups.append(url))  # Ray Data's usage
        start_ray(num_cpus=4, num_gpus=0)
        yield folder / "provider", lookups
        ray.shutdown()


@pytest.fixture
def generate(cluster):
    from nanoserve.ray_data import generate

    return generate


def test_ray_looks_nothing_up_and_stays_on_loopback(cluster):
    provider, lookups = cluster
    deadline = time.monotonic() + 60
    while not provider.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert provider.read_text() == "local" and lookups == []
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]


def test_without_the_providers_file_ray_would_look_it_up(monkeypatch, tmp_path):
    from ray._common.usage import usage_lib

    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: "asked")
    config = usage_lib.get_cluster_config_to_report(str(tmp_path / "missing.yaml"))
    assert config.cloud_provider.endswith("asked")


def test_workers_have_the_users_home_folder(cluster):
    assert ray.get(ray.remote(lambda: Path.home()).remote()) == Path.home()


def actors():
    children = psutil.Process().children(recursive=True)
    return [
        c
        for c in children
        if c.status() != psutil.STATUS_ZOMBIE and "_Actor" in " ".join(c.cmdline())
    ]


@pytest.mark.exhaustive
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


@pytest.mark.exhaustive
def test_a_row_whose_logits_are_not_finite_gets_an_error(generate, tiny_copy):
    spoil(tiny_copy, "model.embed_tokens.weight", (CURSED, 0))
    rows = ray.data.from_items(
        [{"prompt_token_ids": [1, last]} for last in (2, CURSED)], override_num_blocks=1
    )
    params = SamplingParams(max_tokens=3, ignore_eos=True, logit_bias={CURSED: -100})
    good, bad = generate(rows, tiny_copy, params, kv_cache_dtype="float32").take_all()
    assert good["error"] is None and len(good["generated_token_ids"]) == 3
    assert "non-finite" in bad["error"] and bad["generated_text"] is bad["finish_reason"] is None


def test_rows_get_the_engines_vectors_or_their_own_errors(cluster, tmp_path):
    from nanoserve.ray_data import embed

    spoil(save_embedder(tmp_path), "embeddings.word_embeddings.weight", (CURSED, 0))
    good = [{"text": "Hello"}, {"prompt_token_ids": [0, 9, 2]}]
    bad = [{"text": ""}, {"text": "x" * 99}, {}, {"prompt_token_ids": [0, CURSED, 2]}]
    empty = dict.fromkeys(["text", "prompt_token_ids"])
    rows = ray.data.from_items([empty | row for row in good + bad], override_num_blocks=1)
    first, second, *failed = embed(rows, tmp_path, dimensions=8, prompt="q: ").take_all()
    with Engine(tmp_path, device="cpu") as engine:
        expected = engine.embed(["Hello", [0, 9, 2]], dimensions=8, prompt="q: ", use_tqdm=False)
    for row, output in zip([first, second], expected, strict=True):
        assert row["error"] is None and np.array_equal(row["embedding"], output.embedding)
    for row, cause in zip(failed, ["empty", "too long", "exactly one", "non-finite"], strict=True):
        assert cause in row["error"] and row["embedding"] is None


@pytest.mark.exhaustive
def test_a_conversation_is_truncated_if_the_params_ask(generate, make_engine, tiny):
    chat = [{"role": "user", "content": "x" * 2000}]  # too long for the model
    params = SamplingParams(seed=5, max_tokens=8, truncate_prompt_tokens=20)
    rows = ray.data.from_items([{"messages": chat}])
    (row,) = generate(rows, tiny, params, kv_cache_dtype="float32").take_all()
    (expected,) = make_engine().chat(chat, params, use_tqdm=False)
    assert row["generated_token_ids"] == expected.token_ids


@pytest.mark.exhaustive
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


@pytest.mark.exhaustive
def test_the_example_runs(generate, tiny, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["ray_batch.py", str(tiny)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "ray_batch.py"))
    printed = capsys.readouterr().out
    assert printed.count("'The capital of") == 4 and "it is empty" in printed
