"""Writes `recorded/`. Run it only with the release's package, and with Ray installed.

A second run changes nothing but the ids and times in the batch output and the pickles.
"""

import base64
import json
import pickle
import tempfile
from pathlib import Path

import pytest

from nanoserve import SamplingParams
from tests.release import RECORDED, cases, checkpoint, surface

JITTER = 1e-5  # a hundred times float32's rounding


def rows(entries, depth):
    """JSON with a line for each entry at that depth."""
    if depth == 0:
        return json.dumps(entries)
    lines = (f"{json.dumps(name)}: {rows(entry, depth - 1)}" for name, entry in entries.items())
    return "{\n" + ",\n".join(lines) + "\n}"


def write(name, entries, depth=1):
    (RECORDED / name).write_text(rows(entries, depth) + "\n", "utf-8")


def steady_answer(folder, name):
    """It is refused if a token, or a policy's choice, is near a tie."""
    case = cases.CASES[name]
    answer = cases.answer(cases.run(folder, **case))
    for jitter in (JITTER, -JITTER):
        shaken = cases.answer(cases.run(folder, **case, jitter=jitter))
        slack = 0.05 if "quantization" in case else 2e-3  # some weights then round the other way
        assert shaken["token_ids"] == answer["token_ids"], name
        assert shaken["logprobs"] == pytest.approx(answer["logprobs"], abs=slack), name
    return answer


def record_batch(folder):
    model, target = checkpoint.save(folder / "model"), folder / "out.jsonl"
    answers = cases.run_batch(model, target)
    shaken = checkpoint.save(folder / "shaken", jitter=JITTER)
    assert cases.run_batch(shaken, folder / "shaken.jsonl") == answers
    write("batch.json", dict(sorted(answers.items())))
    text = target.read_text("utf-8").replace(str(model.resolve()), "MODEL")
    lines = text.splitlines(keepends=True)
    (RECORDED / "out.jsonl").write_text(lines[1] + lines[3] + lines[4][:60], "utf-8")
    note = Path(f"{target}.resume").read_text("utf-8").replace(str(model.resolve()), "MODEL")
    (RECORDED / "out.jsonl.resume").write_text(note, "utf-8")


def record(folder):
    write("surface.json", {part: surface.describe(part, folder) for part in surface.PARTS}, 2)
    write("answers.json", {name: steady_answer(folder, name) for name in cases.CASES})
    record_batch(folder.resolve())
    objects = {
        "SamplingParams": SamplingParams(**cases.PICKLED),
        "RequestOutput": cases.run(folder, **cases.CASES["two completions"]),
    }
    # The default protocol, since a SamplingParams cannot be pickled as text.
    pickles = {name: base64.b64encode(pickle.dumps(x, 4)).decode() for name, x in objects.items()}
    write("pickles.json", pickles)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        record(Path(temporary))
