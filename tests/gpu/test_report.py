"""The report of `python -m tests.gpu`, with small programs in place of its commands."""

import os
import subprocess
import sys

import psutil
import pytest
import torch

import bench
from nanoserve.config import EngineConfig
from tests.gpu import __main__ as report
from tests.gpu import stages

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the GPU path needs Linux")


def program(title, code, seconds=20):
    return stages.Command(title, [["-c", code]], seconds)


def written(tmp_path, *commands):
    path = tmp_path / "report.md"
    return report.write_report([commands], path, {}), path.read_text("utf-8")


def test_it_has_the_versions_and_the_end_of_each_output(tmp_path):
    code = "import os; print(*range(200), sep='\\n'); print('offline', os.getenv('HF_HUB_OFFLINE'))"
    passed, text = written(tmp_path, program("counting", code))
    assert passed and "| counting | passed |" in text
    assert f"- torch: {torch.__version__.partition('+')[0]}" in text and "- Commit: " in text
    assert text.endswith("    199\n    offline 1\n") and "    10\n" not in text


def test_a_failure_is_reported_and_the_rest_still_runs(tmp_path):
    passed, text = written(tmp_path, program("a", "1 / 0"), program("b", "pass"))
    assert not passed and "ZeroDivisionError" in text
    assert "| a | failed with exit code 1 |" in text and "| b | passed |" in text


def test_a_command_that_hangs_is_ended_with_its_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "GRACE_SECONDS", 0.1)
    code = "import os, signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    code += "(worker := os.fork()) and print(worker); time.sleep(60)"
    passed, text = written(tmp_path, program("hanging", code, seconds=2))
    assert not passed and "| hanging | timed out |" in text
    workers = [p for p in psutil.process_iter() if p.pid == int(text.split()[-1])]
    alive = psutil.wait_procs(workers, timeout=1)[1]
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)


def test_a_command_gets_the_time_that_earlier_ones_left(tmp_path):
    slow = program("slow", "import time; time.sleep(0.3)", seconds=0.01)
    assert written(tmp_path, program("quick", "pass"), slow)[0]


def test_ctrl_c_leaves_a_report(tmp_path):
    code = f"import os, time; time.sleep(0.5); os.kill({os.getpid()}, 2); time.sleep(60)"
    passed, text = written(tmp_path, program("a", code), program("b", "pass"))
    assert not passed and "| a | interrupted |" in text and "| b | not run |" in text


def test_the_processes_of_a_command_run_at_once_and_any_of_them_can_fail_it(tmp_path):
    flag = tmp_path / "flag"
    waits = f"import os\nwhile not os.path.exists({str(flag)!r}): pass\nprint('seen')"
    fails = f"open({str(flag)!r}, 'w'); raise SystemExit(3)"
    passed, text = written(tmp_path, stages.Command("both", [["-c", waits], ["-c", fails]], 20))
    assert not passed and "| both | failed with exit code 3 |" in text and "    seen\n" in text


def test_what_does_not_fit_the_card_is_left_out_and_named(tmp_path):
    commands = stages.workloads(stages.Machine(gigabytes=16, cores=2, flashinfer=False))
    left_out = [command for command in commands if command.left_out]
    passed, text = written(tmp_path, *left_out)
    assert passed and len(left_out) == 2
    assert "llama-3.1-8b | left out, as it needs 22 GB" in text and "flashinfer is missing" in text


def test_the_real_commands_are_valid_and_each_stage_fits_in_eight_minutes(monkeypatch):
    machine = stages.Machine(gigabytes=85, cores=16, flashinfer=True)
    for stage in stages.STAGES.values():
        assert sum(c.seconds + report.GRACE_SECONDS for c in stage(machine)) < 470
    configs = []
    for command in stages.workloads(machine):
        monkeypatch.setattr(sys, "argv", command.processes[0])
        configs.append(EngineConfig(**bench.parse_arguments().options))
    assert any(config.batch_invariant for config in configs)
    (tests,) = stages.tests(machine)
    assert len(tests.processes) == 8
    # The second reaches the GPU only through another file's fixture.
    assert {"tests/gpu/test_kernels.py", "tests/policies/test_pages.py"} < set(tests.processes[0])
    assert not any("test_compile" in name or "server" in name for name in tests.processes[0])


def test_a_dry_run_passes_without_the_optional_packages(tmp_path):
    command = [sys.executable, "-m", "tests.gpu", "--dry-run", tmp_path / "report.md"]
    done = subprocess.run(command, cwd=stages.ROOT, capture_output=True, text=True)
    text = done.stdout
    assert done.returncode == 0, text + done.stderr
    assert text.count("| passed |") == 8 and text.count("of limit") == 4
    assert "After sleeping: mean error" in text and "share of them in all kernels" in text
    assert "PyTorch's flash attention" in text and "cuBLAS" in text
    assert "4 passed" in text and "3 passed" in text
    left_out = [line for line in text.splitlines() if "is missing" in line and "SKIP" in line]
    assert not any("tests/gpu/" in line or "test_products" in line for line in left_out)


def test_the_tuning_command_prints_a_row_of_the_table():
    from nanoserve.backends.gpu.tiles import Tile, Tiles

    command = [sys.executable, "bench.py", "tiles", "--shape", "qwen3-0.6b", "--dry-run"]
    with report.dry_run_environment() as environment:
        env = os.environ | environment
        text = subprocess.check_output(command, cwd=stages.ROOT, env=env, text=True)
    fields = " ".join(line.rpartition(",")[0] + "," for line in text.splitlines() if "=" in line)
    assert isinstance(
        eval(f"Tiles({fields})", {"Tile": Tile, "Tiles": Tiles}).decode_attention, Tile
    )
