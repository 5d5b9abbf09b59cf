"""The report of `python -m tests.gpu`, with small programs in place of its commands."""

import os
import sys

import psutil
import pytest
import torch

import bench
from nanoserve.config import EngineConfig
from tests.gpu import __main__ as report

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the GPU path needs Linux")


def program(title, code, seconds=20):
    return report.Command(title, ["-c", code], seconds)


def written(tmp_path, *commands):
    path = tmp_path / "report.md"
    return report.write_report(commands, path), path.read_text("utf-8")


def test_it_has_the_versions_and_the_end_of_each_output(tmp_path):
    code = "import os; print(*range(100), sep='\\n'); print('offline', os.getenv('HF_HUB_OFFLINE'))"
    passed, text = written(tmp_path, program("counting", code))
    assert passed and "| counting | passed |" in text
    assert f"- torch: {torch.__version__.partition('+')[0]}" in text and "- Commit: " in text
    assert text.endswith("    99\n    offline 1\n") and "    10\n" not in text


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


@pytest.mark.parametrize("flashinfer", [False, True])
def test_the_real_commands_are_valid_and_fit_in_ten_minutes(monkeypatch, flashinfer):
    *benchmarks, tests = commands = report.commands(flashinfer)
    assert tests.seconds > 200 and sum(c.seconds + report.GRACE_SECONDS for c in commands) < 570
    # The second reaches the GPU only through another file's fixture.
    assert {"tests/gpu/test_kernels.py", "tests/policies/test_pages.py"} < set(tests.arguments)
    assert "tests/gpu/test_compile.py" not in tests.arguments
    configs = []
    for command in benchmarks:
        monkeypatch.setattr(sys, "argv", command.arguments)
        configs.append(EngineConfig(**bench.parse_arguments().options))
    assert any(config.batch_invariant for config in configs)
    assert any(config.backend == "flashinfer" for config in configs) == flashinfer
