"""`batch_invariant=True`: the same bits on the `triton` back end, however work is arranged."""

import pytest
import torch

from nanoserve.backends.select import select_backend
from nanoserve.config import EngineConfig
from nanoserve.families.registry import FAMILIES
from nanoserve.features.quantized.rounding import round_to_int8
from nanoserve.model.config import AttentionSpec
from nanoserve.model.formats import Affine
from nanoserve.runner.batch import build_batch
from nanoserve.step import Chunk
from tests import checkpoints
from tests.gpu.cases import PARAMS, PROMPTS, assert_same_as_reference
from tests.gpu.device import sum_dots_in_order, triton_device
from tests.helpers import answer, greedy, random_ids, run
from tests.lora import adapters
from tests.quantized import forms


@pytest.fixture
def options(monkeypatch):
    device = triton_device()
    sum_dots_in_order(monkeypatch)
    return {"backend": "triton", "device": device, "batch_invariant": True}


@pytest.fixture
def make(make_engine, options):
    usual = options | {"num_blocks": 64, "max_model_len": 24}
    return lambda *model, **own: make_engine(*model, **usual | own)


def alone(engine, prompts, params):
    return [answer(run(engine, *one)[0]) for one in zip(prompts, params, strict=True)]


def test_batching_chunking_cache_hits_preemption_and_drafts_change_no_bit(make, tiny):
    expected = alone(make(enable_prefix_caching=False), PROMPTS, PARAMS)
    crowded = make(num_blocks=6, max_num_batched_tokens=5, async_scheduling=True)
    drafting = make(block_size=8, speculative_model=tiny, num_speculative_tokens=2)
    for engine in (crowded, drafting):
        assert list(map(answer, run(engine, PROMPTS, PARAMS))) == expected
    assert crowded.stats.preemptions and crowded.stats.cached_tokens
    assert drafting.stats.accepted_tokens


def test_no_neighbours_adapter_or_slot_changes_a_bit(make, tiny):
    first, second = (adapters.random_for(tiny, seed) for seed in (0, 1))

    def answers(each, **options):
        outputs = make(**options).generate(
            [[5, 6]] * len(each), greedy(2, logprobs=3), lora_request=each
        )
        return list(map(answer, outputs))

    _, base, adapted = answers([first, None, second], enable_lora=True, max_loras=2)
    assert (
        [base] == answers([None]) != [adapted] == answers([second], enable_lora=True, max_loras=2)
    )


def test_it_follows_the_reference(make, make_engine):
    assert_same_as_reference(make(), make_engine(backend="reference"))


@pytest.mark.parametrize("model_type", ["gpt_oss", "qwen3_5_moe_text"])
@pytest.mark.sampled("qwen3_5_moe_text")
def test_experts_sinks_and_recurrence(make, tmp_path, model_type):
    (family,) = (family for family in FAMILIES if family.model_type == model_type)
    model = checkpoints.save_family(tmp_path, family, layers=2)
    prompts, params = [random_ids(5), [7, 8]], [greedy(2, logprobs=3)] * 2
    together = run(make(model, max_num_batched_tokens=3), prompts, params)
    assert list(map(answer, together)) == alone(make(model), prompts, params)


def attention_in_chunks(backend, spec, sizes):
    """The last 20 rows of a context of 400, computed in chunks that end at the same place."""
    torch.manual_seed(0)
    attention, device = backend.attention(spec, None), backend.device
    cache = torch.randn(25, *backend.block_shape(spec, 16)).to(device, torch.float16)
    queries, start, rows = torch.randn(400, 2, 16).to(cache), 400 - sum(sizes), []
    for size in sizes:
        chunk = Chunk("", start, size, (0,) * size, (tuple(range(25)),), (), None)
        context = build_batch([chunk], 16, device).context(0)
        rows.append(attention.attend(queries[start : start + size], cache, context))
        start += size
    return torch.cat(rows)[-20:]


@pytest.mark.parametrize("switches", [{}, {"window": 270}, {"window": 75, "sinks": 4}])
def test_attention_over_many_turns_of_its_loop(options, switches):
    spec = AttentionSpec(2, 1, 16, 0.25, **switches)
    backend = select_backend(EngineConfig(**options))
    whole = attention_in_chunks(backend, spec, [90])
    assert attention_in_chunks(backend, spec, [1] * 20).equal(whole)
    assert attention_in_chunks(backend, spec, [9, 1, 15]).equal(whole)


def test_without_the_option_the_same_check_finds_a_difference(options):
    spec = AttentionSpec(2, 1, 16, 0.25)
    backend = select_backend(EngineConfig(**options | {"batch_invariant": False}))
    whole, decoded = (attention_in_chunks(backend, spec, sizes) for sizes in ([90], [1] * 20))
    assert not whole.equal(decoded)


@pytest.mark.parametrize("form", ["float", "int8", "Q4_K"])
def test_a_row_of_a_product_is_the_same_in_a_batch_of_any_height(options, form):
    backend = select_backend(EngineConfig(**options))
    weight = torch.randn(32, 256)
    matrices = {"float": weight, "int8": round_to_int8(weight, backend.device)}
    linear = backend.linear(
        Affine(matrices[form] if form in matrices else forms.matrix(form, 32, 256))
    )
    x = torch.randn(70, 256).to(backend.device)
    assert linear(x)[67].equal(linear(x[67:68].clone())[0])


def test_what_cannot_keep_the_promise_is_refused(make, make_engine):
    with pytest.raises(ValueError, match="'reference' cannot give the same bits"):
        make_engine(backend="reference", batch_invariant=True)
    with pytest.raises(ValueError, match="batch_invariant=True cannot govern"):
        make(kv_policy="quest:page=4")
    on_a_cpu = make_engine(batch_invariant=True, kv_policy="quest:page=4")
    assert len(run(on_a_cpu, [1, 2], greedy(2))[0].token_ids) == 2
