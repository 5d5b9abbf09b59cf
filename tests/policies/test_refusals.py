"""What cannot work is refused with its reason, and a faulty policy leaves the engine whole."""

import pytest

from nanoserve.policies import DecodeReader, Evictor, Quest, SnapKV
from tests import checkpoints
from tests.helpers import answer, assert_idle, greedy, run
from tests.policies import cases
from tests.policies.cases import CHUNKS, IDS


@pytest.mark.parametrize(
    ("policy", "others", "reason"),
    [
        ("snapk", {}, "snapkv"),
        ("", {}, "a KV policy"),
        ("snapkv:buget=9", {}, "budget"),
        ("snapkv:budget", {}, "must be option=number"),
        ("snapkv:budget=9,budget=9", {}, "once"),
        ("snapkv:budget=8", {}, "snapkv: budget must be .*32"),
        ("snapkv:budget=-08", {}, "snapkv: budget must be"),
        ("snapkv:budget=64.5", {}, "budget must be an integer"),
        ("snapkv:pool=4", {}, "pool must be odd"),
        ("kivi:bits=3", {}, "2 or 4"),
        ("blend:ratio=2", {}, "ratio"),
        ("streamingllm:rolling=0", {}, "rolling"),
        (SnapKV, {}, "a policy object"),
        ([], {}, "a policy object"),
        ("snapkv+pyramidkv", {}, "both do eviction"),
        ("inf_llm+quest", {}, "both do sparse decode"),
        ("snapkv+retr_attn:index=true", {}, "both do eviction"),
        ("h2o+blend", {}, "must see every query"),
        ("h2o+kivi:group=16", {"block_size": 16}, "packed KV"),
        ("shadowkv+kivi:group=16", {"block_size": 16}, "packed KV"),
        ("h2o:budget=8,recent=9", {}, "recent must be"),
        ("inf_llm:unit=2", {}, "representatives"),
        ("retr_attn:index=1", {}, "index"),
        ("retr_attn:scan=2", {}, "needs index=true"),
        ("a_shape+minference", {}, "both do sparse prefill"),
        ("streamingllm+quest", {}, "rolling=false"),
        ("blend+tri_shape", {}, "two ways"),
        ("kivi", {"block_size": 32}, "must divide the model's head size"),
        ("kivi:group=16", {}, "multiple of kivi's group"),
        ("kivi:group=16", {"block_size": 16, "kv_cache_dtype": "fp8"}, "no more tokens"),
        ("quest", {}, "multiple of quest's page"),
        ("snapkv", {"max_num_batched_tokens": 31}, "up to 32 tokens together"),
        ("minference:span=6,tile=2", {}, "multiple of block_size"),
    ],
)
def test_a_bad_policy_is_refused_at_construction(make_engine, policy, others, reason):
    with pytest.raises((TypeError, ValueError), match=reason):
        make_engine(kv_policy=policy, **others)


@pytest.mark.parametrize(
    ("family", "policy", "reason"),
    [
        ("bloom", "snapkv", "ALiBi"),
        ("gpt2", "blend", "learned positions"),
        ("mistral", "snapkv", "this model has none"),
        ("gemma2", "blend", "documents whole"),
    ],
)
def test_so_is_one_that_does_not_suit_the_model(make_engine, tmp_path, family, policy, reason):
    kind = type("Family", (), {"model_type": family})
    with pytest.raises(ValueError, match=reason):
        make_engine(checkpoints.save_family(tmp_path, kind, layers=2), kv_policy=policy)


@pytest.mark.parametrize(
    ("policy", "prompt", "scored", "reason"),
    [
        (cases.SNAP, {"prompt_token_ids": IDS, "kv_boundary": 71}, None, "kv_boundary"),
        (cases.SNAP, {"prompt_token_ids": IDS, "kv_boundary": "9"}, None, "kv_boundary"),
        (cases.SNAP, {"chunks": []}, None, "empty"),
        (cases.SNAP, {"chunks": [IDS, [1.5]]}, None, "token id"),
        (cases.SNAP, IDS * 2, None, "copies that the kv_policy makes"),
        ("blend", {"chunks": CHUNKS}, 1, "no prompt_logprobs"),
        (cases.MINFERENCE, IDS, 1, "no prompt_logprobs"),
    ],
)
def test_a_bad_prompt_queues_nothing(make_engine, policy, prompt, scored, reason):
    engine = make_engine(kv_policy=policy, num_blocks=38)
    with pytest.raises((TypeError, ValueError), match=f"prompt 1: .*{reason}"):
        run(engine, [[1], prompt], [greedy(), greedy(prompt_logprobs=scored)])
    assert_idle(engine)


def test_text_and_objects_say_the_same(make_engine):
    objects = [Quest(budget=16, page=4, dense_layers=1), SnapKV(budget=24, window=4, pool=3)]
    spaced = " snapkv : budget = 24, window=04, pool=3, + " + cases.QUEST
    plain, *answers = (
        answer(run(make_engine(kv_policy=policy), IDS, greedy(logprobs=1))[0])
        for policy in (None, objects, spaced)
    )
    assert answers[0] == answers[1] != plain


def test_an_evictor_whose_count_differs_by_layer_must_say_so(make_engine):
    class Steep(SnapKV):
        def keep(self, size):
            return 40 + size.layer

    with pytest.raises(ValueError, match="set per_layer"):
        run(make_engine(kv_policy=Steep()), IDS, greedy())


class WrongMask(DecodeReader):
    def select(self, view):
        return view.slots


class WrongScores(Evictor):
    def keep(self, size):
        return 8

    def score(self, view):
        return [1.0] * view.length


@pytest.mark.parametrize("policy", [WrongMask(), WrongScores()], ids=["select", "score"])
def test_a_faulty_policy_is_named_and_leaks_nothing(make_engine, policy):
    engine = make_engine(kv_policy=policy)
    with pytest.raises(ValueError, match=rf"{type(policy).__name__}\.\w+\(\) must return"):
        run(engine, IDS, greedy())
    assert_idle(engine)
    assert (
        run(engine, IDS[:8], greedy(1))[0].token_ids
        == run(make_engine(), IDS[:8], greedy(1))[0].token_ids
    )
