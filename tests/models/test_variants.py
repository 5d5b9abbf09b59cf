"""What only some families have: experts, recurrent layers, sinks, shared KV and their files."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from nanoserve import SamplingParams
from nanoserve.families.registry import FAMILIES
from nanoserve.features.quantized.codes import FP4_LEVELS
from nanoserve.support.host import usable_cores
from tests import baichuan, checkpoints
from tests.gpu.device import triton_device
from tests.helpers import answer, assert_idle, greedy, random_ids, run
from tests.quantized.answers import error_from_transformers
from tests.speculation.test_same_answer import Scripted

BY_TYPE = {family.model_type: family for family in FAMILIES}
LARGE_GEMMA = {
    **{"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    **{"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 24},
}


def save(folder, model_type, layers=2, **settings):
    return checkpoints.save_family(folder, BY_TYPE[model_type], layers, **settings)


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    save_file(
        {name: x.contiguous() for name, x in edit(load_file(path)).items()}, path, {"format": "pt"}
    )


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text", 3)


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"])
@pytest.mark.parametrize("settings", [{}, LARGE_GEMMA], ids=["shared KV", "experts"])
def test_both_kinds_of_gemma_4(make_engine, tmp_path, settings, backend):
    model = save(tmp_path, "gemma4_text", 2 if settings else 4, **settings)
    engine = make_engine(
        model, backend=backend, device=triton_device() if backend == "triton" else "cpu"
    )
    assert error_from_transformers(engine, model, 12) < 1e-3


@pytest.mark.parametrize(("alibi", "vocab_size"), [(True, 101), (False, 125_696)])
def test_baichuan_13b_and_version_2(make_engine, tmp_path, alibi, vocab_size):
    model = baichuan.convert(
        checkpoints.save(tmp_path, num_key_value_heads=4, vocab_size=vocab_size), alibi
    )
    engine = make_engine(model)
    assert error_from_transformers(engine, model) < 1e-3
    assert run(engine, random_ids(40), greedy(1))[0].num_cached_tokens == 36


@pytest.mark.parametrize(
    ("model_type", "outer", "architecture"),
    [
        ("qwen3_5_text", "qwen3_5", "Qwen3_5ForConditionalGeneration"),
        ("gemma4_text", "gemma4", "Gemma4ForConditionalGeneration"),
        ("ministral3", "mistral3", "Mistral3ForConditionalGeneration"),
    ],
)
def test_a_multimodal_checkpoint_loads_as_its_text_model(
    make_engine, tmp_path, caplog, model_type, outer, architecture
):
    model = save(tmp_path, model_type)
    expected, path = (
        answer(run(make_engine(model), [1, 2, 3], greedy(logprobs=1))[0]),
        model / "config.json",
    )
    others = {
        "model.visual.a": torch.ones(1),
        "mtp.b": torch.ones(1),
        "vision_tower.c": torch.ones(1),
    }
    edit_tensors(
        model,
        lambda w: (
            others | {k.replace("model.", "model.language_model.", 1): x for k, x in w.items()}
        ),
    )
    text = json.loads(path.read_text())
    path.write_text(
        json.dumps({"model_type": outer, "architectures": [architecture], "text_config": text})
    )
    checkpoints.save_byte_tokenizer(model)
    engine = make_engine(model)
    (output,) = run(engine, [1, 2, 3], greedy(logprobs=1, detokenize=False))
    assert answer(output)[:1] == expected[:1] and "no use for" not in caplog.text
    with pytest.raises(ValueError, match="not text"):
        engine.chat([{"role": "user", "content": [{"type": "image"}]}])


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("olmoe", "clip_qkv", 8.0),
        ("gpt_oss", "swiglu_limit", 5.0),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "num_kv_shared_layers", 1),
        ("qwen3_5_text", "output_gate_type", "sigmoid"),
        ("ministral3", "text_config", {"model_type": "mistral4"}),
        ("qwen3_5_text", "linear_conv_kernel_dim", 3),
        ("qwen3_5_text", "layer_types", ["mamba", "full_attention"]),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(
    make_engine, tmp_path, model_type, key, value
):
    checkpoints.edit_json(save(tmp_path, model_type) / "config.json", **{key: value})
    with pytest.raises(ValueError, match=key):
        make_engine(tmp_path)


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_gpt_oss_with_its_experts_in_mxfp4(make_engine, tmp_path, backend):
    oracle = save(tmp_path / "floats", "gpt_oss", 1, intermediate_size=96)
    packed = save(tmp_path / "packed", "gpt_oss", 1, intermediate_size=96)
    stored, floats = load_file(packed / "model.safetensors"), {}
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(123, 128, codes.shape[:3])  # some gates pass the limit
        stored[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
        stored[f"{name}_scales"] = exponents.byte()
        values = torch.tensor(FP4_LEVELS)[codes] / 2 * torch.exp2(exponents - 127.0)[..., None]
        floats[name] = values.flatten(2).mT
    edit_tensors(packed, lambda _: stored)
    edit_tensors(oracle, lambda w: w | floats)
    checkpoints.edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4"})
    engine = make_engine(
        packed, backend=backend, device=triton_device() if backend == "triton" else "cpu"
    )
    assert error_from_transformers(engine, oracle, 12) < 1e-3


@pytest.mark.kernels
@pytest.mark.parametrize("cache", ["float32", "auto"])
def test_experts_give_the_same_bits_to_one_token_and_to_hundreds(make_engine, tmp_path, cache):
    model, prompt = save(tmp_path, "mixtral"), random_ids(500)
    params, answers = greedy(3, prompt_logprobs=1, logprobs=1), []
    for budget, threads in [(1, usable_cores()), (500, usable_cores()), (37, 1)]:
        engine = make_engine(
            model, kv_cache_dtype=cache, max_num_batched_tokens=budget, num_threads=threads
        )
        answers.append(answer(run(engine, prompt, params)[0]))
    assert answers[0] == answers[1] == answers[2]


def test_a_router_that_is_not_finite_fails_its_request(make_engine, tmp_path):
    model, name = save(tmp_path, "olmoe"), "model.layers.0.mlp.gate.weight"
    edit_tensors(model, lambda w: w | {name: w[name].index_fill(0, torch.tensor(3), torch.nan)})
    with pytest.raises(RuntimeError, match="non-finite"):
        run(make_engine(model), [1, 2], greedy(1))


@pytest.mark.parametrize("block_size", [4, 16])
@pytest.mark.parametrize("proposer", ["scripted", "itself"])
def test_rejected_drafts_leave_a_state_and_its_snapshots_unchanged(
    make_engine, hybrid, block_size, proposer
):
    params, prompt = SamplingParams(seed=0, max_tokens=70, logprobs=1), random_ids(9)
    plain = make_engine(hybrid, enable_prefix_caching=False)
    (expected,), wrong = (
        run(plain, prompt, params),
        iter(torch.rand(10_000, generator=torch.manual_seed(0)) < 0.15),
    )
    guesser = Scripted([expected], lambda truth: [token ^ bool(next(wrong)) for token in truth])
    drafting = {
        "speculative_model": guesser if proposer == "scripted" else hybrid,
        "num_speculative_tokens": 12,
    }
    engine = make_engine(hybrid, block_size=block_size, **drafting)
    assert answer(run(engine, prompt, params)[0]) == answer(expected)
    stats = engine.stats
    assert stats.accepted_tokens > 0 and (stats.accepted_tokens < stats.draft_tokens) == (
        proposer == "scripted"
    )
    for length in range(block_size, 70, block_size):
        longer = [*(prompt + expected.token_ids)[:length], 5]
        ours, theirs = (run(e, longer, greedy(2, logprobs=1))[0] for e in (engine, plain))
        assert ours.num_cached_tokens == length and answer(ours) == answer(theirs)
    assert_idle(engine)


@pytest.mark.gpu_sim
def test_triton_replays_its_log_as_the_reference_does(make_engine, hybrid):
    params, device = greedy(9, logprobs=0), triton_device()
    (expected,) = run(make_engine(hybrid, backend="reference"), [1, 2, 3], params)
    guesser = Scripted(
        [expected], lambda truth: [token ^ (i == 2) for i, token in enumerate(truth)]
    )
    drafting = {
        "speculative_model": guesser,
        "num_speculative_tokens": 3,
        "max_num_batched_tokens": 4,
    }
    engine = make_engine(hybrid, backend="triton", device=device, enforce_eager=True, **drafting)
    (output,) = run(engine, [1, 2, 3], params)
    assert output.token_ids == expected.token_ids
    assert output.outputs[0].cumulative_logprob == pytest.approx(
        expected.outputs[0].cumulative_logprob, abs=1e-3
    )
    assert 0 < engine.stats.accepted_tokens < engine.stats.draft_tokens


def test_prompts_that_arrive_together_share_a_snapshot(make_engine, hybrid):
    engine, prompts = (
        make_engine(hybrid, block_size=None),
        [[*random_ids(600), i] for i in range(3)],
    )
    outputs = run(engine, prompts, greedy(2, logprobs=1))
    assert [output.num_cached_tokens for output in outputs] == [0, 512, 512]
    alone = run(make_engine(hybrid, enable_prefix_caching=False), prompts[2], greedy(2, logprobs=1))
    assert answer(outputs[2]) == answer(alone[0])


def test_gemma_4s_unified_models(make_engine, tmp_path):
    own = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 8, "attention_k_eq_v": True}
    own |= {"layer_types": ["sliding_attention", "full_attention"], "num_global_key_value_heads": 1}
    model = checkpoints.save(tmp_path, "gemma4_unified_text", **own)
    assert error_from_transformers(make_engine(model), model) < 1e-3


def test_gemma_4_skips_the_keys_and_values_of_layers_that_share(make_engine, tmp_path, caplog):
    (family,) = (family for family in FAMILIES if family.model_type == "gemma4_text")
    model = checkpoints.save_family(tmp_path, family, layers=4)
    spare = {f"model.layers.3.self_attn.{x}.weight": torch.ones(1) for x in ("k_norm", "v_proj")}
    edit_tensors(model, lambda stored: stored | spare)
    assert run(make_engine(model), [1], greedy(1)) and "no use for" not in caplog.text


def test_eos_may_be_stated_in_the_text_config_alone(make_engine, tmp_path):
    path = save(tmp_path, "ministral3") / "config.json"
    text = json.loads(path.read_text()) | {"eos_token_id": 9}
    path.write_text(json.dumps({"model_type": "mistral3", "text_config": text}))
    (tmp_path / "generation_config.json").unlink()
    (output,) = run(make_engine(tmp_path), [1], SamplingParams(allowed_token_ids=[9]))
    assert (output.token_ids, output.finish_reason) == ([9], "stop")
