import os
import shutil
import signal

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure():
    """Without a GPU, Triton's interpreter runs the kernels. It must be chosen before any import."""
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # test processes share the cores
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    import torch

    torch.set_num_threads(1)
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    """Each of these files keeps one process busy for minutes, so neither may come last."""
    items.sort(key=lambda item: item.path.name not in ("test_compile.py", "test_pairs.py"))


@pytest.fixture(autouse=True)
def cpu_by_default(request, monkeypatch):
    """An engine takes most of a GPU, so only the tests that ask for one by name get it."""
    if "gpu" not in request.path.parent.name:
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny random Llama with a byte-level tokenizer and a chat template. Do not change it."""
    from tests import checkpoints

    folder = checkpoints.save(tmp_path_factory.mktemp("tiny"), vocab_size=259)
    checkpoints.save_byte_tokenizer(folder)
    return folder


@pytest.fixture
def tiny_copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def make_engine(tiny):
    from nanoserve import Engine

    def make(model=tiny, **options):
        usual = {"block_size": 4, "kv_cache_dtype": "float32", "device": "cpu", "num_threads": 1}
        return Engine(model, **usual | {"seed": 0} | options)

    return make
