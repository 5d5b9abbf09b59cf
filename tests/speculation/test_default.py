"""`speculative_model="auto"` and `"self"`: where they apply, what they gain, and what they keep."""

import gc
import logging
import signal
import threading
import weakref
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

from nanoserve import Engine, SamplingParams
from nanoserve.features.speculative import copy_keeper, step_times
from nanoserve.features.speculative.model_copy import ModelCopy
from tests import checkpoints
from tests.helpers import answer, assert_idle, greedy, random_ids, run, worker_of
from tests.lora import adapters
from tests.models.test_families import PARAMS, PROMPTS, each_family
from tests.server.serving import TEXT, serve, wait_for

COPY = ModelCopy.__module__
SAMPLED = SamplingParams(seed=3, max_tokens=40, logprobs=1, ignore_eos=True)


def copy_of(engine):
    return next((hook for hook in worker_of(engine).hooks if isinstance(hook, ModelCopy)), None)


@pytest.fixture
def start(make_engine):
    """With integer arithmetic, which a copy needs."""
    return lambda *model, **options: make_engine(*model, kv_cache_dtype="auto", **options)


@pytest.fixture
def any_size_pays(monkeypatch):
    monkeypatch.setattr(copy_keeper, "LEAST_WEIGHTS", 0)
    monkeypatch.setattr(copy_keeper, "STEPS_BEFORE_COPYING", 5)


@pytest.mark.parametrize(
    ("options", "has_drafts"),
    [
        ({}, True),
        ({"speculative_model": None}, True),
        ({"speculative_model": "none"}, False),
        ({"backend": "reference"}, False),
    ],
    ids=str,
)
def test_drafts_are_the_default_where_they_change_no_bit(tiny, options, has_drafts):
    engine = Engine(tiny, kv_cache_dtype="float32", **options)
    run(engine, [1, 2] * 4, greedy(30, allowed_token_ids=[7]))
    assert (engine.stats.steps < 15) == has_drafts == bool(engine.stats.accepted_tokens)


@pytest.mark.gpu_sim
@pytest.mark.parametrize("invariant", [False, True])
def test_triton_has_them_only_if_it_is_batch_invariant(make_engine, invariant):
    options = {"batch_invariant": invariant, "num_blocks": 16, "speculative_model": "auto"}
    engine = make_engine(backend="triton", **options)
    run(engine, [7] * 8, greedy(4, allowed_token_ids=[7]))
    assert bool(engine.stats.accepted_tokens) == invariant


def test_an_earlier_answer_drafts_for_its_own_salt_alone(make_engine):
    def steps(engine, salt):
        before = engine.stats.steps
        (output,) = run(engine, {"prompt_token_ids": [1, 2, 3], "cache_salt": salt}, SAMPLED)
        assert answer(output) == expected
        return engine.stats.steps - before

    expected = answer(run(make_engine(), [1, 2, 3], SAMPLED)[0])
    engine = make_engine(speculative_model="auto")
    first, again, stranger = (steps(engine, salt) for salt in "aab")
    engine.reset_prefix_cache()
    assert again < 20 < 30 < min(first, stranger, steps(engine, "a"))


@pytest.mark.parametrize("batch", [1, 4, 8])
def test_costs_recover_from_a_slow_spell_and_from_a_wrong_first_guess(
    make_engine, monkeypatch, batch
):
    """The clock is made up. At first a further row costs nearly a whole step, and then little."""
    engine = make_engine(speculative_model="auto", max_model_len=1024)
    worker = worker_of(engine)
    machine = {"now": 0.0, "row": 0.9}

    def launch(plan, previous, launch=worker.launch):
        machine["now"] += 1 + machine["row"] * (plan.num_tokens - 1)
        return launch(plan, previous)

    def steps_for(tokens):
        before = engine.stats.steps
        run(engine, [[7]] * batch, greedy(tokens, allowed_token_ids=[7], detokenize=False))
        return engine.stats.steps - before

    monkeypatch.setattr(worker, "launch", launch)
    monkeypatch.setattr(step_times, "clock", lambda: machine["now"])
    steps_for(300)
    machine["row"] = 0.01
    steps_for(1000)
    assert steps_for(300) < 150


@pytest.mark.parametrize("salt", [None, "mine"])
def test_a_servers_answer_drafts_for_later_ones_only_under_a_salt(make_engine, salt):
    body = {
        "prompt": [1, 2, 3],
        "seed": 3,
        "max_tokens": 40,
        "ignore_eos": True,
        "cache_salt": salt,
    }
    with serve(make_engine(speculative_model="auto")) as served:
        first = served.answer(TEXT, body)["choices"]
        steps = served.engine.stats.steps
        assert served.answer(TEXT, body)["choices"] == first
        assert (served.engine.stats.steps - steps < 25) == bool(salt)


def test_a_busy_batch_gets_no_drafts(make_engine):
    engine = make_engine(speculative_model="auto")
    run(engine, [[7, 7, 7]] * 8, greedy(20, allowed_token_ids=[7]))
    assert engine.stats.draft_tokens == 0


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"backend": "reference"}, "backend='reference'"),
        ({"kv_cache_dtype": "float32"}, "float32 arithmetic"),
        ({"quantization": "int8"}, "quantised weights"),
        ({"kv_policy": "snapkv"}, "a kv_policy"),
    ],
    ids=str,
)
def test_a_copy_that_cannot_work_is_refused_if_it_is_asked_for(make_engine, options, named):
    with pytest.raises(ValueError, match=f"this engine has {named}"):
        make_engine(speculative_model="self", **{"kv_cache_dtype": "auto"} | options)


def test_a_small_model_gets_no_copy_and_the_start_up_line_says_so(start, caplog):
    with caplog.at_level(logging.INFO, "nanoserve"):
        assert copy_of(start(speculative_model="auto")) is None
    assert "; drafts come from lookup; " in caplog.text


@pytest.mark.kernels
class TestTheCopy:
    @each_family
    def test_it_changes_no_bit_and_mostly_agrees(self, start, tmp_path, family):
        model = checkpoints.save_family(tmp_path, family, layers=4)
        plain = start(model)
        if copy_keeper.obstacle_to_copy(worker_of(plain).resolved):
            with pytest.raises(ValueError, match=r"has (experts|recurrent layers)"):
                start(model, speculative_model="self")
            return
        expected = list(map(answer, run(plain, PROMPTS, PARAMS)))
        for count in (None, 3):
            engine = start(model, speculative_model="self", num_speculative_tokens=count)
            assert list(map(answer, run(engine, PROMPTS, PARAMS))) == expected
            assert_idle(engine)
        assert engine.stats.accepted_tokens > engine.stats.draft_tokens / 4

    @pytest.mark.parametrize("bits", [4, 6])
    def test_its_weights_are_within_a_step_of_the_models(self, start, bits):
        from nanoserve.features.quantized.cpu.copies import copy_in_fewer_bits

        worker = worker_of(start())
        layer = worker.model.layers[0].mlp.down  # its 88 inputs end in the middle of a run
        copied = copy_in_fewer_bits(layer, bits, worker.backend.empty)
        outputs = torch.arange(layer.width, dtype=torch.int32)
        exact = layer.rows(outputs)
        step = (exact.max() - exact.min()) / (2**bits - 1)
        assert 0 < (copied.rows(outputs) - exact).abs().max() < step * 0.6

    def test_it_writes_nothing_into_the_pool(self, start):
        engine = start(speculative_model="self", num_speculative_tokens=9, num_blocks=32)
        copy = copy_of(engine)
        pool = worker_of(engine).kv[:, :32]
        guess = copy.guess
        unchanged = []

        def watched(chunks):
            before = pool.clone()
            guesses = guess(chunks)
            unchanged.append(pool.equal(before))
            return guesses

        copy.guess = watched
        run(engine, [random_ids(length) for length in (3, 4, 5, 6)], SAMPLED.clone())
        assert len(unchanged) > 20 and all(unchanged)

    def test_a_tight_pool_tiers_adapters_and_grammars_stay_right(self, start, tiny, tmp_path):
        lora = adapters.save(tiny, tmp_path)[0]
        regex = {"regex": r"([(]=[)]|[a-z])+"}
        params = [
            SAMPLED,
            SamplingParams(seed=1, max_tokens=30, structured_outputs=regex),
            PARAMS[1],
        ]

        def answers(engine):
            options = {"use_tqdm": False, "lora_request": [lora, None, lora]}
            return list(map(answer, engine.generate(PROMPTS, params, **options)))

        expected = answers(start(enable_lora=True))
        options = {"num_blocks": 26, "kv_offloading_size": 0.01, "async_scheduling": True}
        engine = start(enable_lora=True, speculative_model="self", **options)
        assert answers(engine) == answers(engine) == expected
        stats = engine.stats
        assert stats.preemptions and stats.host_hit_tokens
        assert stats.accepted_tokens > stats.forced_tokens

    def test_it_follows_new_weights_and_goes_when_the_engine_sleeps(self, start, tiny, tmp_path):
        torch.manual_seed(5)
        old = load_file(tiny / "model.safetensors")
        new = {name: x[torch.randperm(len(x))] for name, x in old.items()}
        plain = start()
        engine = start(speculative_model="self", num_speculative_tokens=1)
        for each in (plain, engine):
            each.update_weights(new)
        assert answer(run(engine, [1], SAMPLED)[0]) == answer(run(plain, [1], SAMPLED)[0])
        assert engine.stats.accepted_tokens > engine.stats.draft_tokens / 2
        kept = [weakref.ref(copy_of(engine)), weakref.ref(worker_of(engine).kv)]
        engine.sleep()
        assert [reference() for reference in kept] == [None, None]

    def test_by_default_it_is_made_only_after_some_small_steps(self, start, any_size_pays, caplog):
        with caplog.at_level(logging.INFO, "nanoserve"):
            engine = start(speculative_model="auto")
        assert "and from a 4-bit copy of 0.0 MB once that pays; " in caplog.text
        keeper = engine.session.scheduler.drafters[0]._want_copy.__self__
        run(engine, [[token] for token in range(9)], greedy(20))  # a busy batch does not count
        run(engine, [1], greedy(4))
        assert keeper.thread is None
        (before,) = run(engine, [1], SAMPLED)
        keeper.thread.join()
        engine.reset_prefix_cache()
        steps = engine.stats.steps
        assert answer(run(engine, [1], SAMPLED)[0]) == answer(before)
        assert engine.stats.steps - steps < 25

    def test_ctrl_c_during_its_grammars_mask_loses_nothing(self, start, monkeypatch):
        params = SamplingParams(seed=1, max_tokens=12, structured_outputs={"regex": "[a-z]+"})
        expected = answer(run(start(), [1], params)[0])
        engine = start(speculative_model="self", num_speculative_tokens=3)
        engine.add_request([1], params)
        engine.step()
        grammar = engine.session.scheduler.running["0"].grammar

        def interrupted(*arguments, after=grammar._after):
            monkeypatch.undo()
            signal.raise_signal(signal.SIGINT)
            return after(*arguments)

        monkeypatch.setattr(grammar, "_after", interrupted)
        with pytest.raises(KeyboardInterrupt):
            engine.step()
        (output,) = [output for _ in range(20) for output in engine.step().finished]
        assert answer(output) == expected

    @pytest.mark.parametrize("failing", ["threading.Thread.start", f"{COPY}._copy_of"])
    def test_an_engine_goes_on_if_it_cannot_be_made(
        self, start, any_size_pays, monkeypatch, caplog, failing
    ):
        expected = answer(run(start(), [1], SAMPLED)[0])
        engine = start(speculative_model="auto")
        monkeypatch.setattr(failing, Mock(side_effect=RuntimeError("no more")))
        assert answer(run(engine, [1], SAMPLED)[0]) == expected
        wait_for(lambda: "could not be made" in caplog.text)

    def test_its_thread_gives_up_if_the_engine_sleeps(self, start, any_size_pays, monkeypatch):
        engine = start(speculative_model="auto")
        go_on = threading.Event()
        copy_linear = Mock(side_effect=lambda layer, *_: go_on.wait(60) and layer)
        copy_of(engine)._copy_linear = copy_linear
        run(engine, [1], SAMPLED)
        wait_for(lambda: copy_linear.called)
        engine.sleep()
        go_on.set()
        engine.session.scheduler.drafters[0]._want_copy.__self__.thread.join()
        assert copy_linear.call_count == 4  # the first layer's

    def test_it_leaves_the_pool_its_memory(self, start, any_size_pays, monkeypatch):
        monkeypatch.setattr(copy_keeper, "available_memory", lambda: 10_000_000)
        sizes = (5_000_000, 9_950_000)
        engines = [start(speculative_model="auto", kv_cache_memory_bytes=size) for size in sizes]
        assert [bool(copy_of(engine)) for engine in engines] == [True, False]

    def test_it_is_not_made_without_free_memory(self, start, any_size_pays, monkeypatch):
        engine = start(speculative_model="auto")
        monkeypatch.setattr(copy_keeper, "available_memory", lambda: 1000)
        run(engine, [1], SAMPLED)
        assert engine.session.scheduler.drafters[0]._want_copy.__self__.thread is None

    def test_a_dropped_engine_frees_it_at_once(self, start):
        engine = start(speculative_model="self")
        run(engine, [1], SAMPLED)
        copy = weakref.ref(copy_of(engine))
        gc.disable()
        try:
            del engine
            assert copy() is None
        finally:
            gc.enable()
