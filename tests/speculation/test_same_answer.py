"""Speculation changes no bit, whatever is proposed."""

import gc
import itertools
import re
import signal
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models

from nanoserve import DraftRequest, Engine, SamplingParams
from nanoserve.features.speculative.ngram import NgramProposer
from tests import checkpoints
from tests.helpers import answer, assert_idle, greedy, random_ids, run

PROMPTS = [random_ids(9), [*random_ids(9), 1, 2], [7], [1, 2, 3] * 4]
SEEDED = SamplingParams(seed=3, max_tokens=25, ignore_eos=True, logprobs=2)
PARAMS = [
    greedy(25, logprobs=2, prompt_logprobs=1),
    replace(SEEDED, temperature=1.7, top_p=0.9, n=2),
    replace(SEEDED, temperature=0.3, frequency_penalty=0.8, repetition_penalty=1.4, top_k=9),
    replace(SEEDED, allowed_token_ids=[1, 2, 3], stop_token_ids=[3], min_tokens=14),
]


def answers(engine, prompts=PROMPTS, params=PARAMS):
    result = [answer(out) for out in run(engine, prompts, params)]
    assert_idle(engine)
    return result


class Scripted:
    """Knows the true continuations, and passes each through `spoil`."""

    def __init__(self, outputs, spoil):
        self.truths = [out.prompt_token_ids + c.token_ids for out in outputs for c in out.outputs]
        self.spoil = spoil

    def propose(self, requests):
        for request in requests:
            known = list(request.token_ids)
            truth = next((t for t in self.truths if t[: len(known)] == known), [])
            yield self.spoil(truth[len(known) :])

    def forget(self, request_id):
        pass


def wrong_at(position):
    return lambda truth: [token ^ (i == position) for i, token in enumerate(truth)]


SPOILERS = {
    **{f"wrong at {i}": wrong_at(i) for i in range(5)},
    "junk": lambda truth: [*truth[:1], 259, -1, None],
    "no integers": lambda truth: [*truth[:1], 1.5],
    "endless": lambda truth: itertools.chain(truth[:2], itertools.repeat(1)),
    "tensor": torch.tensor,
    "list of tensors": lambda truth: list(torch.tensor(truth)),
}


@pytest.mark.parametrize("spoil", SPOILERS)
def test_scripted_proposers_change_no_bit(make_engine, spoil):
    plain = run(make_engine(), PROMPTS, PARAMS)
    engine = make_engine(
        speculative_model=Scripted(plain, SPOILERS[spoil]), num_speculative_tokens=4
    )
    for _ in range(2):  # the second time from the cache, where no rejected token may be
        assert answers(engine) == [answer(out) for out in plain]
    assert engine.stats.draft_tokens > 0
    assert engine.stats.accepted_tokens > 0 or spoil == "wrong at 0"


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_blocks": 11},
        {"max_num_batched_tokens": 7, "async_scheduling": True},
        {"backend": "reference"},
    ],
    ids=str,
)
def test_a_model_drafting_for_itself_has_every_draft_accepted(
    make_engine, tmp_path, family, options
):
    model = checkpoints.save(
        tmp_path, family, **({"sliding_window": 6, "head_dim": 16} if family == "gemma2" else {})
    )
    engine = make_engine(model, speculative_model=model, num_speculative_tokens=3, **options)
    params = [*PARAMS[:3], replace(PARAMS[3], stop_token_ids=None)]
    plain = run(make_engine(model), PROMPTS, params)
    for _ in range(2):
        outputs = run(engine, PROMPTS, params)
        assert [out.token_ids for out in outputs] == [out.token_ids for out in plain]
        assert "backend" in options or list(map(answer, outputs)) == list(map(answer, plain))
    stats = engine.stats
    assert stats.accepted_tokens == stats.draft_tokens > 10 and stats.cached_tokens > 0
    assert (stats.preemptions > 0) == ("num_blocks" in options)


@pytest.mark.parametrize("proposer", ["ngram", "other model"])
@pytest.mark.parametrize("length", [None, 5])
@pytest.mark.parametrize("overlap", [False, True])
def test_real_proposers_change_no_bit(make_engine, tmp_path, proposer, length, overlap):
    if proposer != "ngram":  # its context ends before the requests do
        sizes = {
            "vocab_size": 259,
            "num_hidden_layers": 1,
            "hidden_size": 8,
            "max_position_embeddings": 20,
        }
        proposer = checkpoints.save(tmp_path, **sizes)
        checkpoints.save_byte_tokenizer(proposer)
    engine = make_engine(
        speculative_model=proposer,
        num_speculative_tokens=length,
        async_scheduling=overlap,
        max_num_seqs=2,
    )
    assert answers(engine) == answers(make_engine())
    assert 0 < engine.stats.accepted_tokens < engine.stats.draft_tokens


def test_a_seeded_request_repeats_beside_an_unseeded_one(make_engine, tiny):
    engine = make_engine(speculative_model=tiny, num_speculative_tokens=4)
    (alone,) = answers(engine, PROMPTS[0], SEEDED)
    (first, ours), (second, again) = (
        answers(engine, [PROMPTS[0]] * 2, [replace(SEEDED, seed=None), SEEDED]) for _ in range(2)
    )
    assert ours == again == alone and alone != first != second
    assert engine.stats.accepted_tokens > 0


@pytest.mark.hub
def test_real_weights_copy_faster_with_the_same_bits():
    prompt, params = "red green blue yellow black white. " * 3 + "red green", greedy(20, logprobs=1)
    engine = Engine(checkpoints.REAL, speculative_model="ngram")
    assert answers(engine, prompt, params) == answers(Engine(checkpoints.REAL), prompt, params)
    assert engine.stats.steps < 10


def test_samples_follow_the_targets_distribution(make_engine, tiny):
    class AlwaysFive(Scripted):
        def propose(self, requests):
            return [[5, 5]] * len(requests)

    engine = make_engine(speculative_model=AlwaysFive([], None), num_speculative_tokens=2)
    tokens = [5, 6]
    params = SamplingParams(n=4000, seed=1, max_tokens=3, allowed_token_ids=tokens, temperature=2)
    drawn = [tuple(c.token_ids) for c in run(engine, [1], params)[0].outputs]
    chi_square = 0
    for path in itertools.product(tokens, repeat=3):
        rows = (checkpoints.oracle_logprobs(tiny, [1, *path[:2]])[:, tokens] / 2).softmax(-1)
        expected = 4000 * rows[range(3), [tokens.index(token) for token in path]].prod()
        chi_square += (drawn.count(path) - expected) ** 2 / expected
    assert chi_square < 29.9  # seven degrees of freedom exceed this once in 10,000
    assert 100 < engine.stats.accepted_tokens < engine.stats.draft_tokens


@pytest.mark.parametrize("stop", ["EOS", "stop_token_ids"])
def test_a_stop_among_accepted_drafts_ends_there(make_engine, tiny_copy, stop):
    prompt = [1, 2, 3, 4, 5]
    tokens = run(make_engine(), prompt, greedy())[0].token_ids
    if stop == "EOS":
        checkpoints.edit_json(tiny_copy / "generation_config.json", eos_token_id=tokens[2])
    engine = make_engine(tiny_copy, speculative_model=tiny_copy, num_speculative_tokens=4)
    stopping = {"ignore_eos": False} if stop == "EOS" else {stop: tokens[2:3]}
    (out,) = run(engine, prompt, greedy(**stopping, logprobs=0))
    assert (out.token_ids, len(out.logprobs), out.finish_reason) == (tokens[:3], 3, "stop")
    assert (engine.stats.generated_tokens, engine.stats.accepted_tokens) == (3, 2)
    assert run(engine, prompt + tokens, greedy(1))[0].num_cached_tokens == 4


@pytest.mark.parametrize(("target", "draft"), [(64, 72), (72, 64)])
def test_heads_padded_differently_work(make_engine, tmp_path, target, draft):
    target, draft = (
        checkpoints.save(tmp_path / str(size), vocab_size=size) for size in (target, draft)
    )
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(60)}, "w0"))
    for folder in (target, draft):
        tokenizer.save(str(folder / "tokenizer.json"))
    engine = make_engine(target, speculative_model=draft, num_speculative_tokens=3)
    last = engine.session.limits.vocab_size - 1
    params = greedy(60, temperature=3, seed=1, logit_bias={last: 2}, repetition_penalty=1.1)
    assert answers(engine, [1, last], params) == answers(make_engine(target), [1, last], params)
    assert engine.stats.draft_tokens > 50


def test_bad_options_are_refused(make_engine, tiny_copy, tmp_path):
    checkpoints.sentencepiece_tokenizer().save(str(tiny_copy / "tokenizer.json"))
    for options, message in [
        ({"speculative_model": tiny_copy}, "another tokenizer"),
        ({"speculative_model": checkpoints.save(tmp_path / "bare")}, "no tokenizer.json"),
        ({"speculative_model": ""}, "'ngram' or a model"),
        ({"speculative_model": object()}, "propose and forget"),
        ({"num_speculative_tokens": 2}, "needs a speculative_model"),
        ({"speculative_model": "ngram", "num_speculative_tokens": 65}, "from 1 to 64"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            make_engine(**options)


def test_a_draft_model_shares_the_memory_budget_and_is_freed(make_engine, tiny):
    engine = make_engine(speculative_model=tiny, kv_cache_memory_bytes=40 * 4 * 512)
    assert engine.max_model_len == 80
    proposer = weakref.ref(engine.session.scheduler.drafters[-1].proposer)
    engine.close()
    gc.collect()
    assert proposer() is None


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_failure_while_drafting_leaks_nothing(make_engine, tiny, monkeypatch, error):
    engine = make_engine(speculative_model=tiny, num_speculative_tokens=3)
    draft = engine.session.scheduler.drafters[-1].proposer
    with monkeypatch.context() as patch, pytest.raises(error):
        fail = signal.raise_signal if error is KeyboardInterrupt else lambda _: 1 / 0
        patch.setattr(draft, "_compute", lambda plan: fail(signal.SIGINT))
        run(engine, PROMPTS, PARAMS)
    assert not draft.blocks.pool.blocks  # nothing half written is left
    assert answers(engine) == answers(make_engine())
    assert draft.blocks.pool.num_free == draft.blocks.pool.size


def test_the_manuals_proposer_works(make_engine):
    manual = (Path(__file__).parents[2] / "docs" / "speculation.md").read_text("utf-8")
    scope = {}
    exec(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[-1], scope)
    engine = make_engine(speculative_model=scope["Stutter"]())
    run(engine, [4], greedy(allowed_token_ids=[4]))
    assert engine.stats.accepted_tokens == engine.stats.draft_tokens > 0


def test_ngram_prefers_the_longest_match_and_follows_loops():
    def guess(*histories):
        proposer = NgramProposer()
        for tokens in histories:
            asked = DraftRequest(request_id="", token_ids=tokens, prompt_length=0, max_drafts=3)
            (drafts,) = proposer.propose([asked])
        return drafts

    assert guess((1, 2, 3, 4, 5, 9, 2, 3, 7, 1, 2, 3)) == [4, 5, 9]
    assert guess((1, 2), (1, 2, 1), (1, 2, 1, 2)) == [1, 2, 1]
    assert guess((1, 2, 3)) == []
    # What was indexed is not read again: a rescan would find 8, 8 near the start.
    assert guess((1, 2, 3, 4), (8, 8, 3, 4, 8, 8)) == []
