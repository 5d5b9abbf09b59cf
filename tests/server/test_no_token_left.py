"""A request whose own settings leave no token is the client's fault, so no client retries it."""

import json

import pytest

from nanoserve import cli
from tests.server.serving import CHAT, HELLO, TEXT, events, refusal

A, B = 64, 65  # the ids of "a" and "b"
AT_ONCE = {"structured_outputs": {"regex": "b+"}, "allowed_token_ids": [A]}
LATER = {"structured_outputs": {"regex": "aab"}, "allowed_token_ids": [A]}
BY_A_WORD = {"structured_outputs": {"regex": "ab"}, "bad_words": ["ab"]}
NO_FORM = {"allowed_token_ids": [A, B], "bad_words": ["a"], "stop_token_ids": [B], "min_tokens": 1}
STARTS = {TEXT: {"prompt": "a"}, CHAT: {"messages": HELLO}}


@pytest.mark.parametrize("path", STARTS)
@pytest.mark.parametrize("fields", [AT_ONCE, NO_FORM])
def test_without_a_first_token_even_a_stream_gets_400(served, path, fields):
    for stream in (False, True):
        status, message = refusal(served, path, STARTS[path] | fields | {"stream": stream})
        assert status == 400 and "ban every" in message


@pytest.mark.parametrize("path", STARTS)
@pytest.mark.parametrize("fields", [LATER, BY_A_WORD])
def test_a_later_dead_end_is_a_400_or_the_same_error_in_a_stream(served, path, fields):
    status, text = served.ask(path, STARTS[path] | fields)
    error = json.loads(text)["error"]
    assert status == 400 and error["message"].startswith("the structured output")
    assert (error["type"], error["code"]) == ("invalid_request_error", "invalid_request")
    assert events(served.ask(path, STARTS[path] | fields | {"stream": True})[1])[-1] == {
        "error": error
    }


def test_a_batch_file_has_the_same_code(tiny, tmp_path):
    source = tmp_path / "in.jsonl"
    target = tmp_path / "out.jsonl"
    lines = [json.dumps(STARTS[TEXT] | fields) for fields in (AT_ONCE, LATER, NO_FORM)]
    source.write_text("\n".join(lines))
    flags = ["-o", str(target), "-m", str(tiny), "--backend=reference", "--num-threads=1"]
    assert cli.main(["batch", str(source), *flags]) == 0
    codes = [json.loads(line)["error"]["code"] for line in target.read_text().splitlines()]
    assert codes == ["invalid_request"] * 3
