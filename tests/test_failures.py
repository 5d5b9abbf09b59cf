"""An error or a Ctrl-C at any stage of a step leaks nothing, and spoils no other answer."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from nanoserve import scheduler
from nanoserve.cache.manager import BlockManager
from nanoserve.cache.pool import BlockPool, LeastRecentlyUsed
from nanoserve.features.kv_policies import forward as policy_runner
from nanoserve.features.speculative.draft_model import DraftModel
from nanoserve.model.decoder import Decoder, Mlp
from nanoserve.policies.stored import Stored
from nanoserve.runner import sampler, worker
from nanoserve.scheduler import Scheduler
from nanoserve.session.request_group import RequestGroup
from nanoserve.session.session import Session
from nanoserve.text.tokenizer import Tokenizer
from tests.helpers import answer, assert_idle, greedy, random_ids, run
from tests.test_engine import ctrl_c, on_call

IDS = random_ids(23)
PROMPTS = [{"chunks": [IDS[:17], IDS[17:21], IDS[21:]]}, IDS[:17], IDS[:3]]
PARAMS = greedy(6, logprobs=1, stop="never")
POLICY = "blend+snapkv:budget=18,window=2,pool=3+kivi:bits=2,group=16,residual=0"
SETUPS = {
    "overlap": {"num_blocks": 9, "async_scheduling": True, "max_num_batched_tokens": 12},
    "drafts": {"num_blocks": 9, "num_speculative_tokens": 2},
    "policy": {"kv_policy": POLICY, "block_size": 16, "num_blocks": 24, "async_scheduling": True},
}
# In the order of a step. Each is a call that is made when its stage is half done.
STAGES = {
    "admit": (BlockPool, "share"),
    "allocate": (BlockPool, "take"),
    "hash": (BlockPool, "make_findable"),
    "prepare": (worker, "build_batch"),
    "forward": (Decoder, "embed"),  # its blocks are in the cache, and not yet written
    "sample": (sampler, "sampling_batch"),
    "wait": (worker.Launched, "wait"),
    "detokenize": (Tokenizer, "decode"),
    "commit": (BlockManager, "commit"),
    "finish": (Scheduler, "finish"),
    "free": (BlockPool, "release"),
    "report": (RequestGroup, "id_of"),
}
OWN_STAGES = {
    "overlap": {
        "preempt": (Scheduler, "_requeue"),
        "carry": (worker, "carry_tokens"),
        "cache": (LeastRecentlyUsed, "add"),
        "evict": (LeastRecentlyUsed, "evict"),
    },
    "drafts": {
        "draft": (DraftModel, "_chunk"),
        "extend": (Scheduler, "_with_drafts"),
        "verify": (scheduler, "common_length"),
    },
    "policy": {
        "prepare": (policy_runner, "build_batch"),
        "blend": (policy_runner.Blender, "run"),
        "layer": (Mlp, "__call__"),
        "compress": (Stored, "pack"),
    },
}
CASES = {
    f"{setup}-{stage}": (setup, *call)
    for setup in SETUPS
    for stage, call in (STAGES | OWN_STAGES[setup]).items()
}
del CASES["drafts-free"]  # a draft model frees its blocks in `forget`, whose errors are only logged


def out_of_memory():
    raise MemoryError


def start(make_engine, tiny, setup):
    """An engine with a request that is none of the failing call's."""
    drafter = tiny if setup == "drafts" else None
    engine = make_engine(speculative_model=drafter, **SETUPS[setup])
    engine.add_request(PROMPTS[0], PARAMS)
    return engine


def during_steps(patch, owner, name, action):
    """Do `action` before each call that a step makes."""
    original, advance, inside = getattr(owner, name), Session._advance, []

    def advancing(loop):
        inside.append(True)
        try:
            return advance(loop)
        finally:
            inside.pop()

    def patched(*args, **keywords):
        if inside:
            action()
        return original(*args, **keywords)

    patch.setattr(Session, "_advance", advancing)
    patch.setattr(owner, name, patched)


@pytest.mark.parametrize(("setup", "owner", "name"), CASES.values(), ids=CASES)
def test_a_failure_at_any_stage_leaks_nothing(make_engine, tiny, monkeypatch, setup, owner, name):
    engine, calls = start(make_engine, tiny, setup), []
    with monkeypatch.context() as patch:
        during_steps(patch, owner, name, lambda: calls.append(name))
        expected = list(map(answer, run(engine, PROMPTS, PARAMS)))

    for fail, number in [(out_of_memory, len(calls) // 2), (ctrl_c, len(calls) // 3)]:
        engine, seen = start(make_engine, tiny, setup), iter(range(10**6))

        def fail_once(fail=fail, number=number, seen=seen):
            if next(seen) == number:
                fail()

        with monkeypatch.context() as patch:
            during_steps(patch, owner, name, fail_once)
            with pytest.raises(KeyboardInterrupt if fail is ctrl_c else MemoryError):
                run(engine, PROMPTS, PARAMS)
        # This reads the cache first, where a half-written block would be.
        assert list(map(answer, run(engine, PROMPTS, PARAMS))) == expected
        (other,) = engine.step().finished
        assert_idle(engine)
        if other.finish_reason == "abort":  # the error struck as it took a token
            assert fail is out_of_memory and name in (
                "decode",
                "common_length",
                "commit",
                "finish",
                "release",
                "add",
            )
            assert other.logprobs == expected[0][1][0].logprobs[: len(other.token_ids)]
        else:
            assert answer(other) == expected[0]


@pytest.mark.parametrize("number", [1, 3])  # the last token comes with the output
@pytest.mark.parametrize(
    ("owner", "name"), [(BlockManager, "commit"), (RequestGroup, "take_deltas")]
)
def test_ctrl_c_loses_no_report(make_engine, monkeypatch, owner, name, number):
    engine, reports, interrupts = make_engine(), [], 0
    (expected,) = run(make_engine(), "abc", greedy(3))
    engine.add_request("abc", greedy(3))
    on_call(monkeypatch, owner, name, number, ctrl_c)
    while engine.has_unfinished_requests():
        try:
            reports.append(engine.step())
        except KeyboardInterrupt:
            interrupts += 1
    assert interrupts == 1 and [report.number for report in reports] == [1, 2, 3]
    assert [report.deltas[0].token_ids[0] for report in reports] == expected.token_ids
    assert list(map(answer, reports[-1].finished)) == [answer(expected)]


def test_an_abort_after_ctrl_c_is_reported_by_the_next_step(make_engine, monkeypatch):
    engine = make_engine()
    request_id = engine.add_request("abc", greedy())
    on_call(monkeypatch, BlockManager, "commit", 1, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    engine.abort_request(request_id)
    (out,) = engine.step().finished
    assert (len(out.token_ids), out.finish_reason) == (1, "abort")
    assert_idle(engine)


def test_threads_may_step_stream_abort_and_generate_at_once(make_engine):
    engine = make_engine(num_blocks=12, async_scheduling=True, speculative_model="ngram")
    params, together = greedy(12, allowed_token_ids=[64, 65, 66]), threading.Barrier(4)
    prompts = [random_ids(9, seed) for seed in range(12)]
    expected = [out.text for out in run(make_engine(), prompts, params)]
    batch_sizes = set()
    engine.session.watchers.append(lambda report, _: batch_sizes.add(len(report.plan.chunks)))

    def generate(prompt):
        return run(engine, prompt, params)[0].text

    def stream(prompt):
        return "".join(engine.stream(prompt, params))

    def step(prompt):
        own = engine.add_request(prompt, params)
        while True:
            for out in engine.step().finished:
                if out.request_id == own:
                    return out.text

    def abort(prompt):
        engine.abort_request(engine.add_request(prompt, greedy(30)))
        engine.reset_prefix_cache()
        return stream(prompt)

    def in_rounds(call):
        return [(together.wait(60), call(prompt))[1] for prompt in prompts]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(in_rounds, [generate, stream, step, abort])) == [expected] * 4
    assert max(batch_sizes) > 1
    assert_idle(engine)


def test_closing_from_another_thread_ends_a_call(make_engine, monkeypatch):
    engine = make_engine()
    closer = threading.Thread(target=engine.close)
    on_call(monkeypatch, Decoder, "embed", 3, lambda: (closer.start(), closer.join(0.05)))
    (out,) = run(engine, [1], greedy(1000))
    closer.join()
    assert out.finish_reason == "abort" and len(out.token_ids) >= 3
    assert_idle(engine)


def test_a_failure_in_one_threads_step_spares_the_others_request(make_engine, monkeypatch):
    engine, params = make_engine(), greedy(12, allowed_token_ids=range(60))
    stream = engine.stream("abc", params)
    first = next(stream)
    on_call(monkeypatch, Decoder, "embed", 2, out_of_memory)
    with ThreadPoolExecutor(1) as thread, pytest.raises(MemoryError):
        thread.submit(run, engine, "xyz", params).result()
    assert first + "".join(stream) == run(make_engine(), "abc", params)[0].text
    assert_idle(engine)


def test_an_abort_that_runs_out_of_memory_loses_no_block(make_engine, monkeypatch):
    engine = make_engine()
    aborted, _ = (engine.add_request(prompt, PARAMS) for prompt in PROMPTS[:2])
    engine.step()
    on_call(monkeypatch, BlockPool, "release", 2, out_of_memory)
    with pytest.raises(MemoryError):
        engine.abort_request(aborted)
    finished = []
    while engine.has_unfinished_requests():
        finished += engine.step().finished
    assert finished[0].finish_reason == "abort"
    assert answer(finished[1]) == answer(run(make_engine(), PROMPTS[1], PARAMS)[0])
    assert_idle(engine)
