"""Workers start from anywhere, and end when they should."""

import gc
import json
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from nanoserve.policies import Quest
from tests.helpers import assert_idle, greedy, run, worker_of
from tests.server.serving import SHORT, TEXT, held_up, serve, wait_for

pytestmark = pytest.mark.processes

SCRIPT = """
import sys
from nanoserve import Engine, SamplingParams
engine = Engine(sys.argv[1], device="cpu", backend="reference", tensor_parallel_size=2)
params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
print(engine.generate([1, 2, 3], params, use_tqdm=False)[0].token_ids, flush=True)
"""


def workers(parent=None):
    children = psutil.Process(parent).children()
    return [
        child for child in children if "nanoserve.features.parallel" in " ".join(child.cmdline())
    ]


def has_ended(process, seconds=20):
    deadline = time.monotonic() + seconds
    try:
        while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.05)
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def expected(make_engine):
    return run(make_engine(kv_cache_dtype="auto"), [1, 2, 3], greedy())[0].token_ids


def test_a_script_needs_no_main_guard_and_its_worker_ends_even_after_sigkill(
    tiny, tmp_path, expected
):
    (script := tmp_path / "script.py").write_text(SCRIPT + "sys.stdin.read()")
    pipe = subprocess.PIPE
    (here := tmp_path / "elsewhere").mkdir()
    (here / "psutil.py").write_text("raise SystemExit('imported from the current folder')")
    with subprocess.Popen(
        [sys.executable, script, tiny], stdin=pipe, stdout=pipe, cwd=here
    ) as parent:
        assert json.loads(parent.stdout.readline()) == expected
        (worker,) = workers(parent.pid)
        sockets = psutil.Process(parent.pid).net_connections() + worker.net_connections()
        assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets} == {"127.0.0.1"}
        parent.kill()
        assert has_ended(worker)


@pytest.mark.exhaustive
def test_two_nodes_under_torchrun(tiny, tmp_path, expected):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    env = os.environ | {
        "GLOO_SOCKET_IFNAME": next(n for n in psutil.net_if_addrs() if n.startswith("lo"))
    }
    nodes = [
        subprocess.Popen(
            [*torchrun, f"--node-rank={node}", script, tiny], stdout=subprocess.PIPE, env=env
        )
        for node in range(2)
    ]
    try:
        first, second = (node.communicate(timeout=300)[0] for node in nodes)
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0]
    assert (json.loads(first), second) == (expected, b"")


@pytest.mark.parametrize(
    ("number", "message"),
    [(signal.SIGKILL, "rank 1 ended with status -9"), (signal.SIGSTOP, "no answer for 1 seconds")],
    ids=["dead", "stuck"],
)
def test_a_lost_rank_becomes_an_error(make_engine, monkeypatch, number, message):
    monkeypatch.setattr("nanoserve.features.parallel.ranks.STEP_SECONDS", 1)
    engine = make_engine(tensor_parallel_size=2, backend="reference")
    (worker,) = workers()
    worker.send_signal(number)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"{message}.*make a new Engine"):
            run(engine, [1], greedy())
    assert_idle(engine)
    assert not worker.is_running()


def test_health_fails_when_a_rank_of_an_idle_server_dies(make_engine, caplog):
    engine = make_engine(tensor_parallel_size=2, backend="reference")
    (worker,) = workers()
    with serve(engine) as served:
        with held_up(engine.session, "check_health") as checks:
            wait_for(lambda: checks)
        assert served.ask(TEXT, SHORT)[0] == served.ask("/health")[0] == 200  # asking does no harm
        worker.kill()
        wait_for(lambda: served.ask("/health")[0] == 503)
        assert served.ask(TEXT, SHORT)[0] == 503
    assert "rank 1 ended with status -9" in caplog.text and served.ended_well is False


def test_ctrl_c_waits_for_the_step_and_a_dropped_engine_ends_its_worker(make_engine, expected):
    engine = make_engine(tensor_parallel_size=2, kv_cache_dtype="auto")
    own, (worker,) = worker_of(engine), workers()
    forward, own.forward = own.forward, lambda b: signal.raise_signal(signal.SIGINT) or forward(b)
    with pytest.raises(KeyboardInterrupt):
        run(engine, [1, 2, 3], greedy())
    own.forward = forward
    assert run(engine, [1, 2, 3], greedy())[0].token_ids == expected
    del engine
    gc.collect()
    assert not worker.is_running()


class FailsInAWorker(Quest):
    def __setstate__(self, state):
        raise OSError("no such luck")


def test_a_workers_error_at_the_start_reaches_the_caller(make_engine):
    with pytest.raises(RuntimeError, match="rank 1 failed with OSError: no such luck"):
        make_engine(tensor_parallel_size=2, kv_policy=FailsInAWorker(page=4))
    assert not workers()


class AllHeads(Quest):
    def select(self, view):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (3, {}, "does not divide the model's 4 heads, 2 KV heads .* use 1 or 2 or 4"),
        (2, {"kv_policy": "blend"}, "blend may choose by all heads"),
        (2, {"kv_policy": AllHeads(page=4)}, "by_kv_head"),
        (4, {"kv_policy": "snapkv"}, "lower tensor_parallel_size"),
        (
            2,
            {"kv_policy": type("Mine", (Quest,), {"__module__": "__main__"})(page=4)},
            "must import Mine",
        ),
    ],
)
def test_what_cannot_be_shared_is_refused_before_any_worker_starts(
    make_engine, monkeypatch, size, options, message
):
    monkeypatch.delattr(subprocess, "Popen")
    with pytest.raises(ValueError, match=message):
        make_engine(tensor_parallel_size=size, **options)
