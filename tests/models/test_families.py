"""What holds for every family, the built-in ones and a user's own."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from nanoserve import SamplingParams
from nanoserve.families import Llama, register_family, registry
from nanoserve.support.host import usable_cores
from tests import checkpoints
from tests.helpers import answer, assert_idle, greedy, random_ids, run

PROMPTS = [random_ids(40), [*random_ids(40)[:30], 1, 2], random_ids(6, seed=1)]
SEEDED = SamplingParams(seed=5, max_tokens=20, logprobs=2, top_p=0.9, presence_penalty=0.5)
PARAMS = [greedy(20, logprobs=2), SEEDED, greedy(30, logprobs=2, prompt_logprobs=2)]
each_family = pytest.mark.parametrize("family", registry.FAMILIES, ids=lambda f: f.model_type)


@pytest.mark.kernels
@each_family
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
@pytest.mark.sampled("auto-*", "fp8-llama", "fp8-gemma4_text")
def test_the_same_bits_however_they_are_computed(make_engine, tmp_path, family, kv_cache_dtype):
    model = checkpoints.save_family(tmp_path, family)

    def engine_with(**options):
        return make_engine(model, kv_cache_dtype=kv_cache_dtype, **options)

    plain = engine_with(enable_prefix_caching=False)
    alone = [answer(run(plain, *pair)[0]) for pair in zip(PROMPTS, PARAMS, strict=True)]
    blocks = -(
        -plain.session.limits.layout.blocks_to_run(61) // len(plain.session.limits.layout.windows)
    )
    engines = [
        engine_with(max_num_batched_tokens=1, num_threads=1),
        engine_with(max_num_batched_tokens=7, block_size=8, async_scheduling=True),
        engine_with(block_size=32, num_threads=usable_cores()),
        engine_with(num_blocks=2 * blocks - 1, max_num_batched_tokens=16),
    ]
    for engine in engines * 2:  # cold, then warm
        assert [answer(out) for out in run(engine, PROMPTS, PARAMS)] == alone
        assert_idle(engine)
    assert engines[0].stats.cached_tokens > 0
    crowded = engine_with(num_blocks=blocks + 2, async_scheduling=True)
    outputs = run(crowded, [[1], [2], [3], [4], *PROMPTS], [greedy(30)] * 4 + PARAMS)
    assert [answer(out) for out in outputs[4:]] == alone and crowded.stats.preemptions > 0
    assert [answer(o) for o in outputs[:4]] == [
        answer(run(plain, [i + 1], greedy(30))[0]) for i in range(4)
    ]


@each_family
def test_dummy_weights_and_no_tensor_left_unread(make_engine, tmp_path, family, caplog):
    model = checkpoints.save_family(tmp_path, family, layers=2)
    make_engine(model)
    assert "no use for" not in caplog.text
    (out,) = run(make_engine(model, load_format="dummy"), [1, 2], greedy(logprobs=0))
    assert -100 < out.outputs[0].cumulative_logprob <= 0


def test_the_manuals_own_family_loads(make_engine, tiny_copy, monkeypatch):
    monkeypatch.setattr(registry, "FAMILIES", list(registry.FAMILIES))
    tensors = load_file(tiny_copy / "model.safetensors")
    renamed = {name.replace(".mlp.", ".feed_forward."): x.clone() for name, x in tensors.items()}
    for name in [name for name in renamed if name.endswith("norm.weight")]:
        renamed[name] -= 1
    save_file(renamed, tiny_copy / "model.safetensors")
    checkpoints.edit_json(tiny_copy / "config.json", architectures=["AcmeForCausalLM"])
    with pytest.raises(ValueError, match=r"AcmeForCausalLM.*supported are.*BloomForCausalLM"):
        make_engine(tiny_copy)

    manual = (Path(__file__).parents[2] / "docs" / "models.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], {})
    ours, plain = (run(make_engine(*model), "abc", greedy())[0] for model in ([tiny_copy], []))
    assert ours.token_ids == plain.token_ids


def test_a_family_must_be_one_and_name_its_architectures():
    with pytest.raises(TypeError, match="subclass of Llama"):
        register_family(dict)
    with pytest.raises(TypeError, match="must state its architectures"):
        register_family(type("Nameless", (Llama,), {}))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda config: replace(config, activation="relu"), "one of silu, gelu, gelu_tanh"),
        (lambda c: replace(c, layers=(replace(c.layers[0], window=0),) * 2), "window must be"),
    ],
)
def test_what_a_family_returns_is_checked(make_engine, monkeypatch, spoil, message):
    read = Llama.read_config
    monkeypatch.setattr(Llama, "read_config", lambda *args: spoil(read(*args)))
    with pytest.raises(ValueError, match=message):
        make_engine()
