"""Downloads, against a stand-in for the hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api, hf_hub_download

from nanoserve import Engine
from tests.checkpoints import edit_json
from tests.helpers import answer, greedy, run
from tests.quantized import gguf_files


@pytest.fixture
def statuses():
    """Files that get a bare HTTP status, as from a mirror or a proxy."""
    return {}


@pytest.fixture
def hub(statuses, tiny_copy, tmp_path, monkeypatch):
    """Serves `tiny_copy` as acme/tiny, and refuses acme/gated. Lists the files asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            _, repo, _, revision, name = self.path.strip("/").split("/", 4)
            asked.append(name)
            if name in statuses:
                self.send_error(statuses[name])
                return b""
            path, body = tiny_copy / name, b""
            if repo != "tiny":
                status, code = 401, "GatedRepo" if repo == "gated" else "RepoNotFound"
            elif revision not in ("main", "a" * 40):
                status, code = 404, "RevisionNotFound"
            elif not path.exists():
                status, code = 404, "EntryNotFound"
            else:
                status, code, body = 200, "", path.read_bytes()
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            if "/resolve/" in self.path:
                self.wfile.write(self.do_HEAD())
            elif self.path.startswith("/api/models/acme/tiny/tree/main"):
                names = [p.relative_to(tiny_copy).as_posix() for p in tiny_copy.rglob("*.*")]
                listing = [{"type": "file", "path": n, "size": 1, "oid": "0"} for n in names]
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps(listing).encode())
            else:
                self.send_error(404)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield asked
        server.shutdown()


def test_only_needed_files_are_fetched_and_only_once(hub, tiny_copy, make_engine):
    (tiny_copy / "pytorch_model.bin").write_bytes(b"not wanted")
    first = run(make_engine("acme/tiny"), "hi", greedy())[0]
    assert "model.safetensors" in hub and "pytorch_model.bin" not in hub
    hub.clear()
    assert answer(run(make_engine("acme/tiny"), "hi", greedy())[0]) == answer(first)
    assert hub == []


def test_offline_a_cached_model_works_and_a_partial_one_says_why_not(hub, monkeypatch):
    Engine("acme/tiny", load_format="dummy")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Engine("acme/tiny", load_format="dummy", revision="main").max_model_len == 1024
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors.*hub cannot be reached"):
        Engine("acme/tiny")


@pytest.mark.parametrize(("status", "warns"), [(404, False), (403, True)])
def test_an_optional_file_that_is_not_served_stops_no_other(hub, statuses, caplog, status, warns):
    statuses["chat_template.jinja"] = status
    assert len(run(Engine("acme/tiny"), "hi", greedy())[0].token_ids) == 8
    assert ("chat_template.jinja" in caplog.text) == warns


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, tiny_copy):
    edit_json(tiny_copy / "config.json", architectures=["MambaForCausalLM"])
    with pytest.raises(ValueError, match="architecture"):
        Engine("acme/tiny")
    assert "config.json" in hub and "model.safetensors" not in hub


def test_refusals_by_the_hub_say_what_to_do(hub):
    with pytest.raises(PermissionError, match=r"gated.*hf auth login"):
        Engine("acme/gated")
    with pytest.raises(FileNotFoundError, match="Check the name"):
        Engine("acme/absent")
    with pytest.raises(FileNotFoundError, match="no revision 'v9'"):
        Engine("acme/tiny", revision="v9")


@pytest.mark.parametrize("status", [401, 503])
def test_a_downloaded_model_starts_after_one_try_at_the_hub(
    hub, statuses, tiny_copy, caplog, status
):
    for path in tiny_copy.iterdir():  # as `hf download` does, which notes no file as absent
        hf_hub_download("acme/tiny", path.name)
    hub.clear()
    statuses.update(dict.fromkeys(["config.json", "chat_template.jinja"], status))
    assert run(Engine("acme/tiny"), "hi", greedy())[0].text
    assert hub == ["config.json"] and "cannot be reached" not in caplog.text


def test_a_file_that_a_download_left_out_is_fetched_if_the_hub_answers(hub, tmp_path):
    for name in ("config.json", "model.safetensors"):
        hf_hub_download("acme/tiny", name, cache_dir=tmp_path / "own")
    hub.clear()
    assert run(Engine("acme/tiny", download_dir=tmp_path / "own"), "hi", greedy())[0].text
    assert "tokenizer.json" in hub and "model.safetensors" not in hub
    assert not (tmp_path / "cache" / "models--acme--tiny").exists()


@pytest.mark.parametrize(("revision", "tries"), [("a" * 40, 0), ("main", 1)])
def test_a_cached_revision_does_not_wait_for_a_hub_that_is_down(hub, statuses, revision, tries):
    Engine("acme/tiny", revision=revision)
    hub.clear()
    statuses["config.json"] = 503
    assert run(Engine("acme/tiny", revision=revision), "hi", greedy())[0].text
    assert len(hub) == tries


def test_a_tokenizer_may_come_from_a_repository_without_a_model(hub, statuses, tiny, tmp_path):
    statuses["config.json"] = 404
    assert run(Engine(tiny, tokenizer="acme/tiny", tokenizer_revision="main"), "hi", greedy())[
        0
    ].text
    with pytest.raises(FileNotFoundError, match="no revision 'v9'"):
        Engine(tiny, tokenizer="acme/tiny", tokenizer_revision="v9")
    (tmp_path / "empty").mkdir()
    with pytest.raises(FileNotFoundError, match=r"empty has no tokenizer\.json"):
        Engine(tiny, tokenizer=tmp_path / "empty")


def test_a_tag_fetches_one_ggufs_parts_which_then_work_offline(
    hub, tiny_copy, make_engine, monkeypatch
):
    (tiny_copy / "Q8_0").mkdir()
    first = gguf_files.write(tiny_copy, tiny_copy / "Q8_0" / "tiny-Q8_0.gguf", parts=2)
    for other in ("tiny-Q8_0_L.gguf", "mmproj-Q8_0.gguf"):
        (tiny_copy / other).touch()
    expected = answer(run(make_engine(first), "abc", greedy())[0])
    assert answer(run(make_engine("acme/tiny:q8_0"), "abc", greedy())[0]) == expected
    assert set(hub) == {f"Q8_0/tiny-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)}
    with pytest.raises(FileNotFoundError, match="no GGUF file for Q2_K; it has Q8_0, Q8_0_L"):
        make_engine("acme/tiny:Q2_K")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert answer(run(make_engine("acme/tiny:Q8_0"), "abc", greedy())[0]) == expected
