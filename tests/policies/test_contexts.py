"""Requests that mark the same context share one compressed copy of it."""

import pytest

from nanoserve.features.kv_policies.chunk_work import ChunkWork
from tests.helpers import answer, assert_idle, evict_all, greedy, random_ids, run
from tests.policies import cases
from tests.policies.cases import options, short
from tests.server.serving import CHAT, TEXT, serve

CONTEXT = random_ids(203)
QUESTIONS = [{"prompt_token_ids": [*CONTEXT, q, q], "kv_boundary": 203} for q in range(4)]
PARAMS = greedy(3, logprobs=1)
COMPRESSORS = [cases.SNAP, cases.KIVI, cases.H2O, cases.INDEX, cases.INF_LLM, cases.SHADOW]


@pytest.fixture
def compressions(monkeypatch):
    """The ids of the requests that have compressed their context."""
    found, compress = set(), ChunkWork.compress

    def noting(work, *args):
        found.update([work.chunk.request_id] if work.at_boundary else [])
        return compress(work, *args)

    monkeypatch.setattr(ChunkWork, "compress", noting)
    return found


@pytest.mark.parametrize("policy", COMPRESSORS, ids=short)
def test_siblings_and_later_turns_use_one_copy(make_engine, deep, compressions, policy):
    apart = run(
        make_engine(deep, **options(policy, enable_prefix_caching=False)), QUESTIONS, PARAMS
    )
    assert len(compressions) == 4
    compressions.clear()
    engine, used = make_engine(deep, **options(policy)), []
    engine.session.watchers.append(lambda *_: used.append(engine.stats.kv_bytes_used))
    outputs = run(engine, QUESTIONS[:3], PARAMS) + run(engine, QUESTIONS[3], PARAMS)
    assert list(map(answer, outputs)) == list(map(answer, apart))
    assert [out.num_cached_tokens for out in outputs] == [0, 203, 203, 203]
    assert compressions == {"0"}
    assert max(used) < 3 * apart[0].metrics.kv_bytes_final
    assert_idle(engine)


@pytest.mark.parametrize("forget", [evict_all, lambda engine: engine.reset_prefix_cache()])
def test_a_context_that_is_gone_is_computed_again(make_engine, deep, forget):
    engine = make_engine(deep, num_blocks=99, kv_offloading_size=0.01, kv_policy=cases.INF_LLM)
    (first,) = run(engine, QUESTIONS[0], PARAMS)
    forget(engine)
    (again,) = run(engine, QUESTIONS[0], PARAMS)
    assert again.num_cached_tokens == 0 and answer(again) == answer(first)


def test_another_salt_boundary_or_token_is_another_context(make_engine, deep):
    engine = make_engine(deep, kv_policy=cases.H2O)
    changes = [
        {},
        {"cache_salt": "x"},
        {"kv_boundary": 202},
        {"prompt_token_ids": [0, *CONTEXT]},
        {},
    ]
    outputs = [run(engine, QUESTIONS[0] | change, PARAMS)[0] for change in changes]
    assert [out.num_cached_tokens for out in outputs] == [0, 0, 0, 0, 203]


DOCUMENT = "Ünïcode and all, this is a long document. " * 2


def turns(first, *more):
    return [*first, *({"role": "user", "content": text} for text in more)]


@pytest.mark.parametrize("as_part", [False, True])
def test_a_chat_marks_where_its_context_ends(make_engine, as_part):
    def chat(question, *more, **mark):
        if not as_part:
            return turns([{"role": "system", "content": DOCUMENT, **mark}], question, *more)
        parts = [{"type": "text", "text": DOCUMENT, **mark}, {"type": "text", "text": question}]
        return turns([{"role": "user", "content": parts}], *more)

    engine = make_engine(kv_policy=cases.SNAP)
    chats = [chat(*texts, kv_boundary=True) for texts in (["Who?"], ["Why?"], ["Who?", "And?"])]
    first, *later = engine.chat(chats, PARAMS)
    (boundary,) = {out.num_cached_tokens for out in later}
    assert engine.get_tokenizer().decode(first.prompt_token_ids[:boundary]).endswith(DOCUMENT)
    by_ids = {"prompt_token_ids": first.prompt_token_ids, "kv_boundary": boundary}
    assert answer(run(make_engine(kv_policy=cases.SNAP), by_ids, PARAMS)[0]) == answer(first)
    (unmarked,) = engine.chat(chat("Who?", kv_boundary=False), PARAMS)
    assert unmarked.prompt == first.prompt and answer(unmarked) != answer(first)


def test_a_bad_mark_is_refused(make_engine):
    engine, marked = make_engine(), {"role": "user", "content": "Hi", "kv_boundary": True}
    for chat, keywords, cause in [
        ([marked, marked], {}, "mark only one"),
        ([marked | {"kv_boundary": 5}], {}, "True or False"),
        ([marked], {"chat_template": "{{ 'Hello' }}"}, "drops the message"),
        ([marked], {"sampling_params": greedy(truncate_prompt_tokens=2)}, "does not work with"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            engine.chat(chat, **keywords)


def test_the_server_takes_a_boundary(make_engine):
    def cached(path, body):
        reply = served.answer(path, body | {"max_tokens": 1})
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    system = {"role": "system", "content": DOCUMENT, "kv_boundary": True}
    with serve(make_engine(kv_policy=cases.H2O)) as served:
        assert cached(CHAT, {"messages": turns([system], "Who?")}) == 0
        assert cached(CHAT, {"messages": turns([system], "Why?")}) > len(DOCUMENT)
        assert (
            cached(TEXT, {"prompt": [[*CONTEXT, q] for q in range(3)], "kv_boundary": 203}) == 406
        )
        for boundary in (999, "9", 0):
            status, text = served.ask(TEXT, {"prompt": "Hi", "kv_boundary": boundary})
            assert status == 400 and "kv_boundary" in text
