import runpy
import sys
from pathlib import Path

import pytest

from tests.checkpoints import REAL

EXAMPLES = Path(__file__).parents[1] / "examples"
TESTED_ELSEWHERE = {"compare_policies.py", "fading_hitters.py", "mean_pages.py", "ray_batch.py"}
TESTED_ELSEWHERE |= {"answer_from_help.py"}
EXPECTED = {
    "batch.py": "'def is_prime(n):' -> ",
    "dilated.py": "dilated: ",
    "one_step.py": "Chunk(request 0, positions 0..6, samples)",
    "reinforce.py": "logprob gap: mean 0.00",
    "stream_chat.py": "\n",
    "tool_loop.py": 'get_price({"fruit": "',
    "watch_the_scheduler.py": "preempted: no block is free",
}


@pytest.mark.parametrize(
    "path",
    sorted(path for path in EXAMPLES.glob("*.py") if path.name not in TESTED_ELSEWHERE),
    ids=lambda path: path.name,
)
def test_an_example_runs(path, tiny, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [path.name, str(tiny)])
    runpy.run_path(str(path), run_name="__main__")
    printed = capsys.readouterr().out
    assert EXPECTED[path.name] in printed and len(printed) > 20


@pytest.mark.hub
def test_the_help_topics_answer_a_question():
    example = runpy.run_path(str(EXAMPLES / "answer_from_help.py"))
    example["answer"].__globals__["WRITER"] = REAL  # which other tests download anyway
    question = "What does the nonlocal statement do?"
    texts = [example["topics"][name] for name in ("assert", "while", "nonlocal", "del", "global")]
    passages = [passage for text in texts for passage in example["split"](text)]
    best = example["rerank"](question, example["retrieve"](question, passages, 4), 1)
    assert best[0].startswith('The "nonlocal" statement')
    assert "nonlocal" in example["answer"](question, best)
