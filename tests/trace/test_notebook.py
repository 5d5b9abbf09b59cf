"""examples/watch_in_a_notebook.ipynb, run by a real kernel and shown in Chromium."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]
NOTEBOOK = ROOT / "examples" / "watch_in_a_notebook.ipynb"


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def test_the_notebook_is_stored_without_outputs():
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    assert cells and not any(cell.outputs or cell.execution_count for cell in cells)


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    """The HTML that the notebook's cells give, on a machine with no models and no network."""
    folder = tmp_path_factory.mktemp("notebook")
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("PYTHONPATH", str(ROOT))
        # With no settings of the user's, the kernel is the Python that runs this test.
        for name in ("HF_HOME", "IPYTHONDIR", "JUPYTER_DATA_DIR"):
            patch.setenv(name, str(folder / name))
        NotebookClient(notebook, startup_timeout=600).execute(cwd=str(folder))
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    return [each.data["text/html"] for each in outputs if each.output_type == "execute_result"]


@pytest.mark.processes
def test_the_notebook_shows_a_report_and_a_working_page_that_cannot_reach_it(shown, tab):
    report, page = shown
    tab.set_content(f"<!doctype html>{report}{page}")
    assert tab.inner_text("p").startswith("Step 1 spent 8 of its budget of 8 tokens")
    assert "positions 0..6, reads its prompt" in tab.inner_text("table")

    _, frame = tab.frames
    frame.click("#jumps button:has-text('preempted')")
    assert frame.inner_text("#story div").split()[:3] == ["request", "1", "preempted"]
    before = frame.inner_text("#position")
    tab.keyboard.press("ArrowRight")
    assert frame.inner_text("#position") != before
    assert frame.evaluate("window.origin") == "null"
    assert tab.evaluate("document.querySelector('iframe').contentDocument") is None
