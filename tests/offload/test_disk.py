"""The folder across restarts: what misses, what can go wrong with it, and its cap."""

import errno
import os
import shutil
import stat
import subprocess
import sys
import threading
from dataclasses import dataclass

import pytest
import torch
from filelock import FileLock
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from nanoserve.features.offload import block_file, disk, folder, namespace
from nanoserve.features.offload.host import Content
from nanoserve.policies import PrefillReader
from tests.checkpoints import edit_json
from tests.helpers import answer, evict_all, greedy, random_ids, run

PROMPT, PARAMS = random_ids(41), greedy(2, logprobs=3)


@pytest.fixture
def kv(tmp_path):
    return tmp_path / "deep" / "kv"


@pytest.fixture
def ask(make_engine, kv):
    """Start an engine on the folder, run one prompt, and stop."""

    def ask(*model, prompt=PROMPT, **options):
        with make_engine(*model, **{"kv_cache_dir": kv, "num_blocks": 64} | options) as engine:
            return run(engine, prompt, PARAMS)[0]

    return ask


def files(kv):
    """In the order of their blocks, if one request wrote them."""
    return sorted(kv.rglob("*.safetensors"), key=lambda path: -path.stat().st_mtime_ns)


def bytes_in(kv):
    return sum(folder.on_disk(path.stat().st_size) for path in kv.rglob("*") if path.is_file())


def written(engine):
    engine.session.scheduler.blocks.pool.hooks[0]._disk._writer.submit(int).result()


def test_a_prefix_survives_a_restart_in_private_safetensors_files(ask, kv, caplog):
    first, again = ask(), ask()
    assert (first.num_cached_tokens, again.num_cached_tokens) == (0, 40)
    assert answer(first) == answer(again) and "kv_cache_dir" not in caplog.text
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (kv, *kv.rglob("*"))} == {0}
    with safe_open(files(kv)[0], "pt") as file:
        assert file.metadata() == {"format": "nanoserve-kv-1"} and file.keys() == ["kv", "xxh3"]


def test_version_1_of_the_format_is_as_the_manual_says():
    import hashlib

    import xxhash

    name = block_file.name_of(b"n" * 32, Content((b"h" * 16, 1), (2, 3)))
    numbers = b"".join(number.to_bytes(8, "little") for number in (1, 2, 3))
    assert name == hashlib.sha256(b"n" * 32 + b"h" * 16 + numbers).hexdigest() + ".safetensors"
    file = b"".join(block_file.encode(name, torch.tensor([7, 8, 9], dtype=torch.uint8)))
    assert file[-19:] == bytes([7, 8, 9]) + xxhash.xxh3_128_digest(name.encode() + file[:-16])
    assert block_file.decode(name, file).tolist() == [7, 8, 9]
    for i in range(len(file)):
        assert block_file.decode(name, file[:i]) is None
        assert block_file.decode(name, file[:i] + bytes([file[i] ^ 1]) + file[i + 1 :]) is None


def test_settings_that_leave_kv_as_it_is_still_hit(ask, tiny_copy):
    ask()
    options = {"max_model_len": 99, "max_num_batched_tokens": 7, "num_blocks": 30, "seed": 5}
    assert ask(tiny_copy, **options, speculative_model="ngram").num_cached_tokens == 40


@pytest.mark.parametrize(
    "options",
    [
        {"block_size": 8},
        {"kv_cache_dtype": "bfloat16"},
        {"dtype": "float16"},
        {"quantization": "int8"},
        {"load_format": "dummy"},
        {"backend": "cpu", "kv_cache_dtype": "auto"},
        {"kv_policy": "a_shape:sinks=1,window=5"},
        {"kv_policy": "streamingllm:sinks=1,window=5"},
        {"kv_policy": "minference:vertical=2,slash=2,span=8,tile=4"},
    ],
    ids=str,
)
def test_other_settings_miss_and_then_hit_their_own_blocks(ask, options):
    usual = {"backend": "reference", "kv_cache_dtype": "float16"}
    ask(**usual)
    assert [ask(**usual | options).num_cached_tokens for _ in range(2)] == [0, 40]


@pytest.mark.parametrize("change", [{"rms_norm_eps": 0.1}, {"rope_parameters": {"rope_theta": 9}}])
def test_another_config_under_the_same_path_misses(ask, tiny_copy, change):
    ask(tiny_copy)
    edit_json(tiny_copy / "config.json", **change)
    assert ask(tiny_copy).num_cached_tokens == 0


@pytest.mark.parametrize("name", ["input_layernorm.weight", "mlp.down_proj.weight"])
def test_one_other_weight_in_a_file_of_the_same_size_and_date_misses(ask, tiny_copy, name):
    ask(tiny_copy)
    path = tiny_copy / "model.safetensors"
    before, tensors = path.stat(), {k: v.clone() for k, v in load_file(path).items()}
    tensors[f"model.layers.0.{name}"].view(-1)[-1] += 0.001
    save_file(tensors, path, {"format": "pt"})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size and ask(tiny_copy).num_cached_tokens == 0


def test_another_processor_or_library_misses(ask, monkeypatch):
    ask()
    monkeypatch.setattr("llvmlite.binding.get_host_cpu_name", lambda: "another")
    assert ask().num_cached_tokens == 0
    monkeypatch.setattr(namespace.metadata, "version", lambda _: "99")
    assert ask().num_cached_tokens == 0


def test_a_prefill_reader_of_ones_own_is_refused(ask):
    @dataclass
    class Own(PrefillReader):
        def select(self, view):
            raise AssertionError

    with pytest.raises(ValueError, match="cannot tell when the code"):
        ask(kv_policy=Own())


DAMAGE = {
    "emptied": lambda data, _: b"",
    "truncated": lambda data, _: data[:-1],
    "longer": lambda data, _: data + b"\0",
    "altered": lambda data, _: data[:400] + bytes([data[400] ^ 1]) + data[401:],
    "swapped": lambda _, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_files_are_misses_and_are_replaced(ask, kv, caplog, damage):
    first, paths = ask(), files(kv)
    for path in paths[3:]:
        path.write_bytes(DAMAGE[damage](path.read_bytes(), paths[0].read_bytes()))
    after = ask()
    assert after.num_cached_tokens == 12 and answer(after) == answer(first)
    assert caplog.text.count("truncated or altered") == 1
    assert ask().num_cached_tokens == 40


def test_with_a_window_a_damaged_file_leaves_a_shorter_hit(ask, kv):
    window = {"kv_policy": "streamingllm:sinks=0,window=8"}
    first = ask(**window)
    files(kv)[8].write_bytes(b"")
    after = ask(**window)
    assert after.num_cached_tokens == 32 and answer(after) == answer(first)


def test_a_full_disk_costs_one_warning(make_engine, ask, kv, monkeypatch, caplog):
    def no_room(*_):
        yield b"half"
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with make_engine(kv_cache_dir=kv, num_blocks=64) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(block_file, "encode", no_room)
            assert len(run(engine, [PROMPT, random_ids(20, 1)], greedy(9))[0].token_ids) == 9
            written(engine)
        assert caplog.text.count("No space left") == 1
        assert {path.name for path in (kv / folder.SUBFOLDER).iterdir()} <= {"ledger", "lock"}
        run(engine, PROMPT, PARAMS)  # there is room again, and the pool still has the blocks
    assert ask().num_cached_tokens == 40


def test_a_folder_that_is_deleted_is_filled_again(make_engine, ask, kv, caplog):
    with make_engine(kv_cache_dir=kv, num_blocks=64) as engine:
        (first,) = run(engine, PROMPT, PARAMS)
        written(engine)
        shutil.rmtree(kv)
        evict_all(engine)
        (after,) = run(engine, PROMPT, PARAMS)
    assert after.num_cached_tokens == 0 and answer(after) == answer(first)
    assert "the folder has gone" in caplog.text and ask().num_cached_tokens == 40


def test_a_stuck_writer_or_a_slow_disk_holds_up_no_request(make_engine, kv, monkeypatch, caplog):
    monkeypatch.setattr(folder, "LOCK_SECONDS", 0.01)
    monkeypatch.setattr(disk, "QUEUE_BYTES", 8000)
    engine, go_on = make_engine(kv_cache_dir=kv, num_blocks=64), threading.Event()
    tier = engine.session.scheduler.blocks.pool.hooks[0]._disk
    written(engine)
    with FileLock(kv / folder.SUBFOLDER / "lock"), engine:
        tier._writer.submit(go_on.wait)
        run(engine, PROMPT, PARAMS)
        waiting = len(tier._queue)
        go_on.set()
    assert waiting == 4 and "slower than the model" in caplog.text
    assert "cannot be stored" in caplog.text and not files(kv)


def test_the_cap_drops_old_prompts_first_and_ends_before_starts(ask, kv):
    old, cap = random_ids(41, 1), {"kv_cache_dir_size": 16 * 4096 / 2**30}
    for prompt in (old, PROMPT):
        ask(prompt=prompt, **cap)
        assert bytes_in(kv) <= 16 * 4096
    assert ask(**cap).num_cached_tokens == 40
    assert 0 < ask(prompt=old, **cap).num_cached_tokens <= 20
    ask(prompt=[1], kv_cache_dir_size=4 * 4096 / 2**30, block_size=8)  # another namespace
    assert bytes_in(kv) <= 4 * 4096


def test_a_prompt_larger_than_the_cap_keeps_its_start(ask, kv):
    cap = {"kv_cache_dir_size": 6 * 4096 / 2**30}
    assert [ask(**cap).num_cached_tokens for _ in range(3)] == [0, 20, 20]


def test_the_users_own_files_are_left_alone(ask, kv):
    kv.mkdir(parents=True)
    mine = [kv / f"{'0' * 64}.safetensors", kv / "notes.tmp"]
    for path in mine:
        path.write_bytes(b"x" * 50_000)
    ask(kv_cache_dir_size=3 * 4096 / 2**30)
    assert all(path.stat().st_size == 50_000 for path in mine)


def test_a_folder_of_another_user_is_refused(ask, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(PermissionError, match="belongs to another user"):
        ask()


WRITER = """
import os, sys
from nanoserve import Engine, SamplingParams
model, kv, fate = sys.argv[1:]
if fate == "killed":
    os.replace = lambda *_: os.kill(os.getpid(), 9)
options = dict(backend="reference", device="cpu", kv_cache_dtype="float32", num_threads=1)
options.update(block_size=4, kv_cache_dir=kv, kv_cache_dir_size=40 * 4096 / 2**30)
engine = Engine(model, **options)
print(flush=True)
for line in sys.stdin:
    engine.generate(list(map(int, line.split())), SamplingParams(max_tokens=1), use_tqdm=False)
"""


@pytest.mark.processes
def test_processes_share_the_cap_though_one_is_killed_while_it_writes(tiny, ask, kv):
    def start(fate):
        command = [sys.executable, "-c", WRITER, tiny, kv, fate]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def lines(*prompts):
        return "".join(" ".join(map(str, prompt)) + "\n" for prompt in prompts)

    options = {"backend": "reference", "kv_cache_dir_size": 40 * 4096 / 2**30}
    with start("killed") as killed, start("exits") as other:
        other.stdout.readline()
        killed.communicate(lines(PROMPT))
        assert killed.returncode == -9 and len(list(kv.rglob("*.tmp"))) == 1
        other.stdin.write(lines(*(random_ids(41, seed) for seed in range(1, 30))))
        other.stdin.flush()
        for seed in range(30, 40):
            ask(prompt=random_ids(41, seed), **options)
            with FileLock(kv / folder.SUBFOLDER / "lock"):
                assert bytes_in(kv) <= 40 * 4096
        other.communicate(lines(PROMPT))  # it never closes its engine
    assert not list(kv.rglob("*.tmp")) and ask(**options).num_cached_tokens == 40
