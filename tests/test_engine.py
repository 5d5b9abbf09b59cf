"""The calls of the engine, and what happens when they are cut short."""

import gc
import inspect
import pickle
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nanoserve
from nanoserve.cache.pool import BlockPool
from nanoserve.model.decoder import Decoder, Mlp
from nanoserve.request import Request
from tests.checkpoints import REAL
from tests.helpers import answer, assert_idle, greedy, random_ids, run, worker_of


def on_call(monkeypatch, owner, name, number, action):
    """Do `action` just before the given call of a method."""
    original, calls = getattr(owner, name), iter(range(1, 10**9))

    def patched(*args, **keywords):
        if next(calls) == number:
            action()
        return original(*args, **keywords)

    monkeypatch.setattr(owner, name, patched)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.hub
def test_a_real_model_answers():
    with nanoserve.LLM(model=REAL) as engine:
        assert run(engine, ["The capital of France is"], greedy(2))[0].text == " Paris."
        question = [{"role": "user", "content": "What is the capital of France?"}]
        (out,) = engine.chat(question, greedy(50, ignore_eos=False), use_tqdm=False)
        assert "Paris" in out.text and out.finish_reason == "stop"
        pieces = list(engine.stream(question, greedy(50, ignore_eos=False)))
        assert len(pieces) > 1 and "".join(pieces) == out.text


def test_every_form_of_prompt_gives_the_same_answer(make_engine):
    engine = make_engine()
    ids = engine.get_tokenizer().encode("hello")
    forms = [
        "hello",
        ids,
        tuple(ids),
        np.array(ids),
        {"prompt": "hello"},
        {"prompt_token_ids": ids},
    ]
    outputs = [run(engine, form, greedy())[0] for form in forms] + run(
        engine, iter(forms), greedy()
    )
    assert [out.prompt for out in outputs] == ["hello", None, None, None, "hello", None] * 2
    assert all(answer(out) == answer(outputs[0]) and out.prompt_token_ids == ids for out in outputs)
    assert run(engine, [], None) == []


def test_outputs_come_in_input_order_with_metrics(make_engine):
    engine = make_engine()
    outputs = run(engine, [[1] * 5, [2], [3]], [greedy(9), greedy(1), greedy(4)])
    assert [(out.request_id, len(out.token_ids)) for out in outputs] == [
        ("0", 9),
        ("1", 1),
        ("2", 4),
    ]
    metrics = outputs[0].metrics
    assert 0 < metrics.time_to_first_token < metrics.total_time
    assert metrics.kv_bytes_peak == metrics.kv_bytes_final == 4 * 4 * 512  # 13 tokens of KV
    assert (engine.stats.steps, engine.stats.generated_tokens) == (9, 14)
    assert pickle.loads(pickle.dumps(outputs)) == outputs


def test_the_progress_bar_shows_tokens_per_second(make_engine, capsys):
    make_engine().generate(["a", "b"], greedy())
    shown = capsys.readouterr()
    assert "2/2" in shown.err and "tok/s" in shown.err and shown.out == ""


def test_deltas_add_up_to_the_output(make_engine):
    engine, deltas, finished = make_engine(max_num_batched_tokens=3), [], []
    engine.add_request("héllo", greedy(30, n=2, temperature=1, logprobs=1))
    while engine.has_unfinished_requests():
        report = engine.step()
        deltas += report.deltas
        finished += report.finished
    (out,) = finished
    for completion in out.outputs:
        own = [delta for delta in deltas if delta.index == completion.index]
        assert "".join(delta.text for delta in own) == completion.text
        assert [token for delta in own for token in delta.token_ids] == completion.token_ids
        assert [row for delta in own for row in delta.logprobs] == completion.logprobs
        assert [delta.finish_reason for delta in own] == [None] * 29 + ["length"]
    assert engine.step().plan.chunks == ()


def test_abort_frees_at_once_and_is_reported_by_the_next_step(make_engine):
    engine = make_engine(max_num_seqs=1)
    running, waiting = (engine.add_request([1, 2], greedy(50)) for _ in range(2))
    engine.step()
    assert engine.stats.kv_bytes_used > 0
    for request_id in (running, waiting, running, "unknown"):
        engine.abort_request(request_id)
    assert_idle(engine)
    outputs = engine.step().finished
    assert [(len(out.token_ids), out.finish_reason) for out in outputs] == [
        (1, "abort"),
        (0, "abort"),
    ]
    assert engine.step().finished == []


def test_calls_that_interleave_lose_nothing(make_engine):
    engine, params = make_engine(), greedy(20, allowed_token_ids=range(60))
    expected = run(engine, "abc", params)[0].text
    stream = engine.stream("abc", params)
    first = next(stream)
    engine.add_request("abc", params)
    assert run(engine, "xyz", greedy(40))[0].finished
    assert engine.has_unfinished_requests()
    report = engine.step()
    assert report.finished[0].text == report.deltas[0].text == first + "".join(stream) == expected
    assert_idle(engine)


def test_dropping_a_stream_cancels_it(make_engine):
    engine = make_engine()
    engine.stream("never started", greedy(500))
    stream = engine.stream("abc", greedy(500))
    next(stream)
    assert engine.stats.kv_bytes_used > 0
    del stream
    assert_idle(engine)


def test_a_stream_collected_in_the_middle_of_a_step(make_engine, monkeypatch):
    engine = make_engine()
    streams = [engine.stream("abc", greedy(500))]
    next(streams[0])
    on_call(monkeypatch, BlockPool, "take", 1, streams.clear)
    assert len(run(engine, "xyz", greedy())[0].token_ids) == 8
    assert_idle(engine)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_step_that_dies_between_layers_leaves_no_half_written_block(
    make_engine, monkeypatch, error, overlap
):
    engine = make_engine(async_scheduling=overlap)
    worker_of(engine).model.fused = None  # so that there is a moment between layers
    prompt = random_ids(20)
    params = greedy(logprobs=1)
    expected = answer(run(make_engine(), prompt, params)[0])
    engine.add_request(prompt, params)
    on_call(
        monkeypatch,
        Mlp,
        "__call__",
        2 + 2 * overlap,
        ctrl_c if error is KeyboardInterrupt else lambda: 1 / 0,
    )
    with pytest.raises(error):
        run(engine, [prompt, prompt], params)
    assert engine.stats.kv_bytes_used == 0
    assert answer(run(engine, prompt, params)[0]) == expected
    assert [answer(out) for out in engine.step().finished] == [expected]
    assert_idle(engine)


@pytest.mark.parametrize(
    ("owner", "name"), [(BlockPool, "take"), (BlockPool, "release"), (Request, "append")]
)
def test_ctrl_c_in_bookkeeping_cancels_only_its_own_call(make_engine, monkeypatch, owner, name):
    engine, handler = make_engine(), signal.getsignal(signal.SIGINT)
    expected = answer(run(make_engine(), "mine", greedy(12))[0])
    engine.add_request("mine", greedy(12))
    on_call(monkeypatch, owner, name, 2, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        run(engine, ["a short one", "b"], [greedy(2), greedy(500)])
    assert signal.getsignal(signal.SIGINT) is handler
    finished = [out for _ in range(12) for out in engine.step().finished]
    assert [answer(out) for out in finished] == [expected]
    assert_idle(engine)


@pytest.mark.parametrize(("owner", "name"), [(BlockPool, "release"), (Decoder, "embed")])
def test_handlers_of_other_signals_may_raise_or_close_the_engine(
    make_engine, monkeypatch, owner, name
):
    engine, before = make_engine(), signal.getsignal(signal.SIGTERM)
    params = [greedy(2), greedy(500)]
    try:
        signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
        on_call(monkeypatch, owner, name, 2, lambda: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(ZeroDivisionError):
            run(engine, ["a short one", "b"], params)
        assert_idle(engine)
        signal.signal(signal.SIGTERM, lambda *_: engine.close())
        on_call(monkeypatch, owner, name, 2, lambda: signal.raise_signal(signal.SIGTERM))
        assert run(engine, ["a short one", "b"], params)[1].finish_reason == "abort"
    finally:
        signal.signal(signal.SIGTERM, before)


def test_with_overlap_a_stop_discards_the_token_in_flight(make_engine):
    engine = make_engine(async_scheduling=True)
    tokens = run(make_engine(), "abc", greedy())[0].token_ids
    for _ in range(2):
        assert run(engine, "abc", greedy(stop_token_ids=tokens[2:3]))[0].token_ids == tokens[:3]
        assert_idle(engine)
    assert engine.stats.generated_tokens == 6
    assert run(engine, "abc", greedy())[0].token_ids == tokens


def test_with_overlap_every_end_is_reported_by_the_next_step(make_engine):
    engine = make_engine(async_scheduling=True)
    ids = [engine.add_request([1, 2], greedy(50)) for _ in range(2)]
    engine.step()
    for request_id in ids:
        engine.abort_request(request_id)
        assert [(e.kind, e.request_id) for e in engine.step().events] == [("finished", request_id)]


def test_signatures_list_the_options():
    assert inspect.signature(nanoserve.Engine).parameters["max_num_seqs"].default == 256
    assert inspect.signature(nanoserve.SamplingParams).parameters["top_p"].default == 1


def test_threads_may_share_an_engine_or_have_one_each(make_engine):
    engines, prompts = [make_engine(), make_engine()], [random_ids(9, seed) for seed in range(8)]
    expected = [answer(out) for out in run(engines[0], prompts, greedy(30))]
    with ThreadPoolExecutor(4) as threads:
        outputs = threads.map(lambda i: run(engines[i % 2], prompts[i], greedy(30))[0], range(8))
        assert [answer(out) for out in outputs] == expected


def test_closing_or_dropping_an_engine_frees_its_memory(make_engine):
    closed, dropped = make_engine(), make_engine()
    runners = [weakref.ref(worker_of(engine)) for engine in (closed, dropped)]
    outputs = run(dropped, "abc", greedy(logprobs=1))
    closed.add_request("abc")
    closed.close()
    closed.close()
    del dropped
    gc.collect()
    assert [runner() for runner in runners] == [None, None] and outputs[0].finished
    assert_idle(closed)
    with pytest.raises(RuntimeError, match="closed"):
        run(closed, "abc", None)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.processes)])
def test_a_closed_engine_keeps_no_weights_through_its_features(make_engine, tmp_path, ranks):
    options = {"kv_cache_dir": tmp_path, "enable_lora": True, "tensor_parallel_size": ranks}
    engine = make_engine(backend="reference", **options)
    worker = worker_of(engine)
    kept = [weakref.ref(worker.model), weakref.ref(worker.kv), weakref.ref(worker.loader.weights)]
    del worker
    engine.close()
    gc.collect()
    assert [reference() for reference in kept] == [None] * 3


@pytest.mark.parametrize("option", ["kv_policy", "tool_call_parser"])
def test_a_bad_option_of_a_feature_is_refused_before_the_model_is_opened(make_engine, option):
    with pytest.raises(ValueError, match="nonsense"):
        make_engine("/missing", **{option: "nonsense"})


def test_an_unusable_kv_folder_is_refused_before_the_weights_are_read(make_engine, tiny_copy):
    (tiny_copy / "model.safetensors").unlink()
    with pytest.raises(OSError, match=r"kv_cache_dir .* is not a folder"):
        make_engine(tiny_copy, kv_cache_dir=tiny_copy / "config.json")


def test_reprs_say_what_a_debugger_should_show(make_engine, tiny):
    with make_engine(num_blocks=8, max_num_seqs=1) as engine:
        engine.add_request([1, 2, 3, 4, 5], greedy())
        engine.add_request([6], greedy())
        engine.step()
        parts = "Scheduler(1 running, 1 waiting), BlockPool(6 of 8 free, 1 findable)"
        assert repr(engine) == f"Engine({str(tiny)!r}, {parts})"
    assert repr(engine).endswith("closed)")
