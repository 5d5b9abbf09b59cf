import json
import logging
import shutil

import pytest

from nanoserve import SamplingParams
from tests.release import RECORDED, cases, checkpoint, recorded


def test_a_batch_that_the_release_left_half_done_resumes(tmp_path):
    model, target = checkpoint.save(tmp_path / "model"), tmp_path / "out.jsonl"
    half = (RECORDED / "out.jsonl").read_bytes()
    target.write_bytes(half)
    note = recorded("out.jsonl.resume") | {"model": str(model.resolve())}
    (tmp_path / "out.jsonl.resume").write_text(json.dumps(note), "utf-8")
    assert note["version"] == 1
    assert cases.run_batch(model, target) == recorded("batch.json")
    finished, _, torn = half.rpartition(b"\n")
    assert finished and torn
    assert target.read_bytes().startswith(finished)


def test_a_kv_folder_of_version_1_opens_and_takes_new_blocks(tmp_path, caplog):
    """Its blocks may be misses, since their namespace covers the source that computed them."""
    folder = shutil.copytree(RECORDED / "kv", tmp_path / "kv")
    (folder / "nanoserve-kv").chmod(0o700)  # as it was written; git does not keep that
    old_blocks = {path: path.read_bytes() for path in folder.rglob("*.safetensors")}
    assert old_blocks and all(b"nanoserve-kv-1" in block for block in old_blocks.values())
    model = checkpoint.save(tmp_path / "model")
    expected = recorded("answers.json")["greedy"]
    for _ in range(2):
        with cases.start(model, kv_cache_dir=folder) as engine:
            params = SamplingParams(**cases.GREEDY)
            (output,) = engine.generate(cases.PROMPT, params, use_tqdm=False)
            disk_hit_tokens = engine.stats.disk_hit_tokens
        answer = cases.answer(output)
        assert answer["token_ids"] == expected["token_ids"]
        assert answer["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-4)
    assert disk_hit_tokens == 44  # the prompt's whole blocks, on the second start
    assert all(path.read_bytes() == block for path, block in old_blocks.items())
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []
