import base64
import json
import pickle

from nanoserve import RequestOutput, SamplingParams
from nanoserve.outputs import Stats
from tests.release import RECORDED, cases, checkpoint, recorded


def unpickled(name):
    return pickle.loads(base64.b64decode(recorded("pickles.json")[name]))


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


def test_pickled_sampling_params_load():
    assert unpickled("SamplingParams") == SamplingParams(**cases.PICKLED)


def test_pickled_stats_gain_the_newer_counts():
    stats = Stats(steps=3)
    del stats.failed_requests
    assert pickle.loads(pickle.dumps(stats)) == Stats(steps=3)


def test_a_pickled_output_loads():
    output = unpickled("RequestOutput")
    assert isinstance(output, RequestOutput)
    assert cases.answer(output) == recorded("answers.json")["two completions"]
    assert output.prompt_token_ids == cases.PROMPT
    assert output.text.split() == [checkpoint.WORDS[token] for token in output.token_ids]
    assert (output.finished, output.finish_reason, output.num_cached_tokens) == (True, "length", 0)
    assert [completion.index for completion in output.outputs] == [0, 1]
    assert 0 < output.metrics.time_to_first_token < output.metrics.total_time
    assert output.metrics.preemptions == 0 < output.metrics.kv_bytes_final
    assert output == pickle.loads(pickle.dumps(output))  # no field is left unset
