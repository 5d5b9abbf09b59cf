import os
import subprocess
import sys
from pathlib import Path

FILES = ["test_scheduler_properties.py", "test_block_manager_properties.py"]
PYTEST_WITHOUT_TORCH = """
import sys

sys.modules["torch"] = None  # any import of it now fails
import pytest

sys.exit(pytest.main(sys.argv[1:]))
"""


def test_the_property_tests_run_where_torch_cannot_be_imported():
    """A few histories are enough here, though too few for the tests that count situations."""
    paths = [str(Path(__file__).with_name(name)) for name in FILES]
    result = subprocess.run(
        [sys.executable, "-c", PYTEST_WITHOUT_TORCH, *paths, "-n", "0", "-k", "test_property"],
        env=os.environ | {"HISTORIES": "10"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
