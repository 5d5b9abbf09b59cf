"""What a training loop uses: new weights, sleep, and the sampler's own log-probabilities."""

import asyncio
import shutil
import weakref

import psutil
import pytest
import torch
import transformers

from nanoserve import AsyncEngine, SamplingParams
from nanoserve.families.registry import FAMILIES
from tests import checkpoints
from tests.helpers import answer, evict_all, greedy, random_ids, run, worker_of
from tests.lora import adapters

PROMPT = random_ids(21)


def scored(engine):
    return answer(run(engine, PROMPT, greedy(5, logprobs=3))[0])


def trained(base, folder, only=""):
    """transformers' model with some weights changed. It is saved in `folder` too."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    for name, weight in model.named_parameters():
        if only in name:
            weight.data += 0.05 * torch.randn_like(weight)
    shutil.copytree(base, folder, dirs_exist_ok=True)  # for its tokenizer
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    "family", [x for x in FAMILIES if x.model_type != "baichuan"], ids=lambda x: x.model_type
)
def test_every_family_takes_transformers_names(make_engine, tmp_path, family):
    base = checkpoints.save_family(tmp_path / "base", family, layers=2)
    engine, model = make_engine(base), trained(base, tmp_path / "new")
    before = scored(engine)
    engine.update_weights(model.named_parameters())
    assert before != scored(engine) == scored(make_engine(tmp_path / "new"))


@pytest.mark.parametrize(
    "options",
    [
        {"kv_cache_dtype": "auto"},
        pytest.param({"quantization": "int8"}, marks=pytest.mark.kernels),
        {"quantization": "int4"},
        {"dtype": "bfloat16", "backend": "reference"},
        pytest.param(
            {"tensor_parallel_size": 2, "kv_offloading_size": 0.1}, marks=pytest.mark.processes
        ),
        {"kv_policy": "quest:budget=8,page=4,dense_layers=0", "async_scheduling": True},
        {"speculative_model": "ngram"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_an_update_and_a_sleep_give_the_bits_of_a_fresh_engine(
    make_engine, tiny, tmp_path, options
):
    with make_engine(**options) as engine:
        before = scored(engine)
        engine.update_weights(trained(tiny, tmp_path).state_dict())
        after = scored(engine)
        engine.sleep()
        engine.wake_up()
        assert scored(engine) == after != before
    with make_engine(tmp_path, **options) as fresh:
        assert scored(fresh) == after


def test_updates_add_up_and_are_copies(make_engine, tiny, tmp_path):
    engine = make_engine()
    for base, only in [(tiny, "mlp"), (tmp_path / "mlp", "k_proj")]:
        model = trained(base, tmp_path / only, only)
        engine.update_weights((n, x) for n, x in model.named_parameters() if only in n)
        for weight in model.parameters():
            weight.data.zero_()
    assert scored(engine) == scored(make_engine(tmp_path / "k_proj"))


def test_a_tied_head_follows_its_embedding_though_an_old_copy_exists(make_engine, tmp_path):
    base = checkpoints.save(tmp_path / "base", tie_word_embeddings=True)
    engine, first = make_engine(base), trained(base, tmp_path / "first")
    assert "lm_head.weight" in first.state_dict()
    engine.update_weights(first.state_dict())
    engine.update_weights(trained(tmp_path / "first", tmp_path / "next").named_parameters())
    assert scored(engine) == scored(make_engine(tmp_path / "next"))


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_no_tier_serves_the_old_weights(make_engine, tiny, tmp_path, tier):
    options = {"kv_offloading_size": 0.1} if tier == "host" else {"kv_cache_dir": tmp_path / "kv"}
    engine = make_engine(num_blocks=32, **options)

    def hit():
        evict_all(engine)
        return run(engine, PROMPT, greedy(1))[0].num_cached_tokens

    assert [hit(), hit()] == [0, 20]
    engine.update_weights(trained(tiny, tmp_path / "new").named_parameters())
    assert [hit(), hit()] == [0, 20]
    assert scored(engine) == scored(make_engine(tmp_path / "new"))


def test_adapters_outlast_an_update(make_engine, tiny, tmp_path):
    lora, _ = adapters.save(tiny, tmp_path / "lora")
    engine, model = make_engine(enable_lora=True), trained(tiny, tmp_path / "new")

    def adapted(engine):
        return answer(engine.generate(PROMPT, greedy(3, logprobs=1), lora_request=lora)[0])

    adapted(engine)
    engine.update_weights(model.named_parameters())
    assert adapted(engine) == adapted(make_engine(tmp_path / "new", enable_lora=True))


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (("model.layers.9.mlp.up_proj.weight", torch.ones(1)), "no weight called model.layers.9"),
        (("lm_head.weight", torch.ones(3, 2)), r"lm_head.weight has shape \[3, 2\], and must be"),
        (("lm_head.weight", torch.ones(3).int()), "must be a tensor of bfloat16"),
        (("lm_head.weight", torch.tensor([1, torch.nan, 2])), "not finite"),
        (("model.norm.weight", torch.ones(1)), "given twice"),
        (torch.ones(2), "pairs of a name and a tensor"),
    ],
)
def test_a_wrong_update_changes_nothing(make_engine, wrong, words):
    engine = make_engine()
    before, hidden = scored(engine), worker_of(engine).model.config.hidden_size
    with pytest.raises((ValueError, TypeError), match=words):
        engine.update_weights([("model.norm.weight", torch.zeros(hidden)), wrong])
    assert scored(engine) == before and engine.stats.cached_tokens == 20
    engine.update_weights([])
    assert scored(engine) == before


def test_weights_that_are_not_given_never_come_from_a_changed_file(
    make_engine, tiny_copy, tmp_path, monkeypatch
):
    monkeypatch.chdir(tiny_copy.parent)
    engine = make_engine(tiny_copy.name)
    before = scored(engine)
    monkeypatch.chdir(tiny_copy)
    engine.update_weights({})
    model = trained(tiny_copy, tmp_path / "new")
    model.save_pretrained(tiny_copy)
    with pytest.raises(ValueError, match="has changed since the engine started"):
        engine.update_weights({})
    assert scored(engine) == before
    engine.update_weights(model.state_dict())
    assert scored(engine) == scored(make_engine(tmp_path / "new"))


@pytest.mark.parametrize("part", ["gate_up_proj", "down_proj"])
def test_stacked_experts_go_together(make_engine, tmp_path, part):
    (family,) = (family for family in FAMILIES if family.model_type == "mixtral")
    engine = make_engine(checkpoints.save_family(tmp_path, family, layers=1))
    with pytest.raises(ValueError, match="only together with"):
        engine.update_weights({f"model.layers.0.mlp.experts.{part}": torch.ones(1)})


def test_an_engine_made_from_an_adapter_never_counts_it_twice(make_engine, tiny, tmp_path):
    _, model = adapters.save(tiny, tmp_path)
    engine = make_engine(tmp_path, backend="reference", enable_prefix_caching=False)
    before = scored(engine)
    merged = model.merge_and_unload().state_dict()
    with pytest.raises(ValueError, match="has that adapter merged in"):
        engine.update_weights(merged)
    assert scored(engine) == before
    engine.update_weights({"model.norm.weight": 2 * merged["model.norm.weight"]})
    assert scored(engine) != before


@pytest.mark.parametrize("stages", [("weights", "kv_cache"), ("kv_cache", "weights")])
def test_it_wakes_in_vllms_two_stages(make_engine, tiny, tmp_path, stages):
    engine = make_engine(backend="reference")
    engine.sleep(level=2)
    engine.wake_up(tags=[stages[0]])
    engine.update_weights(trained(tiny, tmp_path).named_parameters())
    assert engine.is_sleeping()
    with pytest.raises(RuntimeError, match="call wake_up"):
        scored(engine)
    engine.wake_up(tags=[stages[1]])
    assert not engine.is_sleeping()
    assert scored(engine) == scored(make_engine(tmp_path, backend="reference"))


def test_an_async_engine_wakes_in_stages_and_refuses_other_tags(tiny):
    async def cycle():
        async with AsyncEngine(tiny, backend="reference", device="cpu", num_blocks=16) as engine:
            before = await engine.generate(PROMPT, greedy(3))
            await engine.sleep()
            with pytest.raises(ValueError, match="one of weights, kv_cache; not 'cache'"):
                await engine.wake_up(tags=["weights", "cache"])
            with pytest.raises(TypeError, match="tags must be a list"):
                await engine.wake_up(tags="weights")
            await engine.wake_up(tags=["kv_cache"])
            assert engine.is_sleeping()  # the refused calls woke nothing
            await engine.wake_up()
            assert not engine.is_sleeping()
            after = await engine.generate(PROMPT, greedy(3))
            assert after[0].token_ids == before[0].token_ids

    asyncio.run(cycle())


def test_an_update_that_fails_half_way_keeps_the_old_weights(
    make_engine, tiny, tmp_path, monkeypatch
):
    engine = make_engine()
    before = scored(engine)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("nanoserve.loading.decoder.layer_weights", None)
        engine.update_weights(trained(tiny, tmp_path).named_parameters())
    assert scored(engine) == before


@pytest.mark.parametrize("call", [lambda e: e.update_weights({}), lambda e: e.sleep()])
def test_requests_in_flight_are_not_disturbed(make_engine, call):
    engine = make_engine()
    engine.add_request(PROMPT, greedy(2))
    engine.step()
    with pytest.raises(RuntimeError, match="needs an idle engine, and it has 1 request in flight"):
        call(engine)
    assert len(engine.step().finished[0].token_ids) == 2


def test_asleep_it_takes_weights_and_no_requests(make_engine, tiny, tmp_path):
    engine = make_engine(speculative_model=tiny, num_speculative_tokens=2)
    scored(engine)
    pool = weakref.ref(worker_of(engine).kv)
    engine.sleep()
    engine.update_weights(trained(tiny, tmp_path).named_parameters())
    assert engine.is_sleeping() and pool() is None
    with pytest.raises(RuntimeError, match="call wake_up"):
        scored(engine)
    engine.wake_up()
    assert scored(engine) == scored(make_engine(tmp_path))


@pytest.mark.parametrize(
    "options", [{}, {"kv_offloading_size": 0.1}, {"kv_policy": "quest:page=4"}], ids=str
)
def test_sleep_gives_the_pool_back_to_the_system(make_engine, options):
    engine, process = make_engine(kv_cache_memory_bytes=500 << 20, **options), psutil.Process()
    scored(engine)
    mapped = process.memory_info().vms
    engine.sleep()
    assert mapped - process.memory_info().vms > 300 << 20


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits", "processed_logprobs"])
def test_logprobs_mode_against_transformers_own_filters(make_engine, tiny, mode):
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
        raw = model(torch.tensor([PROMPT])).logits[:, -1]
    filters = [
        transformers.TemperatureLogitsWarper(1.5),
        transformers.TopKLogitsWarper(40),
        transformers.MinPLogitsWarper(0.02),
        transformers.TopPLogitsWarper(0.7),
    ]
    processed = transformers.LogitsProcessorList(filters)(None, raw + 3 * torch.eye(259)[5])
    expected = {"raw_logits": raw, "processed_logits": processed}.get(
        mode, processed.log_softmax(1)
    )
    settings = {"temperature": 1.5, "top_k": 40, "min_p": 0.02, "top_p": 0.7, "logit_bias": {5: 3}}
    params = [SamplingParams(**settings, seed=1, max_tokens=1, logprobs=259), greedy(1, logprobs=0)]
    ours, usual = (
        run(make_engine(**own), [PROMPT] * 2, params) for own in ({"logprobs_mode": mode}, {})
    )
    row = torch.tensor([ours[0].logprobs[0][token].logprob for token in range(259)])
    torch.testing.assert_close(row, expected[0], atol=1e-3, rtol=0)
    assert ours[0].token_ids == usual[0].token_ids and 2 < processed.isfinite().sum() < 40
    assert (answer(ours[1]) == answer(usual[1])) == mode.endswith("logprobs")  # a greedy neighbour
