"""Downloads, against a stand-in for the hub on loopback."""

import hashlib
import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api, hf_hub_download, snapshot_download
from huggingface_hub.errors import RemoteEntryNotFoundError
from safetensors.torch import load_file, save_file

from nanoserve import Engine
from nanoserve.features.quantized.gguf.locate import locate
from nanoserve.loading import hub as hub_access
from nanoserve.loading.files import ModelFiles
from tests.checkpoints import edit_json
from tests.helpers import answer, greedy, run
from tests.quantized import gguf_files

LISTING = "the list of files"
COMMIT = "a" * 40


@pytest.fixture
def statuses():
    """Files, or `LISTING`, that get a bare HTTP status, as from a mirror or a proxy."""
    return {}


@pytest.fixture
def delays():
    """Seconds that the hub takes for its next answers about files."""
    return []


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def hub(statuses, delays, tiny_copy, tmp_path, monkeypatch):
    """Serves `tiny_copy` as acme/tiny, and refuses acme/gated. Lists the files asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            _, repo, _, revision, name = self.path.strip("/").split("/", 4)
            asked.append(name)
            if delays:
                time.sleep(delays.pop(0))
            if name in statuses:
                self.send_error(statuses[name])
                return b""
            path, body = tiny_copy / name, b""
            if repo != "tiny":
                status, code = 401, "GatedRepo" if repo == "gated" else "RepoNotFound"
            elif revision not in ("main", COMMIT):
                status, code = 404, "RevisionNotFound"
            elif not path.exists():
                status, code = 404, "EntryNotFound"
            else:
                status, code, body = 200, "", path.read_bytes()
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            if "/resolve/" in self.path:
                self.wfile.write(self.do_HEAD())
            elif LISTING in statuses:
                self.send_error(statuses[LISTING])
            elif self.path.startswith("/api/models/acme/tiny/tree/"):
                names = [p.relative_to(tiny_copy).as_posix() for p in tiny_copy.rglob("*.*")]
                self.send_json([{"type": "file", "path": n, "size": 1, "oid": "0"} for n in names])
            elif self.path.startswith("/api/models/acme/tiny/revision/main"):
                self.send_json({"id": "acme/tiny", "sha": COMMIT})
            else:
                self.send_error(404)

        def send_json(self, content):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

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


def fetch_one_by_one(folder, leave_out=()):
    """Leaves no list of the files in the cache, and no record of an absent one."""
    for path in folder.iterdir():
        if path.name not in leave_out:
            hf_hub_download("acme/tiny", path.name)


def warnings(caplog):
    ours = [record for record in caplog.records if record.name == "nanoserve"]
    return [record.getMessage() for record in ours if record.levelname == "WARNING"]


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


def test_a_model_from_a_mirror_with_no_lists_and_plain_404s_works_offline(
    hub, statuses, go_offline, caplog
):
    absent = ["chat_template.jinja", "generation_config.json"]
    statuses.update(dict.fromkeys([LISTING, *absent], 404))
    first = run(Engine("acme/tiny"), "hi", greedy())[0]
    assert set(absent) <= set(hub)
    go_offline()
    assert answer(run(Engine("acme/tiny"), "hi", greedy())[0]) == answer(first)
    assert not warnings(caplog)


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_file_that_the_hub_refuses_is_not_taken_for_absent(hub, statuses, tiny_copy, is_listed):
    (tiny_copy / "chat_template.jinja").write_text("{{ messages[0].content }}")
    statuses["chat_template.jinja"] = 403
    if not is_listed:
        statuses[LISTING] = 404
    with pytest.raises(PermissionError, match=r"chat_template\.jinja of acme/tiny \(HTTP 403"):
        Engine("acme/tiny")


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
    (tiny_copy / ".gitattributes").write_text("*.safetensors filter=lfs")
    (tiny_copy / "generation_config.json").unlink()
    fetch_one_by_one(tiny_copy)
    hub.clear()
    statuses.update(dict.fromkeys(["config.json", "chat_template.jinja"], status))
    assert run(Engine("acme/tiny"), "hi", greedy())[0].text
    assert hub == ["config.json"] and not warnings(caplog)


def test_a_file_that_a_download_left_out_is_fetched_if_the_hub_answers(hub, tmp_path):
    for name in ("config.json", "model.safetensors"):
        hf_hub_download("acme/tiny", name, cache_dir=tmp_path / "own")
    hub.clear()
    assert run(Engine("acme/tiny", download_dir=tmp_path / "own"), "hi", greedy())[0].text
    assert "tokenizer.json" in hub and "model.safetensors" not in hub
    assert not (tmp_path / "cache" / "models--acme--tiny").exists()


@pytest.mark.parametrize(("revision", "tries"), [(COMMIT, 0), ("main", 1)])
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


@pytest.mark.parametrize("index_is_cached", [True, False])
def test_a_download_resumes_however_slow_the_hub_is(
    hub, delays, tiny_copy, make_engine, monkeypatch, index_is_cached
):
    tensors = load_file(tiny_copy / "model.safetensors")
    (tiny_copy / "model.safetensors").unlink()
    shard_of = {name: f"model-{i % 3}-of-3.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({n: t for n, t in tensors.items() if shard_of[n] == shard}, tiny_copy / shard)
    (tiny_copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    left_out = {"model-1-of-3.safetensors", "model-2-of-3.safetensors"}
    if not index_is_cached:
        left_out.add("model.safetensors.index.json")
    fetch_one_by_one(tiny_copy, left_out)
    hub.clear()
    monkeypatch.setattr(hub_access, "PATIENCE", (1, 0.01))
    delays.append(0.2)
    resumed = run(make_engine("acme/tiny", backend="reference"), "hi", greedy())[0]
    assert answer(resumed) == answer(run(make_engine(backend="reference"), "hi", greedy())[0])
    assert left_out <= set(hub) and "model-0-of-3.safetensors" not in hub


def test_eos_ids_are_read_however_slow_the_hub_is(hub, delays, tiny_copy, monkeypatch):
    edit_json(tiny_copy / "generation_config.json", eos_token_id=[5, 6])
    fetch_one_by_one(tiny_copy, ["generation_config.json"])
    monkeypatch.setattr(hub_access, "PATIENCE", (1, 0.01))
    delays.append(0.2)
    assert ModelFiles("acme/tiny").json("generation_config.json")["eos_token_id"] == [5, 6]


def test_a_rare_file_is_fetched_from_a_hub_that_takes_over_a_second(hub, delays, tiny_copy):
    fetch_one_by_one(tiny_copy)
    (tiny_copy / "chat_template.jinja").write_text("theirs")
    delays.append(1.2)
    assert ModelFiles("acme/tiny").text("chat_template.jinja") == "theirs"


@pytest.mark.parametrize("name", ["generation_config", "tokenizer", "tokenizer_config"])
def test_offline_a_usual_file_is_not_taken_for_absent(hub, tiny_copy, go_offline, name):
    fetch_one_by_one(tiny_copy, [f"{name}.json"])
    go_offline()
    with pytest.raises(FileNotFoundError, match=rf"^{name}\.json .* not in the cache.*{COMMIT}"):
        Engine("acme/tiny")


def test_offline_a_listed_file_is_not_taken_for_absent(hub, tiny_copy, go_offline):
    (tiny_copy / "chat_template.jinja").write_text("theirs")
    snapshot_download("acme/tiny", allow_patterns=["*.json", "*.safetensors"])
    go_offline()
    with pytest.raises(FileNotFoundError, match=r"chat_template\.jinja .* not in the cache"):
        Engine("acme/tiny")


def cache_with_records_only(folder):
    """As a loader leaves it that asks for each optional file that it knows."""
    fetch_one_by_one(folder)
    optional = ["generation_config.json", "special_tokens_map.json", "added_tokens.json"]
    for name in [*optional, "chat_template.jinja"]:
        with suppress(RemoteEntryNotFoundError):
            hf_hub_download("acme/tiny", name)


def cache_with_transformers(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoTokenizer.from_pretrained("acme/tiny")
    AutoModelForCausalLM.from_pretrained("acme/tiny")


@pytest.mark.parametrize(
    "fill_cache",
    [
        pytest.param(lambda _: Engine("acme/tiny", backend="reference"), id="nanoserve"),
        pytest.param(lambda _: snapshot_download("acme/tiny"), id="hf download"),
        cache_with_records_only,
        cache_with_transformers,
    ],
)
def test_a_whole_model_starts_offline_whoever_cached_it(
    hub, tiny_copy, go_offline, caplog, fill_cache
):
    (tiny_copy / "generation_config.json").unlink()
    fill_cache(tiny_copy)
    go_offline()
    assert run(Engine("acme/tiny", backend="reference"), "hi", greedy())[0].text
    files = ModelFiles("acme/tiny")
    for name in ("quantize_config.json", "quant_config.json", "chat_template.json"):
        assert files.json(name) == {}
    assert not warnings(caplog)


def test_offline_a_gptq_model_says_that_it_may_lack_its_settings(
    hub, tiny_copy, go_offline, caplog
):
    edit_json(tiny_copy / "config.json", quantization_config={"quant_method": "gptq"})
    cache_with_records_only(tiny_copy)
    go_offline()
    assert ModelFiles("acme/tiny").json("quantize_config.json") == {}
    assert "quantize_config.json" in warnings(caplog)[0]


@pytest.mark.parametrize("busy", ["slow", "rate-limited"])
def test_a_busy_hub_is_not_taken_for_no_connection(
    hub, statuses, delays, tiny_copy, monkeypatch, busy
):
    fetch_one_by_one(tiny_copy)
    (tiny_copy / "chat_template.jinja").write_text("{{ 'new' }}")
    monkeypatch.setattr("nanoserve.loading.hub.PATIENCE", (1, 0.05))
    if busy == "slow":
        delays.append(0.5)
    else:
        statuses["config.json"] = 429
    assert ModelFiles("acme/tiny").text("chat_template.jinja") == "{{ 'new' }}"


def test_files_picked_by_hand_warn_offline_until_the_hub_has_listed_them(
    hub, statuses, tiny_copy, caplog
):
    fetch_one_by_one(tiny_copy)
    statuses["config.json"] = 503
    assert run(Engine("acme/tiny", backend="reference"), "hi", greedy())[0].text
    (warning,) = warnings(caplog)
    assert "does not say whether acme/tiny has optional files" in warning
    statuses.clear()
    Engine("acme/tiny", backend="reference")
    hub.clear()
    caplog.clear()
    assert ModelFiles("acme/tiny").find("never-asked-for.json") is None
    assert hub == [] and not warnings(caplog)


def test_a_cached_adapter_does_not_ask_the_hub_for_a_config(hub, tiny_copy):
    for path in tiny_copy.iterdir():
        path.unlink()
    (tiny_copy / "adapter_config.json").write_text('{"r": 4}')
    snapshot_download("acme/tiny")
    hub.clear()
    files = ModelFiles("acme/tiny")
    assert files.json("adapter_config.json") == {"r": 4}
    assert files.find("model.safetensors") is None and hub == []


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize(
    ("model", "refused"),
    [("acme/tiny", "config.json"), ("acme/tiny", "model.safetensors"), ("acme/tiny:Q8_0", LISTING)],
)
def test_a_refusal_gives_the_status_and_the_page_with_the_terms(
    hub, statuses, model, refused, status
):
    statuses[refused] = status
    advice = rf"HTTP {status}.*accept its terms at https://huggingface.co/acme/tiny\b.*HF_TOKEN"
    with pytest.raises(OSError, match=advice):
        Engine(model)


@pytest.mark.parametrize("name", ["m-Q4_K_M.gguf", "m-Q4_K_M-imat.gguf"])
def test_a_gguf_that_was_downloaded_alone_is_found_offline(hub, tiny_copy, go_offline, name):
    (tiny_copy / name).write_text("wanted")
    (tiny_copy / "m-Q8_0.gguf").write_text("another")
    snapshot_download("acme/tiny", allow_patterns="*Q4_K_M*")
    go_offline()
    assert [path.read_text() for path in locate("acme/tiny:Q4_K_M", None, None)] == ["wanted"]
    with pytest.raises(FileNotFoundError, match="Q8_0 of acme/tiny is not in the cache"):
        locate("acme/tiny:Q8_0", None, None)


@pytest.mark.parametrize("cached", ["mtp-m-Q8_0.gguf", "m-mtp-Q8_0.gguf", "m-UD-Q8_0.gguf"])
def test_a_cached_gguf_does_not_stand_in_for_a_better_match(hub, tiny_copy, cached):
    for name in (cached, "m-Q8_0.gguf"):
        (tiny_copy / name).write_text(name)
    hf_hub_download("acme/tiny", cached)
    assert [path.name for path in locate("acme/tiny:Q8_0", None, None)] == ["m-Q8_0.gguf"]


COMPANIONS = [f"{word}-m-Q8_0.gguf" for word in ("mtp", "dflash", "dspark", "eagle3", "mmproj")]


@pytest.mark.parametrize(
    ("tag", "chosen", "others"),
    [
        ("Q8_0", "m-Q8_0.gguf", [*COMPANIONS, "m-imatrix-Q8_0.gguf"]),
        ("Q8_0", "M-MTP-Q8_0.gguf", COMPANIONS),
        ("Q8_0", "m-imatrix-Q8_0.gguf", ["m-imatrix-Q4_0.gguf", "imatrix.gguf"]),
        ("q4_k_m", "m-Q4_K_M-imat.gguf", ["m-IQ4_K_M-imat.gguf", "m-Q4_K_S-imat.gguf"]),
        ("Q4_K_M", "m-Q4_K_M.gguf", ["m-Q4_K_M-imat.gguf", "m-UD-Q4_K_M.gguf"]),
        ("F16", "m.f16.v2.gguf", ["m.bf16.gguf"]),
        ("mtp-m-Q8_0.gguf", "mtp-m-Q8_0.gguf", ["m-Q8_0.gguf"]),
    ],
)
def test_a_tag_chooses_the_model_and_none_of_its_companions(tmp_path, tag, chosen, others):
    for name in (chosen, *others):
        (tmp_path / name).touch()
    assert locate(f"{tmp_path}:{tag}", None, None) == [tmp_path / chosen]


def test_a_tag_that_only_companions_have_is_not_found(tmp_path):
    for name in (*COMPANIONS, "m-Q4_K_M-imat.gguf"):
        (tmp_path / name).touch()
    with pytest.raises(FileNotFoundError, match=r"no GGUF file for Q8_0; it has Q4_K_M$"):
        locate(f"{tmp_path}:Q8_0", None, None)
