"""Writes `recorded/`. Run it in a copy of commit 2582316 that has this folder, with Ray installed.

It leaves `out.jsonl` and `out.jsonl.resume` alone. Commit 3d19741 wrote those, as the first to use
version 1 of their format, and they are a run of `cases.BATCH` that was killed in its third result.
"""

import json
import shutil
import tempfile
from pathlib import Path

import pytest

from nanoserve import Engine
from tests.release import RECORDED, cases, checkpoint, documented, surface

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
    answers = cases.run_batch(checkpoint.save(folder / "model"), folder / "out.jsonl")
    shaken = checkpoint.save(folder / "shaken", jitter=JITTER)
    assert cases.run_batch(shaken, folder / "shaken.jsonl") == answers
    write("batch.json", dict(sorted(answers.items())))


def record_surface(folder):
    options = [name for name, *_ in surface.parameters(Engine)]
    parts = {}
    for part in surface.PARTS:
        parts[part] = documented.shown(part, surface.describe(part, folder), options)
    write("surface.json", parts, 2)


def record_kv_folder(folder):
    cases.run(folder / "model", kv_cache_dir=folder / "kv")
    shutil.rmtree(RECORDED / "kv", ignore_errors=True)
    shutil.copytree(folder / "kv", RECORDED / "kv")


def record(folder):
    record_surface(folder)
    write("answers.json", {name: steady_answer(folder, name) for name in cases.CASES})
    record_batch(folder.resolve())
    record_kv_folder(folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        record(Path(temporary))
