"""The benchmark's plumbing. Its timings are not judged here."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

import bench
from bench import SHAPES, make_work
from benchmarks.contestants import Contestant
from benchmarks.limit import gpu_ceilings, limit_seconds, model_shape
from benchmarks.serving import send_all
from tests import checkpoints
from tests.server.serving import serve


def test_workloads_have_their_stated_sizes():
    sizes = {"throughput": (32, 3960, 4509), "latency": (1, 32, 128), "prefix": (32, 32 * 608, 512)}
    sizes |= {"long": (1, 4096, 64), "full": (256, 142_827, 133_966)}
    for name, expected in sizes.items():
        work = make_work(name, turn=1)
        assert (len(work), sum(len(p) for p, _ in work), sum(n for _, n in work)) == expected
        assert work != make_work(name)


def test_the_limit_is_arithmetic_for_a_prompt_and_traffic_for_one_decode():
    shape = SimpleNamespace(
        vocab_size=0, hidden_size=0, num_parameters=10**9, tied_head=True, layers=[]
    )
    limit = limit_seconds(shape, [([0] * 100, 11)], {"gflops": 100, "gb_per_s": 10})
    assert limit == pytest.approx(100 * 2 / 100 + 10 * 2 / 10)


@pytest.mark.parametrize(("name", "billions"), [("qwen3-0.6b", 0.596), ("llama-3.1-8b", 8.03)])
def test_shapes_have_their_models_sizes(tmp_path, name, billions):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[name]))
    shape = model_shape(Contestant("", str(tmp_path), ""))
    assert shape.num_parameters / 1e9 == pytest.approx(billions, abs=0.001)


def test_the_gpus_ceilings_can_be_measured_on_any_device():
    assert all(value > 0 for value in gpu_ceilings("cpu", side=32).values())


def test_a_race_reports_json(tmp_path):
    model = checkpoints.save(tmp_path, vocab_size=10_100)
    args = [
        "prefix",
        "scheduler",
        "--peer=transformers",
        "--speculate=ngram",
        "--repeats=1",
        "--json",
        f"--model={model}",
    ]
    args.append('--options={"load_format": "dummy"}')
    report = json.loads(subprocess.check_output([sys.executable, bench.__file__, *args]))
    engines = [row["engine"] for row in report["races"]]
    assert engines == ["nanoserve, speculating", "nanoserve", "transformers"]
    assert all(row["share_of_limit"] > 0 and row["peak_mb"] > 0 for row in report["races"])
    assert report["races"][1]["gap_p99_ms"] >= report["races"][1]["gap_p50_ms"] > 0
    assert len(report["costs"]) == 2


def test_the_serving_workload_mixes_short_chats_with_long_prompts():
    lengths = sorted(len(prompt) for prompt, _ in make_work("serving"))
    assert len(lengths) == 32 and lengths[27] <= 100 and lengths[28:] == [1024] * 4


def test_the_servers_client_times_streams_and_notices_a_short_one(make_engine):
    with serve(make_engine(max_model_len=64), api_key=None) as served:
        figures = send_all(served.port, [([1, 2, 3], 8), ([4] * 40, 4)], rate=1000)
        assert served.metric("generated_tokens_total") == 12
        assert figures["first_token_p99_ms"] >= figures["first_token_ms"] > 0
        assert figures["gap_p99_ms"] >= figures["gap_p50_ms"] > 0
        with pytest.raises(SystemExit, match="did not generate 100 tokens"):
            send_all(served.port, [([1], 100)])
