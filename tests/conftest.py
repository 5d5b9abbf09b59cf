"""What every test shares. Nothing here imports torch for a test that needs none."""

import ctypes
import gc
import importlib.util
import itertools
import os
import shutil
import signal
import sys
from fnmatch import fnmatchcase

import pytest
from huggingface_hub import constants as hub_settings

# pyproject.toml describes these marks. Each of them implies the mark `slow`.
SLOW_TIERS = {"kernels", "gpu_sim", "hub", "browser", "processes", "combinations", "exhaustive"}
GPU_BACKENDS = {"triton", "flash2", "flash3"}  # as tests name them in their parameters
FIRST_FILES = [
    # Each of these keeps one process busy for minutes, so none may come last.
    "gpu/test_compile.py",
    "combinations/test_pairs.py",
    "gpu/test_report.py",
    # Each of these compiles other CPU kernels, which the other processes then load from disk.
    "tests/test_engine.py",
    "tests/test_examples.py",
    "policies/test_right_answer.py",
    "quantized/test_gguf.py",
    "models/test_variants.py",
]


def has_gpu():
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    if not importlib.util.find_spec("torch"):
        return False
    import torch

    return torch.cuda.is_available()


def seed_hypothesis():
    from hypothesis import HealthCheck, settings
    from hypothesis.internal.conjecture import providers

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")
    # Hypothesis draws some values from the constants of whichever of our modules are imported. Its
    # examples would then depend on which tests ran earlier in the process, whatever the seed.
    providers.is_local_module_file = lambda path: False


if importlib.util.find_spec("hypothesis"):  # the GPU report runs without it
    seed_hypothesis()


def pytest_configure():
    """Libraries read these variables when they are imported, which is after this hook."""
    os.environ["OMP_NUM_THREADS"] = "1"  # test processes share the cores
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if not has_gpu():
        os.environ["TRITON_INTERPRET"] = "1"
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make millions of lasting objects, which the garbage collector need not visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaked


def uses_gpu_path(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = {value for value in parameters if isinstance(value, str)}
    return item.path.parent.name == "gpu" or not names.isdisjoint(GPU_BACKENDS)


def is_outside_its_sample(item):
    sample = item.get_closest_marker("sampled")
    return sample and not any(fnmatchcase(item.callspec.id, pattern) for pattern in sample.args)


def place_in_queue(item):
    name = f"{item.path.parent.name}/{item.path.name}"
    return FIRST_FILES.index(name) if name in FIRST_FILES else len(FIRST_FILES)


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(config, items):
    """Plain `pytest` leaves out the slow tests. A path, `-m` or `-k` chooses among all tests."""
    items.sort(key=place_in_queue)
    for item in items:
        if uses_gpu_path(item):
            item.add_marker("gpu_sim")
        if is_outside_its_sample(item):
            item.add_marker("exhaustive")
        if "tab" in item.fixturenames:
            item.add_marker("browser")
        if any(mark.name in SLOW_TIERS for mark in item.iter_markers()):
            item.add_marker("slow")
    names_paths = config.args_source == pytest.Config.ArgsSource.ARGS
    if not (names_paths or config.option.markexpr or config.option.keyword):
        config.option.markexpr = "not slow"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Unlike a fixture, this also surrounds the shared fixtures that the test is first to use."""
    with pytest.MonkeyPatch.context() as patch:
        # An engine with no seed draws one. Here the draws are 0, 1, 2 and so on in every test.
        draws = itertools.count()
        patch.setattr("secrets.randbits", lambda _: next(draws))
        # No step takes any time, so the number of drafts is the same in every run.
        patch.setattr("nanoserve.features.speculative.step_times.clock", lambda: 0.0)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(0)  # or random tensors depend on the earlier tests
        if not item.get_closest_marker("hub"):
            cut_off_the_hub(patch)
        return (yield)


def cut_off_the_hub(patch):
    """Any download then fails, in child processes too, even if the user's cache has the file."""
    no_cache = os.path.join(os.devnull, "a-test-that-uses-the-hub-needs-the-mark-hub")
    patch.setenv("HF_HUB_OFFLINE", "1")
    patch.setenv("HF_HUB_CACHE", no_cache)
    patch.setattr(hub_settings, "HF_HUB_OFFLINE", True)
    patch.setattr(hub_settings, "HF_HUB_CACHE", no_cache)


@pytest.fixture(autouse=True)
def cpu_by_default(request, monkeypatch):
    """Only the tests that ask for a GPU by name get one.

    Where there is a GPU to hide, `has_gpu` has imported torch.
    """
    if "gpu" not in request.path.parent.name and sys.modules.get("torch"):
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
        usual |= {"seed": 0, "speculative_model": "none"}  # most tests count steps or blocks
        return Engine(model, **usual | options)

    return make
