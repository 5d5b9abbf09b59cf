"""The benchmark runs, and reports what it should. These tests do not judge its timings."""

import ast
import json
import pkgutil
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest

import bench
import nanoserve
from bench import SHAPES, Contestant, make_work
from benchmarks import costs, decode, extras, llama_cpp, peers, training
from benchmarks.limit import gpu_ceilings, limit_seconds, model_shape
from benchmarks.serving import send_all
from tests import checkpoints
from tests.server.serving import serve

QUICK = ["--repeats=1", '--options={"device": "cpu", "num_threads": 1, "load_format": "dummy"}']


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A tiny model with a chat template, and a vocabulary that holds the workloads' token ids."""
    folder = checkpoints.save(tmp_path_factory.mktemp("model"), vocab_size=10_100)
    checkpoints.save_byte_tokenizer(folder)
    return folder


@pytest.fixture
def run_alone(tmp_path):
    """Runs a copy of bench.py in a folder that holds nothing else."""
    folder = tmp_path / "alone"
    folder.mkdir()
    shutil.copy(bench.__file__, folder)

    def run(*args):
        command = [sys.executable, "bench.py", *args]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True)

    return run


def test_workloads_have_their_stated_sizes():
    sizes = {"throughput": (32, 3960, 4509), "latency": (1, 32, 128), "prefix": (32, 32 * 608, 512)}
    sizes |= {"long": (1, 4096, 64), "full": (256, 142_827, 133_966)}
    for name, expected in sizes.items():
        work = make_work(name, turn=1)
        assert (len(work), sum(len(p) for p, _ in work), sum(n for _, n in work)) == expected
        assert work != make_work(name)


def test_the_limit_is_arithmetic_for_a_prompt_and_traffic_for_one_decode():
    shape = SimpleNamespace(
        vocab_size=0, hidden_size=0, active_parameters=10**9, tied_head=True, layers=[]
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


@pytest.mark.processes
@pytest.mark.exhaustive
def test_a_race_reports_json(model):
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
    assert [set(row) for row in report["costs"]] == [{"cost", "measured", "target", "met"}] * 2


def test_a_decode_step_is_split_into_python_and_attention(model, monkeypatch):
    monkeypatch.setattr(decode, "LONG", 1000)
    monkeypatch.setattr(decode, "measure_machine", lambda *_: {"gb_per_s": 4})
    python, rate, share = decode.decode_costs(
        Contestant("nanoserve", str(model), "", {"load_format": "dummy", "num_threads": 1}), 1
    )
    assert python["measured"] > 0 and share["measured"] == rate["measured"] / 4


def test_adapters_and_updates_are_measured(model):
    who = Contestant("nanoserve", str(model), "", {"num_threads": 1})
    rows = training.lora_costs(who, 1) + training.update_costs(who, 1)
    assert [row["measured"] > 0 for row in rows] == [True, True]


@pytest.mark.processes
def test_a_copy_of_the_file_alone_prints_a_race_without_the_limit(run_alone, model):
    done = run_alone("latency", "--int8", f"--model={model}", *QUICK)
    assert done.returncode == 0, done.stderr
    titles, plain, int8 = done.stdout.splitlines()[2:]
    assert "out tok/s" in titles and "of limit" not in titles
    assert plain.startswith("latency   nanoserve ") and "nanoserve, int8" in int8


@pytest.mark.processes
@pytest.mark.exhaustive
def test_a_copy_of_the_file_alone_runs_a_chat_workload(run_alone, model):
    done = run_alone("natural", "--json", f"--model={model}", *QUICK)
    assert done.returncode == 0, done.stderr
    default, without = json.loads(done.stdout)["races"]
    assert default["tokens_per_s"] * default["seconds"] == pytest.approx(12 * 90)
    assert default["acceptance"] > 0 and without["acceptance"] is None


@pytest.mark.parametrize("argument", [*bench.EXTRAS, "--peer=openvino", "--chart=race.png"])
def test_a_copy_of_the_file_alone_asks_for_a_checkout_before_any_work(run_alone, argument):
    done = run_alone("latency", argument)
    assert done.returncode == 2 and "Running" not in done.stderr
    assert f"{argument.partition('=')[0]} needs a checkout" in done.stderr


def test_the_file_imports_only_public_names_from_nanoserve():
    nodes = ast.walk(ast.parse(Path(bench.__file__).read_text("utf-8")))
    lines = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    lines = [line for line in lines if "nanoserve" in line]
    assert lines and all(line.startswith("from nanoserve import ") for line in lines)
    names = {name.rstrip(",") for line in lines for name in line.split()[3:]}
    assert names <= set(nanoserve.__all__)


def test_the_file_imports_nothing_from_the_folder_that_builds_on_it():
    nodes = ast.walk(ast.parse(Path(bench.__file__).read_text("utf-8")))
    lines = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert lines and [line for line in lines if "benchmarks" in line] == []


def test_a_worker_starts_in_an_environment_with_no_packages():
    who = json.dumps({"engine": "nanoserve", "model": "any", "label": "any"})
    command = [sys.executable, "-S", bench.__file__, "--worker", who]  # -S hides site-packages
    call = json.dumps(["benchmarks.contestants:bytes_in"])
    done = subprocess.run(command, input=call, capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, "0"), done.stderr


def test_every_peer_names_a_function_that_starts_it(monkeypatch, model):
    monkeypatch.setattr(peers, "PEER_HOME", model)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: None)  # the export to OpenVINO
    monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: "float32")
    monkeypatch.setattr(llama_cpp, "tool", Path)
    gguf = SimpleNamespace(quantization="gguf", path=model)
    monkeypatch.setattr("benchmarks.limit.checkpoint_of", lambda _: gguf)
    ours = Contestant("nanoserve", str(model), "nanoserve")
    chosen = peers.peer_contestants(ours, "latency", bench.PEERS, sys.executable)
    starters = {pkgutil.resolve_name(who.engine).__name__ for who in chosen}
    assert starters == {"start_transformers", "start_openvino", "start_server"}


def test_a_server_is_named_by_its_path_and_gets_its_own_flags(monkeypatch, model):
    gguf = SimpleNamespace(quantization="gguf", path=model)
    monkeypatch.setattr("benchmarks.limit.checkpoint_of", lambda _: gguf)
    ours = Contestant("nanoserve", str(model), "nanoserve", {"num_threads": 3})
    (who,) = peers.peer_contestants(ours, "latency", ["'/my builds/server' -rtr"], None)
    flags = ["-t", "3", "-np", "1", "-c", "8192", "-rtr"]
    assert (who.label, who.options["command"]) == ("server -rtr", ["/my builds/server", *flags])


def test_random_ids_run_without_drafts_and_thread_counts_can_be_raced(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["bench.py", "--threads=1,4"])
    ours = Contestant("nanoserve", "any", "nanoserve")
    chosen = bench.choose_contestants(ours, "latency", bench.parse_arguments())
    assert [who.options.get("num_threads") for who in chosen] == [None, 1, 4]
    assert {who.options["speculative_model"] for who in chosen} == {"none"}


def test_each_turn_of_the_agent_continues_the_one_before():
    turns = bench.CHATS["agent"]
    assert len(turns) > 3
    assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(turns))


def test_every_extra_name_has_a_measurement():
    assert set(bench.EXTRAS) == {"serving", "embed", *extras.COSTS}


def test_a_printed_cost_has_only_its_name_and_figure(capsys):
    extras.print_tables({"serving": [], "costs": [costs.ratio("gain", 2, 3)]})
    assert capsys.readouterr().out.split() == ["cost", "measured", "gain", "2.000"]


@pytest.mark.processes
@pytest.mark.exhaustive
def test_the_baseline_runs_the_package_of_the_other_checkout(tmp_path, model):
    # This stand-in package uses the real one's modules, and prints a line when it is imported.
    package = tmp_path / "nanoserve"
    package.mkdir()
    (package / "__init__.py").write_text(
        f"__path__ = {list(nanoserve.__path__)!r}\n"
        + Path(nanoserve.__file__).read_text("utf-8")
        + "\nprint('the other checkout was imported')\n",
        "utf-8",
    )
    command = [sys.executable, bench.__file__, "latency", "--json", f"--model={model}", *QUICK]
    done = subprocess.run([*command, "--baseline=."], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("the other checkout was imported") == 1
    ours, baseline = json.loads(done.stdout)["races"]
    assert (ours["engine"], baseline["engine"]) == ("nanoserve", "baseline")
    assert baseline["our_speedup"] == pytest.approx(baseline["seconds"] / ours["seconds"])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--baseline=."], "is not a checkout"),
        (["--peer=/no/such/server"], "invalid choice"),
        (["--threads=2,0"], "not a list of thread counts"),
        (["soak", f"--baseline={bench.SCRIPT.parent}"], "applies only to the workloads"),
        (["copy", "--shape=qwen3-0.6b"], "need a model with a tokenizer"),
    ],
)
def test_arguments_that_cannot_work_are_refused(tmp_path, args, message):
    command = [sys.executable, bench.__file__, *args]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and message in done.stderr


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
