"""A GGUF file gives the answers of transformers on the weights that it holds."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.contestants import bytes_in
from nanoserve.families.registry import BUILT_IN
from nanoserve.features.quantized.gguf.tokenizer import CONTROL, USER_DEFINED, Vocabulary
from nanoserve.features.quantized.rounding import round_to
from tests import baichuan, checkpoints
from tests.gpu.cases import PARAMS, PROMPTS
from tests.helpers import answer, greedy, random_ids, run, worker_of
from tests.quantized import gguf_files
from tests.quantized.answers import error_from_transformers

WIDE = checkpoints.SHAPE | {"hidden_size": 256, "intermediate_size": 512}
TRAINED = {"original_max_position_embeddings": 16, "rope_theta": 500.0}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.5] * 12, "long_factor": [2.0, 3.0] * 12}
NARROW = {"intermediate_size": 256}
EXPERTS = {"moe_intermediate_size": 256}
HYBRID = {"head_dim": 64, "linear_num_value_heads": 8}
GEMMA4 = {"head_dim": 64, "global_head_dim": 128, "sliding_window": 8, **NARROW}
MINISTRAL = {"rope_type": "yarn", "factor": 64.0, "llama_4_scaling_beta": 0.3, **TRAINED}
# Beyond `checkpoints.peculiar`. A row must be whole blocks of 256, and a file lacks some settings.
CHANGES = {
    "llama": {"attention_bias": True},
    "mistral": {"sliding_window": 8},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 64},
    "gemma2": {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 8},
    "gemma3_text": {
        "head_dim": 64,
        "query_pre_attn_scalar": 64,
        "sliding_window": 8,
        "num_hidden_layers": 6,
    },
    "phi3": {"sliding_window": 8},
    "gpt2": {},
    "bloom": {},
    "granite": {},
    "granitemoe": NARROW,
    "qwen3_moe": EXPERTS | {"head_dim": 64},
    "mixtral": NARROW,
    "gpt_oss": NARROW | {"head_dim": 64, "sliding_window": 8},
    "smollm3": {},
    "olmo2": {},
    "olmo3": {"sliding_window": 8},
    "olmoe": NARROW,
    "ministral3": {
        "head_dim": 64,
        "rope_parameters": MINISTRAL | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | EXPERTS | {"shared_expert_intermediate_size": 512},
    "gemma4_text": GEMMA4 | {"num_hidden_layers": 4, "hidden_size_per_layer_input": 256},
    "baichuan": {"num_key_value_heads": 4},
}
GEMMA4_WITH_EXPERTS = {
    **GEMMA4,
    **EXPERTS,
    **{"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2},
    **{"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
}
ROPES = {
    "llama3": (
        "llama",
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            **TRAINED,
        },
    ),
    "linear": ("llama", {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}),
    "yarn": ("qwen2", {"rope_type": "yarn", "factor": 64.0, **TRAINED}),
    "longrope": ("phi3", {**LONG, "partial_rotary_factor": 0.75, **TRAINED}),
}


def like_q4_k_m(name):
    """With the usual mixture of types within a layer, and a different one in each layer."""
    if any(part in name for part in ("0.attn_v", "0.ffn_down", "token_embd", "output.weight")):
        return "Q6_K"
    return "Q5_0" if ".1.attn_k" in name else "Q4_K"


def save(folder, family="llama", **settings):
    if family == "baichuan":
        return baichuan.convert(save(folder, **settings))
    known = transformers.AutoConfig.for_model(family)
    keys = {*known.to_dict(), *known.attribute_map, *dir(type(known))}
    shape = {name: value for name, value in WIDE.items() if name in keys}
    settings = checkpoints.peculiar(family, settings.get("num_hidden_layers", 2)) | settings
    return checkpoints.save(folder, family, shape=shape, **settings)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = save(tmp_path_factory.mktemp("mixed"), vocab_size=259)
    checkpoints.save_byte_tokenizer(folder)
    return gguf_files.write(folder, folder / "tiny-Q4_K_M.gguf", like_q4_k_m)


@pytest.mark.parametrize("family", [family.model_type for family in BUILT_IN])
def test_every_family(make_engine, tmp_path, family):
    path = gguf_files.write(
        save(tmp_path, family, **CHANGES[family]), tmp_path / "m.gguf", like_q4_k_m
    )
    assert error_from_transformers(make_engine(path), tmp_path) < 1e-3


def test_gemma4_with_experts_and_keys_as_values(make_engine, tmp_path):
    folder = save(tmp_path, "gemma4_text", **GEMMA4_WITH_EXPERTS)
    path = gguf_files.write(folder, tmp_path / "m.gguf", like_q4_k_m)
    assert error_from_transformers(make_engine(path), tmp_path) < 1e-3


@pytest.mark.parametrize(
    ("family", "spare"),
    [("gemma4_text", "blk.3.attn_v.weight"), ("qwen3_5_text", "blk.2.nextn.enorm.weight")],
)
def test_tensors_for_shared_kv_or_for_drafting_are_skipped(make_engine, tmp_path, family, spare):
    def edit(writer):
        writer.add_tensor(spare, torch.ones(256).numpy())
        if "nextn" in spare:
            writer.add_block_count(3)
            writer.add_nextn_predict_layers(1)

    folder = save(tmp_path, family, **CHANGES[family])
    path = gguf_files.write(folder, tmp_path / "m.gguf", edit=edit)
    assert error_from_transformers(make_engine(path), tmp_path) < 1e-3


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("mixtral", "llama.expert_gating_func", 2),
        ("olmoe", "olmoe.attention.clamp_kqv", 8),
        ("granite", "granite.rope.scaling.finetuned", 0),
        ("llama", "llama.residual_scale", 2),
        ("llama", "prism.hadamard.version", 1),
    ],
)
def test_other_arithmetic_is_refused_by_name(make_engine, tmp_path, family, key, value):
    folder = save(tmp_path, family, hidden_size=32, intermediate_size=32)
    path = gguf_files.write(folder, tmp_path / "m.gguf", edit=lambda w: w.add_uint32(key, value))
    with pytest.raises(ValueError, match=f"{key.partition('.')[2]}.* is not supported"):
        make_engine(path)


@pytest.mark.parametrize(
    ("tokens", "ends"),
    [
        (["<|end|>", "<|user|>"], [0]),
        (["<|end|>", "<|return|>", "<|call|>"], [1, 2]),
        (["<|turn>", "<turn|>", "<|tool_response>"], [1, 2]),
    ],
)
def test_which_tokens_end_a_reply(tokens, ends):
    types = [CONTROL] * (len(tokens) - 1) + [USER_DEFINED]
    metadata = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types}
    assert Vocabulary(metadata).end_ids() == ends


@pytest.mark.parametrize("kind", ROPES)
def test_every_way_of_stretching_the_rope(make_engine, tmp_path, kind):
    family, rope = ROPES[kind]
    trained = {"original_max_position_embeddings": 16} if family == "phi3" else {}
    path = gguf_files.write(
        save(tmp_path, family, rope_parameters=rope, **trained), tmp_path / "m.gguf"
    )
    assert error_from_transformers(make_engine(path, max_model_len=64), tmp_path) < 1e-3


@pytest.mark.parametrize(("family", "kind"), [("llama", "F16"), ("gpt2", "BF16"), ("bloom", "F32")])
def test_floats_split_over_several_files(make_engine, tmp_path, family, kind):
    first = gguf_files.write(save(tmp_path, family), tmp_path / "m.gguf", lambda _: kind, parts=3)
    for name in (first, str(first).replace("00001-of", "00002-of"), f"{tmp_path}:m"):
        assert error_from_transformers(make_engine(name, backend="reference"), tmp_path) < 1e-3


@pytest.mark.kernels
def test_the_default_arithmetic_is_near_and_its_bits_do_not_depend_on_the_batch(make_engine, mixed):
    engine = make_engine(mixed, kv_cache_dtype="auto", num_threads=2)
    assert worker_of(engine).model.fused
    assert 1e-4 < error_from_transformers(engine, mixed.parent) < 0.3
    singly = make_engine(mixed, kv_cache_dtype="auto", max_num_batched_tokens=1)
    assert list(map(answer, run(engine, PROMPTS, PARAMS))) == list(
        map(answer, run(singly, PROMPTS, PARAMS))
    )


def test_it_drafts_for_its_original_and_the_original_for_it(make_engine, mixed):
    for target, draft in [(mixed, mixed.parent), (mixed.parent, mixed)]:
        engine = make_engine(target, speculative_model=draft, num_speculative_tokens=3)
        (drafted,), (plain,) = (run(e, "abc", greedy(9)) for e in (engine, make_engine(target)))
        assert answer(drafted) == answer(plain) and engine.stats.accepted_tokens == 6


@pytest.mark.processes
def test_two_ranks_give_the_answer_of_one(make_engine, mixed):
    with make_engine(f"{mixed.parent}:q4_k_m", tensor_parallel_size=2) as engine:
        assert error_from_transformers(engine, mixed.parent) < 1e-3


def test_kv_on_disk_is_a_miss_once_one_code_has_changed(make_engine, mixed, tmp_path):
    path, hits = shutil.copy(mixed, tmp_path / "copy.gguf"), []
    for change in (0, 0, 1):
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= change
        path.write_bytes(data)
        with make_engine(path, kv_cache_dir=tmp_path / "kv") as engine:
            hits.append(run(engine, random_ids(20), greedy(1))[0].num_cached_tokens)
    assert hits == [0, 16, 0]


def test_chat_stops_and_sampling_defaults_come_from_the_file(make_engine, tiny_copy):
    def edit(writer):
        writer.add_eot_token_id(checkpoints.END_OF_TURN)
        writer.add_sampling_temp(0.6)
        writer.add_array("tokenizer.ggml.suppress_tokens", [7])

    engine = make_engine(gguf_files.write(tiny_copy, tiny_copy / "m.gguf", edit=edit))
    chat, params = [{"role": "user", "content": "hé <end>"}], greedy(5, logprobs=0)
    ours, theirs = (
        e.chat(chat, params, use_tqdm=False)[0] for e in (engine, make_engine(tiny_copy))
    )
    assert (ours.prompt_token_ids, ours.text) == (theirs.prompt_token_ids, theirs.text)
    assert engine.get_default_sampling_params().temperature == 0.6
    assert run(engine, "a", greedy(3, logit_bias={7: 100, 8: 50}))[0].token_ids == [8] * 3
    ending = greedy(5, ignore_eos=False, allowed_token_ids=[checkpoints.END_OF_TURN])
    assert run(engine, "a", ending)[0].finish_reason == "stop"


def test_the_quantization_option_may_repeat_the_format_but_not_round_again(
    make_engine, mixed, tiny
):
    assert make_engine(mixed, quantization="gguf", load_format="gguf").max_model_len == 1024
    with pytest.raises(ValueError, match="in the format 'gguf'"):
        make_engine(mixed, load_format="safetensors")
    for model, asked, said in [
        (mixed, "int4", "already quantised"),
        (mixed, "awq", "is in the format 'gguf'"),
        (tiny, "awq", "is not quantised"),
    ]:
        with pytest.raises(ValueError, match=said):
            make_engine(model, quantization=asked)


def test_int4_gives_the_answer_of_the_rounded_weights(make_engine, tmp_path):
    folder = save(tmp_path)
    engine = make_engine(folder, quantization="int4", kv_cache_dtype="float32")
    assert error_from_transformers(engine, folder) > 0.01
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if weight.ndim == 2:
            weights[name] = round_to(weight, 4 if ".layers." in name else 6).dense()
    save_file(weights, rounded := tmp_path / "rounded", {"format": "pt"})
    rounded.replace(folder / "model.safetensors")
    assert error_from_transformers(engine, folder) < 1e-3


def test_int4_takes_a_third_of_the_memory(make_engine, tmp_path):
    folder = save(tmp_path, dtype=torch.bfloat16)
    engines = [make_engine(folder, backend="reference", quantization=q) for q in ("int4", None)]
    small, plain = (bytes_in(worker_of(engine).model) for engine in engines)
    assert 0.28 < small / plain < 0.32
