"""The costliest requests, sent to a server whose process has caps on CPU time and memory.

The system ends the process, or refuses it memory, if a request goes past them. The model has a long
context, a token of 128 spaces and a template that indents JSON, as real ones do.
"""

import json
import re
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from nanoserve.server.limits import MAX_BODY
from tests import checkpoints
from tests.server.serving import CHAT, HELLO, KEY, SHORT, TEXT, Served

pytestmark = [
    pytest.mark.processes,
    pytest.mark.skipif(sys.platform != "linux", reason="it caps another process"),
]

SECONDS, MEGABYTES = 20, 500  # for each request
CONTEXT, SPACES = 2**17, 265  # the id of the longest token
RESPONSES, MESSAGES, COUNT = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"
INDENTING = "{{ documents | tojson(indent=4) }}"
DENSE = "a," * 2_000_000  # each character is a word and a token


def save_model(folder):
    checkpoints.save(folder, vocab_size=SPACES + 1, max_position_embeddings=CONTEXT)
    checkpoints.save_byte_tokenizer(folder)
    stated = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    model = stated["model"]
    model["vocab"] |= {token["content"]: token["id"] for token in stated["added_tokens"]}
    for power in range(7):
        half = "Ġ" * 2**power
        model["vocab"][half + half] = len(model["vocab"])
        model["merges"].append([half, half])
    checkpoints.edit_json(folder / "tokenizer.json", model=model)
    return folder


@pytest.fixture(scope="module")
def child(tmp_path_factory):
    command = [sys.executable, "-m", "nanoserve", "serve", save_model(tmp_path_factory.mktemp("m"))]
    command += ["--port=0", f"--api-key={KEY}", "--device=cpu", "--backend=reference", "--seed=0"]
    command += ["--num-threads=1", "--block-size=16", f"--num-blocks={CONTEXT // 16 + 1}"]
    command += [f"--chat-template={INDENTING}{checkpoints.TEMPLATE}", "--allowed-hosts=llm.example"]
    command += ['--default-chat-template-kwargs={"documents": []}']
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if "Serving" in line)
            served = Served(None, int(re.search(r":(\d+)/v1", line)[1]))
            with closing(served.client):
                assert served.ask(CHAT, {"messages": HELLO, "max_tokens": 1})[0] == 200
                yield served, psutil.Process(process.pid)
        finally:
            process.kill()


@pytest.fixture
def capped(child):
    served, process = child
    caps = {
        psutil.RLIMIT_CPU: int(process.cpu_times().user + process.cpu_times().system) + SECONDS,
        psutil.RLIMIT_DATA: process.memory_info().data + MEGABYTES * 2**20,
    }
    for resource, cap in caps.items():
        _, hard = process.rlimit(resource)
        process.rlimit(resource, (cap, hard))
    return served


def nested_documents():
    """20 KB, which become 4 MB when they are indented."""
    documents = [0] * 10_000
    for _ in range(100):
        documents = [documents]
    return {"messages": HELLO, "chat_template_kwargs": {"documents": documents}}


def said(*texts):
    return [{"role": "user", "content": text} for text in texts]


GROWN = "limit for a request of its size"
TOO_LONG = "prompt is too long"
REFUSED = {
    "body": (TEXT, lambda: iter([b" " * MAX_BODY, b" "]), "limit of 4,194,304 bytes"),
    "parts": ("/detokenize", lambda: {"tokens": [[]] * 1_300_000}, "lists, objects and strings"),
    "depth": ("/tokenize", lambda: b"[" * 200_000, "not valid JSON"),
    "digits": (TEXT, lambda: b'{"prompt":[' + b"9" * 4_000_000 + b"]}", "not valid JSON"),
    "choices": (TEXT, lambda: {"prompt": ["a" * 12] * 240_000}, "limit of 256 choices"),
    "stops": (TEXT, lambda: SHORT | {"stop": ["a"] * 240_000}, "limit is 16"),
    "stop": (TEXT, lambda: SHORT | {"stop": DENSE}, "limit of 256"),
    "bad words": (TEXT, lambda: SHORT | {"bad_words": ["a"] * 240_000}, "limit is 1024"),
    "bad word": (TEXT, lambda: SHORT | {"bad_words": [DENSE]}, "limit of 64"),
    "salt": (TEXT, lambda: SHORT | {"cache_salt": DENSE, "n": 256}, "limit of 1024"),
    "logprobs": (TEXT, lambda: SHORT | {"logprobs": 10**9}, "from 0 to 20"),
    "ids": (TEXT, lambda: SHORT | {"allowed_token_ids": [1] * 2_000_000}, "limit is 1024"),
    "messages": ("/tokenize", lambda: {"messages": said("a") * 49_000}, "limit is 2048"),
    "counted messages": (COUNT, lambda: {"messages": said("a") * 49_000}, "limit is 2048"),
    "prompt": (TEXT, lambda: {"prompt": DENSE}, TOO_LONG),
    "prompt of ids": (TEXT, lambda: {"prompt": [1] * 2_000_000, "echo": True}, TOO_LONG),
    "chat": (CHAT, lambda: {"messages": said("<s>" * 500) * 2048}, TOO_LONG),
    "response": (RESPONSES, lambda: {"input": DENSE}, TOO_LONG),
    "message": (MESSAGES, lambda: {"messages": said(DENSE), "max_tokens": 1}, TOO_LONG),
    "reply": (TEXT, lambda: {"prompt": [1] * 100_000, "n": 256}, "limit is 10000000"),
    "scores": (TEXT, lambda: SHORT | {"n": 256, "logprobs": 20, "max_tokens": 999}, "3000000"),
    "detokenized": ("/detokenize", lambda: {"tokens": [1] * 2_000_000}, "limit is 250000"),
    "tokenized": ("/tokenize", lambda: {"prompt": DENSE}, "limit of 1,000,000 tokens"),
    "counted": (COUNT, lambda: {"messages": said(DENSE)}, "limit of 1,000,000 tokens"),
    "grown chat": (CHAT, lambda: nested_documents() | {"truncate_prompt_tokens": -1}, GROWN),
    "grown and tokenized": ("/tokenize", nested_documents, GROWN),
    "grown and counted": (COUNT, nested_documents, GROWN),
}


def compact(body):
    return json.dumps(body, separators=(",", ":")) if isinstance(body, dict) else body


@pytest.mark.parametrize("name", REFUSED)
def test_a_request_far_past_a_limit_is_refused_within_the_caps(capped, name):
    path, make_body, cause = REFUSED[name]
    status, text = capped.ask(path, compact(make_body()))
    assert status in (400, 413) and cause in json.loads(text)["error"]["message"]


def test_the_most_that_the_token_routes_take_is_answered_within_the_caps(capped):
    assert capped.answer("/tokenize", {"prompt": DENSE[:999_999]})["count"] == 1_000_000
    text = capped.answer("/detokenize", {"tokens": [SPACES] * 250_000})["prompt"]
    assert len(text) == 128 * 250_000


def test_the_longest_lists_are_answered_for_the_most_choices_within_the_caps(capped):
    body = {"prompt": ["a"] * 256, "max_tokens": 1, "logprobs": 20, "cache_salt": "s" * 1024}
    body["stop"] = [f"{number:0256}" for number in range(16)]
    body["bad_words"] = [f"{number:064}" for number in range(1024)]
    body["allowed_token_ids"] = body["stop_token_ids"] = [64, 65] * 512
    assert len(capped.answer(TEXT, body)["choices"]) == 256


def test_the_command_passes_on_its_hosts_and_template(capped):
    for host, status in [("llm.example", 200), ("page.example", 403)]:
        assert capped.ask("/health", None, {"Host": host})[0] == status
    ids = capped.answer("/tokenize", {"messages": HELLO})["tokens"]
    assert capped.answer("/detokenize", {"tokens": ids})["prompt"].startswith("[]")
