"""examples/compare_policies.py: its tasks, its scoring and its command line."""

import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from examples import compare_policies as compare
from nanoserve.features.kv_policies.policy_set import NAMED

DILATED = f"{Path(compare.__file__).with_name('dilated.py')}:Dilated"
SMALL = ["--tokens", "200", "--contexts", "1", "--questions", "2"]


@pytest.fixture
def engine(make_engine):
    return make_engine()


def ids_of(prompt):
    return [token for chunk in prompt["chunks"] for token in chunk]


def solve(text):
    """Completes the last line from the lines above it, as a perfect model would."""
    notes, _, question = text.rpartition("\n")
    if alias := re.search(rf"^{question.split()[0]} is the same as (\w+)", notes, re.M):
        question = f"{alias[1]} is the number"
    (answer,) = re.findall(rf"^{question}( \d+\.)$", notes, re.M)
    return answer


@pytest.mark.parametrize("task", compare.TASKS)
def test_each_question_has_one_answer_which_the_context_gives(engine, task):
    tokenizer = engine.get_tokenizer()
    sample = compare.make_sample(task, tokenizer, 600, 5, seed=0)
    assert 560 < sum(map(len, sample.documents)) <= 600 and all(sample.documents)
    prompts = compare.make_prompts(sample, tokenizer)
    assert len({answer for _, _, answer in prompts}) == 5
    for _, prompt, answer in prompts:
        assert solve(tokenizer.decode(ids_of(prompt))) == f" {answer}."


def test_a_sample_follows_from_its_seed(engine):
    for task in compare.TASKS:
        first, again, other = (
            compare.make_sample(task, engine.get_tokenizer(), 300, 2, seed) for seed in (1, 1, 2)
        )
        assert first == again and first.documents != other.documents


def test_the_policy_sees_the_question_of_a_first_turn_and_no_other(engine):
    tokenizer = engine.get_tokenizer()
    sample = compare.make_sample("pass key", tokenizer, 300, 2, seed=0)
    (first, answer), (second, _) = sample.questions
    context = "".join(map(tokenizer.decode, sample.documents))
    halves = [
        (mode, *map(tokenizer.decode, (ids_of(prompt)[:boundary], ids_of(prompt)[boundary:])))
        for mode, prompt, _ in compare.make_prompts(sample, tokenizer)
        for boundary in [prompt["kv_boundary"]]
    ]
    assert halves == [
        ("first turn", context + first, ""),
        ("later turns", context + first, f" {answer}.\n{second}"),
        ("multi-request", context, first),
        ("multi-request", context, second),
        ("first turn", context + second, ""),
    ]


def test_only_the_whole_first_number_counts():
    assert compare.is_right(" 12345.", 12345) and compare.is_right(": 12345 or 6", 12345)
    assert not any(compare.is_right(text, 12345) for text in ["", " 1234", " 123456", " 6, 12345"])


def test_answers_count_for_their_own_task_and_mode(engine, monkeypatch):
    generate, tokenizer = engine.generate, engine.get_tokenizer()

    def knows_only_keys_and_first_turns(prompts, *args, **options):
        outputs = generate(prompts, *args, **options)
        each = [prompts] if isinstance(prompts, dict) else prompts
        for prompt, output in zip(each, outputs, strict=True):
            text = tokenizer.decode(output.prompt_token_ids)
            known = prompt["kv_boundary"] == len(ids_of(prompt)) or "has the value" in text
            output.outputs[0] = replace(output.outputs[0], text=solve(text) if known else " 1.")
        return outputs

    monkeypatch.setattr(engine, "generate", knows_only_keys_and_first_turns)
    samples = [compare.make_sample(task, tokenizer, 200, 2, seed=0) for task in compare.TASKS]
    row = compare.measure(engine, samples)
    assert [row[task] for task in compare.TASKS] == [40, 100, 40]
    assert [round(row[mode]) for mode in compare.MODES] == [100, 33, 33] and row["all"] == 60


@pytest.mark.kernels
def test_the_table_has_a_row_for_each_policy_and_for_a_users_own(tiny, capsys):
    policies = ["dense", "blend", f"{DILATED}:window=8+snapkv:budget=32"]
    dense, blend, own = compare.main([str(tiny), *policies, *SMALL]).values()
    table = [line.strip("|").split("|") for line in capsys.readouterr().out.splitlines()]
    assert [cells[0].strip() for cells in table] == ["policy", "---", *policies]
    assert [float(cell) for cell in table[-1][1:]] == pytest.approx(list(own.values()), abs=0.5)
    assert own["KV MB"] < dense["KV MB"] / 3 and blend["peak MB"] > 1.5 * dense["peak MB"]


def test_a_users_class_gets_its_options():
    own, other = compare.load_policy(f"{DILATED}:sinks=1,window=8+kivi:bits=2")
    assert (type(own).__name__, own.sinks, own.window, other) == ("Dilated", 1, 8, "kivi:bits=2")


def test_a_plot_is_written(tiny, tmp_path):
    pytest.importorskip("matplotlib")
    compare.main([str(tiny), "dense", *SMALL, "--plot", str(tmp_path / "plot.svg")])
    plot = (tmp_path / "plot.svg").read_text("utf-8")
    assert "first question: right answers" in plot and "follow-up questions: right answers" in plot


def test_by_default_every_policy_is_compared():
    assert {text.partition(":")[0] for text in compare.EVERY_POLICY} == {"dense", *NAMED}


def test_only_a_plot_needs_matplotlib(tiny, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert list(compare.main([str(tiny), "dense", *SMALL])) == ["dense"]
    with pytest.raises(SystemExit):
        compare.main([str(tiny), "--plot", "plot.png"])
    assert "pip install matplotlib" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["snapkw"], "snapkv"),
        (["snapkv+pyramidkv"], "both do eviction"),
        (["missing.py:Mine"], "there is no file missing.py"),
        (["mine.py"], "must be file.py:Class"),
        ([DILATED + "2"], "has no class Dilated2"),
        ([DILATED + ":window"], "must be option=value"),
        ([DILATED + ":width=3"], "width"),
        (["--tokens", "50"], "need --tokens"),
        (["--tokens", "2000"], "too long"),
        (["--questions", "1"], "--questions from 2 to 10"),
        (["--contexts", "0"], "--contexts must be at least 1"),
    ],
)
def test_bad_input_is_explained(tiny, capsys, arguments, message):
    with pytest.raises(SystemExit) as stop:
        compare.main([str(tiny), *arguments])
    assert message in f"{stop.value} {capsys.readouterr().err}"
