"""`nanoserve batch`: results, bad lines, files as people save them, and resuming."""

import gzip
import json

import pytest
from filelock import FileLock

import nanoserve
from nanoserve import SamplingParams, cli
from nanoserve.server import batch_input
from nanoserve.server.batch_output import describe_origin
from nanoserve.session.session import Session
from tests.checkpoints import CURSED, spoil
from tests.helpers import run
from tests.models.test_nothing_passed_over import with_a_stale_shard
from tests.server.serving import HELLO

SEEDED = {"max_tokens": 6, "seed": 1}
TEXT, CHAT = {"prompt": "é\u2028", **SEEDED}, {"messages": HELLO, **SEEDED}


def jsonl(*lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def command(tiny, oracle, tmp_path, target, monkeypatch, capsys):
    """Runs on an engine that is already built; `real` builds one from the flags."""
    source, engine_class = tmp_path / "in.jsonl", nanoserve.Engine
    monkeypatch.setattr(oracle, "close", lambda: None)

    def call(data, *flags, real=False):
        monkeypatch.setattr(nanoserve, "Engine", engine_class if real else lambda *_, **__: oracle)
        source.write_bytes(data)
        status = cli.main(["batch", str(source), "-o", str(target), "-m", str(tiny), *flags])
        return status, capsys.readouterr().err

    return call


def results(path):
    """By custom_id, the first choice's text or the error."""
    records = [json.loads(line) for line in path.read_bytes().splitlines()]
    found = {}
    for record in records:
        assert record.keys() == {"id", "custom_id", "response", "error"}
        if record["error"]:
            assert record["response"] is None and record["error"].keys() == {"code", "message"}
            found[record["custom_id"]] = record["error"]
        else:
            assert record["response"]["status_code"] == 200
            choice = record["response"]["body"]["choices"][0]
            found[record["custom_id"]] = choice.get("message", {}).get(
                "content", choice.get("text")
            )
    assert len(found) == len(records), "a result is doubled"
    return found


@pytest.fixture
def expected(oracle):
    params = SamplingParams(**SEEDED)
    return run(oracle, TEXT["prompt"], params)[0].text, oracle.chat(HELLO, params)[0].text


def test_openai_lines_and_plain_lines_equal_the_engine(command, target, expected, caplog):
    lines = [
        {"custom_id": "t", "method": "POST", "url": "/v1/completions", "body": TEXT},
        {"custom_id": "c", "url": "/v1/chat/completions", "body": {"model": "gpt-4o", **CHAT}},
        TEXT,
        {**CHAT, "prompt": None, "max_tokens": 6.0},  # as a data frame writes it
        {**TEXT, "custom_id": 77, "stream": True, "model": "gpt-4o"},
    ]
    status, log = command(jsonl(*lines), "--kv-cache-dtype=float32", real=True)
    text, chat = expected
    assert results(target) == {"t": text, "c": chat, "3": text, "4": chat, "77": text}
    assert status == 0 and "5/5" in log
    assert caplog.text.count("asks for the model 'gpt-4o'") == 1


def test_bad_lines_get_error_records_and_the_rest_go_on(command, target, expected, monkeypatch):
    monkeypatch.setattr(batch_input, "MAX_BODY", 200)
    bad = {
        b"{oops\n": "not valid JSON",
        b"[1]\n": "JSON object",
        b'{"prompt": "\xe9"}\n': "not UTF-8",
        b" " * 500 + jsonl(TEXT): "over the limit",
        jsonl({"text": "a"}): "prompt is required",
        jsonl({"prompt": [259]}): "259",
        jsonl({**TEXT, "custom_id": []}): "custom_id",
        jsonl({**CHAT, "tools": [{}]}): "tools",
        jsonl({"url": "/v1/moderations", "body": TEXT}): "url",
        jsonl({"body": TEXT, "temperature": 0}): "temperature",
    }
    assert command(b"".join(bad) + jsonl({"custom_id": "own", "prompt": ""}, TEXT))[0] == 0
    found = results(target)
    for number, cause in enumerate(bad.values(), 1):
        assert cause in found.pop(str(number))["message"]
    assert "empty" in found.pop("own")["message"] and found == {"12": expected[0]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_are_read_as_people_save_them(command, target, expected, encoding, newline):
    lines = [jsonl(TEXT).decode().strip(), "", " \t", jsonl(CHAT).decode().strip()]
    assert command(newline.join(lines).encode(encoding))[0] == 0
    assert results(target) == {"1": expected[0], "4": expected[1]}


def test_it_resumes_from_wherever_a_kill_cut_the_output(command, target):
    data = jsonl(*({"prompt": "same", "max_tokens": 12 - i} for i in range(6)), {})
    command(data)
    whole, answers = target.read_bytes(), results(target)
    assert len({str(answer)[:5] for answer in answers.values()}) == 7  # each has its own seed
    third = len(b"".join(whole.splitlines(keepends=True)[:3]))
    for cut in (0, 9, third - 1, third, third + 1, len(whole) - 1, len(whole)):
        target.write_bytes(whole[:cut])
        assert command(data)[0] == 0
        assert results(target) == answers
        assert target.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, cut) + 1])


def test_results_are_written_as_lines_are_read(command, target, monkeypatch):
    add, ahead = Session.submit, []

    def counting(*request):
        ahead.append(len(ahead) - len(results(target)))
        return add(*request)

    monkeypatch.setattr(Session, "submit", counting)
    command(jsonl(*[TEXT] * 30), "--max-num-seqs=2")
    assert len(ahead) == 30 and max(ahead) == 3


def test_it_refuses_to_mix_runs_and_changes_nothing(command, target):
    data, note = jsonl(TEXT, CHAT), target.with_name("out.jsonl.resume")
    command(data)
    stored = json.loads(note.read_text())
    assert stored.keys() == {"version", "input_sha256", "model", "options", "model_files"}
    assert stored["version"] == 1

    def refused(cause, *args):
        before = target.read_bytes()
        status, log = command(*args)
        named = ("--restart" in log) == (cause != "another batch")
        return status == 1 and cause in log and named and target.read_bytes() == before

    target.write_bytes(target.read_bytes()[:-5])
    assert refused("input_sha256", jsonl(CHAT, TEXT))
    assert refused("options", data, "--seed=5")
    assert refused("model", data, "--model=other")
    with FileLock(f"{target}.lock"):
        assert refused("another batch", data)
    target.write_bytes(b"notes\n" + target.read_bytes())
    assert refused("no result on line 1", data)
    note.write_text(json.dumps(stored | {"version": 2}))
    assert refused("version", data)
    note.unlink()
    assert refused("exists", data)


def choices(path):
    """By id, the texts of each result's choices."""
    records = map(json.loads, path.read_bytes().splitlines())
    return {r["id"]: [c["text"] for c in r["response"]["body"]["choices"]] for r in records}


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer_config.json"])
def test_it_is_not_resumed_by_another_model_in_the_same_folder(command, target, tiny_copy, name):
    data, flags = jsonl(TEXT, CHAT), ("-m", str(tiny_copy))
    assert command(data, *flags)[0] == 0
    whole = results(target)
    target.write_bytes(half := target.read_bytes().splitlines(keepends=True)[0])
    path = tiny_copy / name
    original = path.read_bytes()
    if name == "model.safetensors":
        spoil(tiny_copy, "model.norm.weight", 0, 2.0)
    else:
        path.write_text(json.dumps(json.loads(original) | {"chat_template": "{{ 1 }}"}))
    status, log = command(data, *flags)
    assert status == 1 and f"the model has changed, in {name}" in log
    assert target.read_bytes() == half
    path.write_bytes(original)  # it has a new date, and the old content
    assert command(data, *flags)[0] == 0 and results(target) == whole


def test_the_index_is_one_of_the_models_files(command, target, tiny_copy):
    with_a_stale_shard(tiny_copy, "z.safetensors")
    assert command(jsonl(TEXT), "-m", str(tiny_copy))[0] == 0
    files = json.loads(target.with_name("out.jsonl.resume").read_text())["model_files"]
    assert files.keys() > {"model.safetensors.index.json", "m.safetensors", "z.safetensors"}


def test_equal_prompts_in_a_line_sample_independently_and_alike_when_resumed(command, target):
    line = {"prompt": ["same"] * 6, "n": 2, "temperature": 1, "max_tokens": 16, "ignore_eos": True}
    data = jsonl(line, line)
    command(data)
    whole = choices(target)
    assert len({*whole["batch_req_1"], *whole["batch_req_2"]}) == 24
    for kept in target.read_bytes().splitlines(keepends=True):
        target.write_bytes(kept)
        assert command(data)[0] == 0 and choices(target) == whole


def test_prompts_that_finish_out_of_order_keep_their_places_and_their_seed(command, target, oracle):
    prompts, params = ["one", "two", "three", "one"], SamplingParams(**SEEDED, n=2)
    stop = run(oracle, "three", params)[0].token_ids[0]
    outputs = run(oracle, prompts, SamplingParams(**SEEDED, n=2, stop_token_ids=[stop]))
    assert len(outputs[2].token_ids) < len(outputs[0].token_ids)
    command(jsonl({"prompt": prompts, "n": 2, "echo": True, "stop_token_ids": [stop], **SEEDED}))
    texts = [out.prompt + completion.text for out in outputs for completion in out.outputs]
    assert choices(target) == {"batch_req_1": texts}


def test_a_bad_prompt_is_named_and_takes_its_line_with_it(command, target, oracle):
    command(jsonl({"prompt": [[1], [2], [259]]}))
    assert results(target)["1"]["message"].startswith("prompt 2: it has the id 259")
    assert not oracle.has_unfinished_requests()


def test_logits_that_are_not_finite_fail_only_their_line(command, target, tiny_copy, caplog):
    spoil(tiny_copy, "model.embed_tokens.weight", (CURSED, 0))
    fine = {"prompt": [1, 2], "logit_bias": {CURSED: -100}, **SEEDED}
    bad = [
        {"prompt": [1, CURSED], "echo": True, "logprobs": 1},
        {**fine, "prompt": [[1, 2], [CURSED]], "n": 2},  # only its second prompt fails
        {"prompt": [1, 2], "logit_bias": {CURSED: 100}},  # it fails after its first token
    ]
    flags = "-m", str(tiny_copy), "--kv-cache-dtype=float32"
    assert command(jsonl(fine, *bad, fine), *flags, real=True)[0] == 0
    found = results(target)
    assert isinstance(found["1"], str) and found["1"] == found["5"]
    for number in "234":
        assert found[number]["code"] == "server_error" and "non-finite" in found[number]["message"]
    assert caplog.messages[-1] == "The output has all 5 results; 3 of them are errors."


@pytest.mark.parametrize(
    ("first", "last"),
    [
        ({**TEXT, "custom_id": "a"}, {"custom_id": "a", "body": CHAT}),
        ({**TEXT, "custom_id": 7}, {**TEXT, "custom_id": "7"}),
        (TEXT, {**TEXT, "custom_id": "1"}),  # the first line's id is its number
        ({**TEXT, "custom_id": "4"}, "a bad line"),
    ],
)
def test_a_repeated_custom_id_is_warned_of_with_both_lines(command, target, caplog, first, last):
    data = jsonl(first, TEXT) + b"\n" + jsonl(last)
    for _ in ("a new run", "a resumed run, which has only the last result to make"):
        caplog.clear()
        assert command(data)[0] == 0
        assert caplog.text.count("same custom_id") == 1 and "Lines 1 and 4 " in caplog.text
        written = target.read_bytes().splitlines(keepends=True)
        assert len(written) == 3
        target.write_bytes(b"".join(written[:2]))


def test_many_repeated_ids_do_not_flood_the_log(command, caplog):
    command(jsonl(*[{"custom_id": "a"}] * 50))
    assert caplog.text.count("same custom_id") == 10 and "49 lines repeat" in caplog.text


def test_a_file_of_failing_lines_names_the_cause_and_can_be_corrected(
    command, target, expected, caplog
):
    wrong = b"\n" + jsonl({"text": "a"}, {"prompt": ""})
    for _ in ("a new run", "a run that finds it finished"):
        caplog.clear()
        assert command(wrong)[0] == 0
        assert caplog.text.count("first error") == 1
        assert "The first error is on line 2: prompt is required" in caplog.text
        assert caplog.messages[-1] == "The output has all 2 results; 2 of them are errors."
    status, log = command(jsonl(TEXT, CHAT))
    assert status == 1 and "the input has changed" in log and "--restart" in log
    assert command(jsonl(TEXT, CHAT), "--restart")[0] == 0
    assert caplog.messages[-1] == "The output has all 2 results; 0 of them are errors."
    assert command(jsonl(TEXT, CHAT))[0] == 0  # the flag is not a setting that must stay the same
    assert results(target) == {"1": expected[0], "2": expected[1]}


def test_a_restart_keeps_every_older_output(command, target, expected, caplog):
    target.write_bytes(b"notes")
    command(jsonl(TEXT, CHAT), "--restart")
    half = target.read_bytes().splitlines(keepends=True)[0]
    target.write_bytes(half)
    command(jsonl(CHAT), "--restart")
    notes, old = (target.with_name(f"out.jsonl.old{number}") for number in (1, 2))
    assert (notes.read_bytes(), old.read_bytes()) == (b"notes", half) and str(old) in caplog.text
    assert results(target) == {"1": expected[1]}
    assert command(jsonl(TEXT, CHAT), "-o", str(old))[0] == 0
    assert results(old) == {"1": expected[0], "2": expected[1]}


def test_a_compressed_file_is_refused(command, target):
    status, log = command(gzip.compress(jsonl(TEXT)))
    assert status == 1 and "compressed" in log and not target.exists()


def test_a_restart_that_cannot_run_changes_no_file(command, tmp_path):
    def files():
        return {path.name: path.read_bytes() for path in tmp_path.glob("out.*[!k]")}  # not .lock

    data = jsonl(TEXT)
    command(data)
    before, source = files(), tmp_path / "in.jsonl"
    assert before.keys() == {"out.jsonl", "out.jsonl.resume"}
    assert command(b"[]", "--restart")[0] == 1
    assert command(data, "--restart", "-m", str(tmp_path), real=True)[0] == 1
    status, log = command(data, "--restart", "-o", str(source))
    assert status == 1 and "is the input" in log and source.read_bytes() == data
    assert files() == before


ARRAY = json.dumps([TEXT, CHAT])
NOT_JSON_LINES = {
    "one line": (ARRAY.encode(), "a JSON array"),
    "over the line limit": (json.dumps([TEXT] * 50).encode(), "a JSON array"),
    "indented": (json.dumps([TEXT, CHAT], indent=2).encode(), "a JSON array"),
    "a request a line": (f"\n[{json.dumps(TEXT)},\n{json.dumps(CHAT)}]\n\n".encode(), "array"),
    "cut short": (b"[\n" + jsonl(TEXT), "a JSON array"),
    "UTF-16": (ARRAY.encode("utf-16"), "a JSON array"),
    "indented objects": (2 * (json.dumps(CHAT, indent=2) + "\n").encode(), "indented JSON"),
}


@pytest.mark.parametrize(("data", "cause"), NOT_JSON_LINES.values(), ids=NOT_JSON_LINES)
def test_ordinary_json_is_refused_before_any_work(command, target, monkeypatch, data, cause):
    monkeypatch.setattr(batch_input, "MAX_BODY", 500)
    status, log = command(data, "-m", str(target.parent), real=True)  # this model would not load
    assert status == 1 and log.count("\n") == 1 and not target.exists()
    assert "in.jsonl is " in log and f"{cause}. JSON Lines is needed" in log


@pytest.mark.parametrize(("first", "last"), [("[1]", "[2]"), ("[INFO] begun", "done"), ("{", "x")])
def test_a_bad_first_line_is_not_taken_for_ordinary_json(command, target, expected, first, last):
    assert command(f"{first}\n{json.dumps(TEXT)}\n{last}".encode())[0] == 0
    found = results(target)
    assert found["2"] == expected[0] and found["1"]["code"] == "invalid_request"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32"])
def test_bytes_that_do_not_decode_give_the_codecs_error_and_the_file(command, target, encoding):
    status, log = command(jsonl(TEXT, CHAT).decode().encode(encoding)[:-1])
    assert status == 1 and not target.exists()
    assert f"in.jsonl: '{encoding}-le' codec can't decode" in log and "truncated data" in log


@pytest.mark.parametrize("name", ["m.gguf", "models:Q4_0"])
def test_models_of_one_name_in_two_folders_are_told_apart(tmp_path, monkeypatch, name):
    origins = []
    for folder in (tmp_path / "a", tmp_path / "b"):
        (folder / "models").mkdir(parents=True)
        (folder / "m.gguf").touch()
        monkeypatch.chdir(folder)
        origins += [describe_origin(folder / "m.gguf", given, {}) for given in (name, f"./{name}")]
    assert origins[0] == origins[1] != origins[2] == origins[3]
