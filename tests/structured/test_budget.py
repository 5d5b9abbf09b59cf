"""`thinking_token_budget`, and the count of reasoning tokens."""

from contextlib import ExitStack

import pytest

from nanoserve import Engine, SamplingParams
from nanoserve.features.structured import formats
from tests.checkpoints import END_OF_TURN
from tests.server.serving import OPTIONS
from tests.structured import models
from tests.structured.models import ASK, calls_of, saying, tools
from tests.structured.test_tools import HERMES, chat

PLAIN = models.template("")
# For each format: its parser's name, and what a model writes before and after its reasoning.
FORMATS = {
    "qwen3": ("<think>", "</think>"),
    "mistral": ("[THINK]", "[/THINK]"),  # the tiny model has no tokens for these two
    "gemma4": ("<|channel>thought", "<channel|>"),
    "openai_gptoss": (formats.CHANNELS.opener, "<|end|><|start|>assistant"),
}
FINAL = "<|channel|>final<|message|>"


@pytest.fixture(scope="module")
def engines(marked):
    with ExitStack() as stack:
        built = {
            name: Engine(marked, **OPTIONS, num_blocks=400, reasoning_parser=name)
            for name in FORMATS
        }
        yield {name: stack.enter_context(engine) for name, engine in built.items()}


def endless(engine, **fields):
    """For a model that would never stop reasoning by itself."""
    markers = engine.get_tokenizer().encode("".join(models.MARKERS + models.SPECIAL), False)
    bias = dict.fromkeys([*markers, END_OF_TURN], -30)
    return SamplingParams(seed=0, logit_bias=bias, **{"max_tokens": 60} | fields)


@pytest.mark.parametrize("name", FORMATS)
def test_the_budget_is_exact_when_the_prompt_opens_the_reasoning(engines, name):
    engine = engines[name]
    opener, closer = FORMATS[name]
    closing = engine.get_tokenizer().encode(closer, False)
    template = models.template("", opener)
    for form in (None, {"choice": ["yes"]}):
        usual = endless(engine, n=3, max_tokens=9, structured_outputs=form)
        unlimited = chat(engine, ASK, usual, chat_template=template).outputs
        assert [reply.reasoning_tokens for reply in unlimited] == [9] * 3
        for budget in (0, 1, 9):
            params = endless(
                engine, n=3, max_tokens=45, thinking_token_budget=budget, structured_outputs=form
            )
            outputs = chat(engine, ASK, params, chat_template=template).outputs
            for reply, free in zip(outputs, unlimited, strict=True):
                start = free.token_ids[:budget] + closing
                assert reply.token_ids[: len(start)] == start
                assert reply.reasoning_tokens == budget
                assert reply.content == "yes" if form else reply.content


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("form", [None, {"choice": ["yes"]}])
def test_the_budget_counts_from_the_models_own_opener(engines, name, form):
    engine = engines[name]
    opener, closer = FORMATS[name]
    answer = FINAL * (name == "openai_gptoss") + "yes"

    def reply_to(text, budget):
        params = SamplingParams(thinking_token_budget=budget, structured_outputs=form)
        with saying(engine, text):
            (reply,) = chat(engine, ASK, params, chat_template=PLAIN).outputs
        return reply.reasoning, reply.reasoning_tokens, reply.content

    for budget in (None, 3, 20):
        assert reply_to(f"{opener}abc{closer}{answer}", budget) == ("abc", 3, "yes")
    assert reply_to(answer, 0) == (None, 0, "yes")
    with pytest.raises(RuntimeError):  # the script has no other token
        reply_to(f"{opener}abc{closer}{answer}", 2)


def test_gpt_oss_cannot_reason_on_in_another_message(engines):
    engine = engines["openai_gptoss"]
    thought = "{}ab{}".format(*FORMATS["openai_gptoss"])
    options = {"chat_template": PLAIN}
    with saying(engine, f"{thought}{thought}{FINAL}yes"):
        (reply,) = chat(engine, ASK, SamplingParams(thinking_token_budget=4), **options).outputs
        assert (reply.reasoning, reply.reasoning_tokens, reply.content) == ("abab", 4, "yes")
        for budget in (2, 3):
            with pytest.raises(RuntimeError):  # the script has no other token
                chat(engine, ASK, SamplingParams(thinking_token_budget=budget), **options)


def test_a_call_that_ends_the_reasoning_is_not_counted(engine):
    with saying(engine, f"<think>abc{HERMES}"):
        (reply,) = chat(engine, tools=tools("lamp")).outputs
    assert (reply.reasoning_tokens, calls_of(reply)) == (3, [("lamp", {"on": True})])


def test_drafts_batching_and_preemption_change_nothing(make_engine, marked):
    def answers(together, **settings):
        engine = make_engine(marked, **settings)
        each = [
            endless(engine, thinking_token_budget=budget, structured_outputs=form, temperature=heat)
            for budget, heat in ((5, 1), (23, 0))
            for form in (None, {"regex": "yes, [a-c]{9}"})
        ]
        options = {"chat_template": models.OPENED, "use_tqdm": False}
        if together:
            outputs = engine.chat([ASK] * len(each), each, **options)
        else:
            outputs = [engine.chat(ASK, params, **options)[0] for params in each]
        assert [output.outputs[0].reasoning_tokens for output in outputs] == [5, 5, 23, 23]
        return [output.token_ids for output in outputs], engine.stats

    alone, _ = answers(together=False)
    pressed, stats = answers(together=True, num_blocks=30, block_size=4)
    assert pressed == alone and stats.preemptions
    drafted, stats = answers(together=True, speculative_model=marked, num_speculative_tokens=4)
    assert drafted == alone and stats.accepted_tokens


def test_a_plain_prompt_refuses_a_budget_that_it_could_not_apply(make_engine):
    with pytest.raises(ValueError, match="thinking_token_budget is for chats"):
        make_engine(backend="reference").generate("Hi", SamplingParams(thinking_token_budget=4))
