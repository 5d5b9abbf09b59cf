"""The check of a case finds small faults, which are planted here."""

import pytest
import torch

from tests.combinations import check
from tests.combinations.pairs import HARMLESS
from tests.combinations.test_pairs import models  # noqa: F401 (a fixture)
from tests.helpers import worker_of
from tests.rounding import MODEL_NOISE, SharedRows

pytestmark = pytest.mark.combinations


@pytest.fixture
def check_with_fault(models, monkeypatch):  # noqa: F811
    """Checks a case in which `fault` wraps one method of the first layer's attention.

    The plain run, which takes one request at a time, is left as it is.
    """
    build = check.build

    def check_case(settings, method, fault):
        def build_with_fault(*args, **options):
            engine = build(*args, **options)
            if options["max_num_seqs"] != 1:
                attention = worker_of(engine).model.layers[0].attention.paged_attention
                object.__setattr__(attention, method, fault(getattr(attention, method)))  # frozen
            return engine

        monkeypatch.setattr(check, "build", build_with_fault)
        check.check_same_answer(models, HARMLESS | settings)

    return check_case


@pytest.mark.parametrize(
    ("settings", "factor"),
    [
        ({"kv": "float32"}, 1.0002),
        ({"kv": "float32", "policy": "kivi"}, 1.0002),
        ({"kv": "float16", "backend": "triton"}, 1.0002),
        ({"kv": "float16", "backend": "flash3"}, 1.001),
    ],
    ids=["float32", "kivi", "triton", "flash"],
)
def test_attention_that_is_slightly_too_large(check_with_fault, settings, factor):
    with pytest.raises(AssertionError, match="the answers differ"):
        check_with_fault(settings, "attend", lambda attend: lambda *args: attend(*args) * factor)


def test_a_fault_that_only_an_fp8_cache_has(check_with_fault):
    def fault(attend):
        return lambda queries, cache, context: attend(
            queries * (1.01 if cache.itemsize == 1 else 1), cache, context
        )

    with pytest.raises(AssertionError, match="the answers differ"):
        check_with_fault({"kv": "fp8"}, "attend", fault)


def test_a_fault_that_happens_only_once(check_with_fault):
    factors = iter([1.5])
    with pytest.raises(AssertionError, match="the answers differ"):
        check_with_fault(
            {"kv": "float16"}, "attend", lambda attend: lambda *a: attend(*a) * next(factors, 1)
        )


def test_a_triton_kernel_that_stores_one_neighbouring_value(models, monkeypatch):  # noqa: F811
    """The reference overwrites what this kernel stores, but only after it was checked."""
    pytest.importorskip("triton")
    from nanoserve.backends.gpu.backend import TritonAttention

    store = TritonAttention.rotate_and_store

    def one_step_off(attention, qkv, cos_sin, cache, slot_mapping):
        queries = store(attention, qkv, cos_sin, cache, slot_mapping)
        block, offset = divmod(int(slot_mapping[0]), cache.shape[2])
        values = cache[block, 1, offset, 0]
        values.view(torch.int16)[values.abs().argmax()] += 1
        return queries

    monkeypatch.setattr(TritonAttention, "rotate_and_store", one_step_off)
    with pytest.raises(AssertionError, match="wrongly rounded"):
        check.check_same_answer(models, HARMLESS | {"kv": "float16", "backend": "triton"})


def test_rows_are_shared_only_if_every_number_agrees():
    shared, first = SharedRows(), torch.linspace(-1, 1, 8).view(2, 4)
    assert shared(first).equal(first)
    assert shared(first.flip(0) + MODEL_NOISE / 2).equal(first.flip(0))
    wrong = first + torch.tensor([0, 0, 0, 2 * MODEL_NOISE])
    assert shared(wrong).equal(wrong)
