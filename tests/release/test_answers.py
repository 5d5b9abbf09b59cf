import pytest

from nanoserve import SamplingParams
from tests.release import cases, checkpoint, plugins, recorded

ON_CPU = ["greedy", "sampled", "two completions", "own family with every override"]


def check(output, name):
    answer, expected = cases.answer(output), recorded("answers.json")[name]
    assert answer["token_ids"] == expected["token_ids"]
    assert answer["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "reference") for name in cases.CASES), *((name, "cpu") for name in ON_CPU)],
)
def test_the_answer_is_the_one_that_the_release_gave(name, backend, tmp_path):
    check(cases.run(tmp_path, **cases.CASES[name], backend=backend), name)


def test_a_proposer_has_its_drafts_checked_and_is_told_to_forget(tmp_path):
    proposer = plugins.Foresight(recorded("answers.json")["greedy"]["token_ids"][0])
    model = checkpoint.save(tmp_path)
    with cases.start(model, speculative_model=proposer, num_speculative_tokens=3) as engine:
        (output,) = engine.generate(cases.PROMPT, SamplingParams(**cases.GREEDY), use_tqdm=False)
        assert 0 < engine.stats.accepted_tokens < engine.stats.draft_tokens
    check(output, "greedy")
    assert proposer.asked == proposer.forgotten == {output.request_id}


def test_an_eviction_order_decides_which_blocks_are_lost(tmp_path):
    def reused(order):
        params = SamplingParams(**cases.GREEDY)
        options = {"num_blocks": 16, "max_model_len": 60, "prefix_cache_eviction": order}
        with cases.start(checkpoint.save(tmp_path), **options) as engine:
            for prompt in (cases.PROMPT, [7] * 20, cases.PROMPT):
                (output,) = engine.generate(prompt, params, use_tqdm=False)
        check(output, "greedy")
        return output.num_cached_tokens

    assert reused("lru") > 0
    assert reused(plugins.ShallowestFirst()) == 0
