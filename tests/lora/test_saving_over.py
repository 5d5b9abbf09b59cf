"""While an adapter is saved over, a request gets the old one, the new one or an error."""

import shutil

import pytest

from nanoserve import LoRARequest
from nanoserve.features.lora import versions
from nanoserve.loading.safetensors_file import SafetensorsFile
from tests.checkpoints import edit_json
from tests.helpers import answer
from tests.lora import adapters
from tests.lora.test_answers import PROMPT, SCORED, generate

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


class Served:
    """An engine, the folder that it reads, and a new adapter whose files have the same sizes."""

    def __init__(self, engine, tiny, home):
        self.engine = engine
        self.folder = shutil.copytree(adapters.random_for(tiny, 0).lora_path, home / "served")
        self.new = shutil.copytree(adapters.random_for(tiny, 1).lora_path, home / "new")

    def ask(self, folder=None):
        request = LoRARequest("a", 1, folder or self.folder)
        return answer(generate(self.engine, PROMPT, request)[0])

    def copy(self, name):
        shutil.copyfile(self.new / name, self.folder / name)


@pytest.fixture
def served(make_engine, tiny, tmp_path):
    engine = make_engine(enable_lora=True, backend="reference", enable_prefix_caching=False)
    return Served(engine, tiny, tmp_path)


def test_a_request_in_flight_keeps_its_adapter(served):
    old = served.ask()
    served.engine.add_request(PROMPT, SCORED, lora_request=LoRARequest("a", 1, served.folder))
    (served.folder / WEIGHTS).write_bytes(b"")  # as cp begins
    finished = []
    while served.engine.has_unfinished_requests():
        finished += served.engine.step().finished
    assert answer(finished[0]) == old
    with pytest.raises(ValueError, match="truncated or damaged"):
        served.ask()
    served.copy(WEIGHTS)
    assert served.ask() == served.ask(served.new) != old


@pytest.mark.parametrize("written", [0, 0.5, 1], ids=["emptied", "half", "whole"])
def test_a_copy_between_two_tensors_is_an_error(served, monkeypatch, written):
    data = (served.new / WEIGHTS).read_bytes()
    read = SafetensorsFile.read

    def read_and_overwrite(file, name):
        tensor = read(file, name)
        file.path.write_bytes(data[: int(written * len(data))])
        return tensor

    with monkeypatch.context() as patch, pytest.raises(ValueError, match="changed while"):
        patch.setattr(SafetensorsFile, "read", read_and_overwrite)
        served.ask()
    served.copy(WEIGHTS)
    assert served.ask() == served.ask(served.new)


def test_new_settings_never_meet_old_weights(served, monkeypatch):
    edit_json(served.new / CONFIG, lora_alpha=3)
    served.copy(CONFIG)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="changed while"):
        patch.setattr(versions, "QUIET_TIME", 1000)
        patch.setattr(versions.time, "sleep", lambda seconds: seconds and served.copy(WEIGHTS))
        served.ask()
    assert served.ask() == served.ask(served.new)


def test_a_copy_that_leaves_the_size_and_all_times_as_they_were(served, monkeypatch):
    """As on Windows, where the ctime is the time of creation, if the copy keeps the mtime."""
    monkeypatch.setattr(versions, "file_version", lambda path: (path.stat().st_size,))
    monkeypatch.setattr(versions, "LONGEST_TICK", 0)
    old = served.ask()
    served.copy(WEIGHTS)
    assert old != served.ask() == served.ask(served.new)


def test_a_small_change_within_one_tick_of_the_clock(served, monkeypatch):
    monkeypatch.setattr(versions, "file_version", lambda path: (path.stat().st_size,))
    monkeypatch.setattr(versions, "sampled_hash", lambda path: 0)
    monkeypatch.setattr(versions, "LONGEST_TICK", 1000)
    old = served.ask()
    served.copy(WEIGHTS)
    assert served.ask() != old


def test_an_old_adapter_is_read_once(served, monkeypatch):
    monkeypatch.setattr(versions, "LONGEST_TICK", 0)
    first = served.ask()
    monkeypatch.delattr(SafetensorsFile, "read")
    assert served.ask() == first
