"""Adapters give peft's answer, and the same bits whatever else the engine is doing."""

import shutil

import pytest
import torch

from nanoserve import Engine, LoRARequest
from nanoserve.families.registry import FAMILIES
from tests import checkpoints
from tests.helpers import answer, assert_idle, evict_all, greedy, random_ids
from tests.lora import adapters

PROMPT, SCORED = random_ids(23), greedy(6, logprobs=2, prompt_logprobs=0)


def generate(engine, prompts, lora, params=SCORED):
    return engine.generate(prompts, params, lora_request=lora, use_tqdm=False)


def scores(output):
    rows = [*output.prompt_logprobs[1:], *output.logprobs]
    tokens = [*output.prompt_token_ids[1:], *output.token_ids]
    return torch.tensor([row[token].logprob for row, token in zip(rows, tokens, strict=True)])


def gap_from(model, output):
    ids = torch.tensor([*output.prompt_token_ids, *output.token_ids])
    with torch.no_grad():
        logprobs = model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1)
    return (logprobs.gather(1, ids[1:, None])[:, 0] - scores(output)).abs().max()


def assert_as_peft(engine, request, model):
    adapted, base = generate(engine, [PROMPT] * 2, [request, None])
    assert gap_from(model, adapted) < 1e-3 and gap_from(model, base) > 0.02


@pytest.mark.parametrize(
    "family", [x for x in FAMILIES if x.model_type != "baichuan"], ids=lambda x: x.model_type
)
def test_every_family(make_engine, tmp_path, family):
    base = checkpoints.save_family(tmp_path / "base", family, layers=2)
    saved = adapters.save(base, tmp_path / "lora", target_modules="all-linear")
    assert_as_peft(make_engine(base, enable_lora=True), *saved)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "r": 16},
        {"rank_pattern": {"k_proj": 1, r"layers\.1\.mlp\..*": 7, "down_proj": 2}},
        {"alpha_pattern": {"q_proj": 30, "^model.layers.0.mlp.up_proj": 1, "proj": 99}},
        {"init_lora_weights": "nora"},
        {"init_lora_weights": "mica"},
        {"layers_to_transform": [1], "target_modules": ["o_proj", "up_proj"]},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_pefts_settings(make_engine, tiny, tmp_path, backend, settings):
    saved = adapters.save(tiny, tmp_path, **settings)
    assert_as_peft(make_engine(enable_lora=True, backend=backend), *saved)


@pytest.mark.processes
@pytest.mark.parametrize("ranks", [1, 2])
def test_an_adapters_folder_is_a_model(make_engine, tiny, tmp_path, ranks):
    _, model = adapters.save(tiny, tmp_path, r=24)
    with make_engine(tmp_path, tensor_parallel_size=ranks) as engine:
        assert gap_from(model, generate(engine, PROMPT, None)[0]) < 1e-3
        assert engine.get_tokenizer().encode("a")


def test_a_folder_with_unsloths_notes_and_part_of_a_tokenizer(make_engine, tiny, loras, tmp_path):
    folder = shutil.copytree(loras[0].lora_path, tmp_path / "lora")
    checkpoints.edit_json(
        folder / "adapter_config.json", revision="unsloth", unsloth_training_method="qlora"
    )
    shutil.copy(tiny / "tokenizer.json", folder)
    (folder / "generation_config.json").write_text('{"top_k": 7}')
    engine, usual = make_engine(folder), make_engine(loras[0].lora_path)
    assert scores(generate(engine, PROMPT, None)[0]).equal(scores(generate(usual, PROMPT, None)[0]))
    assert engine.get_tokenizer().chat_template == usual.get_tokenizer().chat_template is not None
    assert engine.get_default_sampling_params().top_k == 7


@pytest.mark.kernels
@pytest.mark.parametrize(
    "lossy",
    [{}, {"kv_cache_dtype": "auto"}, {"quantization": "int8"}, {"quantization": "int4"}],
    ids=["float32", "integers", "int8", "int4"],
)
def test_no_neighbour_slot_thread_or_draft_changes_a_bit(make_engine, tiny, loras, lossy):
    each = [*loras, None] * 3
    prompts = [random_ids(5 + 9 * i, i // 8) for i in range(len(each))]
    alone = make_engine(enable_lora=True, max_loras=1, enable_prefix_caching=False, **lossy)
    expected = [answer(generate(alone, *one)[0]) for one in zip(prompts, each, strict=True)]
    assert answer(generate(make_engine(**lossy), prompts[3], None)[0]) == expected[3]
    assert answer(generate(alone, prompts[0], None)[0]) != expected[0]
    crowded = {"max_loras": 2, "num_blocks": 30, "max_num_batched_tokens": 7}
    for options in [
        {"num_threads": 2, "max_lora_rank": 64},
        crowded | {"async_scheduling": True},
        {"speculative_model": tiny, "num_speculative_tokens": 2},
    ]:
        engine = make_engine(enable_lora=True, **lossy, **options)
        assert list(map(answer, generate(engine, prompts, each))) == expected
        assert_idle(engine)
    assert engine.stats.accepted_tokens


def test_rounded_arithmetic_stays_near_peft(tiny, tmp_path):
    request, model = adapters.save(tiny, tmp_path)
    engine = Engine(tiny, enable_lora=True, device="cpu")
    assert gap_from(model, generate(engine, PROMPT, request)[0]) < 0.02


def test_beyond_max_loras_a_request_waits_only_for_those_already_queued(make_engine, loras):
    engine, finished = make_engine(enable_lora=True, max_loras=2), []
    for lora in (*loras, loras[0], None):
        engine.add_request([1, 2], greedy(4), lora_request=lora)
    assert any("max_loras" in event.reason for event in engine.step().events)
    for _ in range(9):  # a steady stream for a resident adapter must not keep the third out
        engine.add_request([1, 2], greedy(4), lora_request=loras[0])
        finished += [output.request_id for output in engine.step().finished]
    assert finished[:5] == list("01342") and engine.stats.adapter_loads == 3


def test_five_adapters_in_turn_still_share_their_steps(make_engine, tiny):
    engine = make_engine(enable_lora=True, backend="reference", num_blocks=1024)
    five = [adapters.random_for(tiny, seed) for seed in range(5)]
    generate(engine, [[1, 2]] * 50, five * 10, greedy(4))
    assert engine.stats.steps == 8 and engine.stats.adapter_loads == 5


@pytest.mark.parametrize("tier", ["pool", "host", "disk"])
def test_the_cache_goes_by_content_and_not_by_name(make_engine, loras, tmp_path, tier):
    tiers = {"host": {"kv_offloading_size": 0.1}, "disk": {"kv_cache_dir": tmp_path / "kv"}}
    engine, path = (
        make_engine(enable_lora=True, num_blocks=64, **tiers.get(tier, {})),
        tmp_path / "a",
    )

    def hit(lora, prompt=PROMPT):
        if tier != "pool":
            evict_all(engine)
        return generate(engine, prompt, lora, greedy(1))[0].num_cached_tokens

    shutil.copytree(loras[0].lora_path, path)
    assert [hit(None), hit(loras[0]), hit(LoRARequest("copy", 9, path))] == [0, 0, 20]
    shutil.copytree(loras[2].lora_path, path, dirs_exist_ok=True)
    assert [hit(LoRARequest("copy", 9, path)), hit(loras[2]), hit(None)] == [0, 20, 20]
    forged = "\0" + engine.session.inputs.open_adapter(loras[0]).digest
    assert hit(None, {"prompt_token_ids": PROMPT, "cache_salt": forged}) == 0


def test_chat_and_stream_take_an_adapter(make_engine, loras):
    engine, chat = make_engine(enable_lora=True), [{"role": "user", "content": "Hi"}]
    params = greedy(8, allowed_token_ids=range(40, 120))
    adapted, base = engine.chat([chat] * 2, params, lora_request=[loras[0], None], use_tqdm=False)
    assert "".join(engine.stream(chat, params, lora_request=loras[0])) == adapted.text != base.text


def test_a_failed_load_leaves_no_half_written_slot(make_engine, loras, monkeypatch):
    from nanoserve.features.lora.cpu import CpuSite

    engine = make_engine(enable_lora=True, max_loras=1)
    expected, load, calls = answer(generate(engine, PROMPT, loras[0])[0]), CpuSite.load, iter("ab")
    with monkeypatch.context() as patch, pytest.raises(IndexError):
        patch.setattr(CpuSite, "load", lambda *given: next(calls, "")[0] and load(*given))
        generate(engine, PROMPT, loras[2])
    engine.reset_prefix_cache()
    assert answer(generate(engine, PROMPT, loras[0])[0]) == expected
