"""The course as a learner meets it: every exercise can be failed and passed, and says why.

Importing torch takes longer than grading, so one process grades all the attempts that need it. The
other tests use the block pool's exercise, which needs no torch.
"""

import ast
import os
import re
import shutil
import subprocess
import sys
from collections import Counter

import pytest

from course import grading
from course.__main__ import main
from course.check import Job, check
from course.exercises import CHECKOUT, EXERCISES, REAL_MODEL, find_exercise
from course.graft import Graft
from course.source import functions_in, is_blank, parse, with_bodies
from course.start import start
from tests.course_grading.attempts import MISTAKES, write_attempt

pytestmark = pytest.mark.processes
POOL = find_exercise("block-pool")
each_exercise = pytest.mark.parametrize("exercise", EXERCISES, ids=lambda exercise: exercise.name)


def assert_says(text, *phrases):
    """In this order, wherever lines are broken."""
    rest = " ".join(text.split())
    for phrase in phrases:
        _, found, rest = rest.partition(" ".join(phrase.split()))
        assert found, f"{phrase!r} is missing from:\n{text}"


def line_of(file, text):
    [number] = [n for n, line in enumerate(file.read_text("utf-8").split("\n"), 1) if text in line]
    return f"{file}:{number}"


def run_course(*arguments, typed=""):
    """As a learner does: from the checkout, with no search path."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [sys.executable, "-m", "course", *map(str, arguments)]
    options = {"cwd": CHECKOUT, "env": environment, "text": True, "capture_output": True}
    return subprocess.run(command, input=typed, **options)


def grade_pool(folder, **options):
    [verdict] = check([Job(folder, POOL, **options)])
    return verdict


@pytest.fixture(scope="module")
def blank(tmp_path_factory):
    """A learner's new copy. Do not change it."""
    folder = tmp_path_factory.mktemp("blank")
    start(folder)
    return folder


def copy_exercise(blank, exercise, folder):
    """Its files, in which the other exercises stay blank."""
    for function in exercise.functions:
        function.file_in(folder).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(function.file_in(blank), function.file_in(folder))


@pytest.fixture
def pool_attempt(blank, tmp_path):
    def write(right="", wrong=""):
        copy_exercise(blank, POOL, tmp_path)
        return write_attempt(tmp_path, POOL.name, right, wrong)[0]

    return write


# ---- Every exercise ------------------------------------------------------------------------------


@pytest.fixture(scope="module")
def verdicts(blank, tmp_path_factory):
    jobs = {}
    for exercise in EXERCISES:
        jobs["blank", exercise] = Job(blank, exercise)
        solved = tmp_path_factory.mktemp("solution")
        for function in exercise.functions:
            function.file_in(solved).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(function.our_file, function.file_in(solved))
        jobs["solution", exercise] = Job(solved, exercise)
        answered = tmp_path_factory.mktemp("answer")
        copy_exercise(blank, exercise, answered)
        write_attempt(answered, exercise.name)
        jobs["answer", exercise] = Job(answered, exercise)
    for mistake in MISTAKES:
        folder = tmp_path_factory.mktemp("mistake")
        write_attempt(folder, mistake.exercise, mistake.right, mistake.wrong)
        jobs[mistake] = Job(folder, find_exercise(mistake.exercise))

    folder = tmp_path_factory.mktemp("raises")
    write_attempt(folder, "triton-kernel", "decay = tl.exp2(", "decay = exp2(")
    jobs["error in a kernel"] = Job(folder, find_exercise("triton-kernel"))
    patient = [job._replace(seconds=300) for job in jobs.values()]  # however busy the machine is
    return dict(zip(jobs, check(patient), strict=True))


@each_exercise
def test_a_blank_exercise_does_not_pass_and_says_where_to_write(verdicts, blank, exercise):
    verdict = verdicts["blank", exercise]
    assert verdict.status == "blank"
    for function in exercise.functions:
        assert_says(verdict.details, str(function.file_in(blank)), f"{function.name} is still")


@each_exercise
@pytest.mark.parametrize("kind", ["solution", "answer"])
def test_our_solution_passes_and_so_does_another_right_answer(verdicts, kind, exercise):
    assert verdicts[kind, exercise].status == "passed", verdicts[kind, exercise].details


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: mistake.name)
def test_a_typical_mistake_fails_and_is_named(verdicts, mistake):
    assert verdicts[mistake].status == "failed"
    assert_says(verdicts[mistake].details, "The smallest history", *mistake.report)


def test_every_exercise_is_tried_with_two_mistakes():
    counts = Counter(mistake.exercise for mistake in MISTAKES)
    assert min(counts[exercise.name] for exercise in EXERCISES) >= 2


def test_an_error_inside_a_triton_kernel_shows_the_learners_line(verdicts):
    details = verdicts["error in a kernel"].details
    assert_says(details, "NameError", "gpu/attention.py:", "_add_turn", "decay = exp2(peak - top)")


def test_without_triton_its_exercise_says_so(blank, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    verdict = grading.grade(Job(blank, find_exercise("triton-kernel")))
    assert (verdict.status, verdict.summary) == ("skipped", "triton is not installed")


@each_exercise
def test_a_page_has_its_parts_and_names_each_function_and_file(blank, exercise):
    page = (blank / exercise.page).read_text("utf-8")
    command = f"python -m course check DIR {exercise.number}\n"
    assert_says(page, f"# {exercise.number}.", "## The idea", "```text", "## The task", "<details>")
    assert command in page and f"({exercise.page})" in (blank / "README.md").read_text("utf-8")
    for function in exercise.functions:
        assert f"{function.name.rpartition('.')[2]}`**" in page
        assert f"`{function.file_in(blank).relative_to(blank).as_posix()}`" in page


@each_exercise
def test_the_attributes_that_a_page_names_exist(exercise):
    page = (CHECKOUT / "course" / exercise.page).read_text("utf-8")
    source = "".join(function.our_file.read_text("utf-8") for function in exercise.functions)
    names = set(re.findall(r"\bself\.(\w+)", page))
    assert {name for name in names if not re.search(rf"(self\.|def | ){name}\b", source)} == set()


# ---- start ---------------------------------------------------------------------------------------


def test_the_copy_differs_from_the_engine_only_in_the_exercises_bodies(blank):
    asked = {(f.our_file, f.name) for exercise in EXERCISES for f in exercise.functions}
    blanked = set()
    for file in (CHECKOUT / "nanoserve").rglob("*.py"):
        copy = blank / file.relative_to(CHECKOUT)
        if copy.read_bytes() == file.read_bytes():
            continue
        ours = parse(file)
        theirs = parse(copy)
        for name, function in functions_in(theirs).items():
            if (file, name) in asked and is_blank(function):
                blanked.add((file, name))
                function.body[1:] = functions_in(ours)[name].body[1:]  # all but the docstring
        assert ast.dump(theirs) == ast.dump(ours)
    assert blanked == asked - {(f.our_file, f.name) for f in REAL_MODEL.functions}
    assert not list(blank.rglob("*.pyc"))


def test_starting_again_keeps_all_work_and_restores_what_is_missing(tmp_path, capsys):
    folder = tmp_path / "my engine" / "café"
    assert main(["start", str(folder)]) == 0
    work = write_attempt(folder, POOL.name)[0]
    notes = folder / POOL.page
    notes.write_text("my notes")
    lost = folder / "nanoserve" / "scheduler.py"
    before = {file: file.read_bytes() for file in (work, notes, lost)}
    lost.unlink()
    link = folder / "README.md"
    link.unlink()
    link.symlink_to(tmp_path / "nowhere")
    assert main(["start", str(folder)]) == 0
    assert "Added 1 file to" in capsys.readouterr().out
    assert {file: file.read_bytes() for file in before} == before
    assert link.is_symlink() and not link.exists()


# ---- A learner's files ---------------------------------------------------------------------------


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("    ", "\t").encode(),
        lambda text: f"{text}# café".encode(),
    ],
    ids=["CRLF and BOM", "tabs", "no last newline"],
)
def test_a_file_may_be_saved_in_any_form_that_python_reads(pool_attempt, tmp_path, saved):
    file = pool_attempt("block.refs -= 1", "block.refs -= one")
    place = line_of(file, "-= one")
    file.write_bytes(saved(file.read_text("utf-8")))
    details = grade_pool(tmp_path).details
    assert_says(details, "NameError", f"{place}, in release", "block.refs -= one")
    assert "changed copy" not in details
    file.write_bytes(file.read_bytes().replace(b"-= one", b"-= 1"))
    assert grade_pool(tmp_path).status == "passed"


def test_what_the_learner_adds_is_taken_if_the_exercise_uses_it(pool_attempt, tmp_path):
    file = pool_attempt("block.refs -= 1", "self._drop(block)")
    method = "    def _drop(self, block):\n        block.refs = lowered(block.refs)\n\n"
    source = file.read_text("utf-8").replace("    def release(", f"{method}    def release(")
    source += (
        "import a_module_for_another_exercise\n"
        "from operator import sub as minus\n"
        "from nanoserve.cache.mine import ONE\n"
        "STEPS = {}\n"
        "STEPS['down'] = ONE\n"
        "def lowered(number):\n"
        "    return minus(number, STEPS['down'])\n"
    )
    file.write_text(source, "utf-8")
    file.with_name("mine.py").write_text("ONE = 1\n")
    assert grade_pool(tmp_path).status == "passed"
    file.with_name("mine.py").unlink()
    assert_says(grade_pool(tmp_path).details, "No module named", line_of(file, "import ONE"))


def test_a_change_that_is_not_taken_is_pointed_out(pool_attempt, tmp_path):
    file = pool_attempt("block.refs -= 1", "block.refs -= self.one")
    source = file.read_text("utf-8")
    file.write_text(source.replace("self.size = size", "self.size = size; self.one = 1"), "utf-8")
    assert_says(grade_pool(tmp_path).details, "AttributeError", "used our BlockPool.__init__")


def test_functions_can_be_checked_one_at_a_time(pool_attempt, tmp_path):
    file = pool_attempt()
    file.write_text(with_bodies(file.read_text("utf-8"), {"BlockPool.take": "pass"}), "utf-8")
    verdict = grade_pool(tmp_path)
    assert (verdict.status, verdict.summary) == ("blank", "2 of 3 written")
    assert_says(verdict.details, "so far passes", line_of(file, "def take("), "BlockPool.take")


@pytest.mark.parametrize(
    ("line", "report"),
    [
        ("block.refs -= = 1", ["{place}: syntax error", "block.refs -= = 1"]),
        ("break  # here", ["{place}: syntax error", "outside loop"]),
        ("1 / 0", ["2. release(a)", "Your code raised ZeroDivisionError", "{place}, in release"]),
        ("raise SystemExit(0)", ["Your code raised SystemExit", "{place}"]),
        ("self.release(block_id + 0)", ["Your code raised RecursionError", "{place}"]),
    ],
)
def test_broken_code_gets_a_plain_message_with_its_line(pool_attempt, tmp_path, line, report):
    place = line_of(pool_attempt("block.refs -= 1", line), line)
    verdict = grade_pool(tmp_path)
    assert verdict.status == "failed" and "course/" not in verdict.details.replace(place, "")
    assert_says(verdict.details, *(phrase.format(place=place) for phrase in report))


def test_a_file_that_is_unreadable_renamed_or_missing_is_explained(pool_attempt, tmp_path):
    file = pool_attempt()
    source = file.read_text("utf-8")
    file.write_text(source, "utf-16")
    assert_says(grading.grade(Job(tmp_path, POOL)).details, str(file), "UTF-8")
    file.write_text(source.replace("def share(", "def shared("), "utf-8")
    assert_says(grading.grade(Job(tmp_path, POOL)).details, "no longer defines BlockPool.share")
    file.unlink()
    assert_says(grading.grade(Job(tmp_path, POOL)).details, f"{file} is missing", "start")


def test_an_endless_loop_is_stopped_and_its_output_is_cut(pool_attempt, tmp_path, capfd):
    file = pool_attempt("block.refs -= 1", "while block.refs: print('again')")
    verdict = grade_pool(tmp_path, seconds=1, aloud=True)
    assert_says(verdict.details, "did not finish in 1 s", line_of(file, "while block.refs"))
    assert 0 < capfd.readouterr().out.count("again") <= 200


def test_a_process_that_dies_fails_only_its_own_exercise(tmp_path):
    write_attempt(tmp_path / "dies", POOL.name, "block.refs -= 1", "import os; os._exit(7)")
    write_attempt(tmp_path / "lives", POOL.name)
    died, lived = check([Job(tmp_path / "dies", POOL), Job(tmp_path / "lives", POOL)])
    assert (died.status, lived.status) == ("failed", "passed")
    assert "exit status 7" in died.details


# ---- The commands --------------------------------------------------------------------------------


def test_print_and_breakpoint_act_only_in_the_history_that_is_reported(pool_attempt, tmp_path):
    file = pool_attempt("block.refs -= 1", "print('releasing'); breakpoint()\nblock.refs -= 2")
    result = run_course("check", tmp_path, 3, typed="p block.refs + 41\ncontinue\n")
    assert result.returncode == 1
    assert result.stdout.count("releasing") == 1
    assert_says(result.stdout, "releasing", str(file), "(Pdb) 42", "failed", "reference counts")


def test_if_all_pass_the_first_history_that_prints_is_heard(pool_attempt, tmp_path, capfd):
    pool_attempt("self.evicted.append(block_id)", "self.evicted.append(block_id); print('evicts')")
    assert grade_pool(tmp_path, aloud=True).status == "passed"
    assert 0 < capfd.readouterr().out.count("evicts") < 10  # a history takes at most ten blocks


def test_the_progress_list_has_every_exercise(blank, tmp_path):
    folder = shutil.copytree(blank, tmp_path / "copy")
    write_attempt(folder, "block-pool")
    write_attempt(folder, "preemption", "last=False", "last=True")
    write_attempt(folder, "real-model")
    result = run_course("check", folder)
    statuses = dict(re.findall(r"^ ?\d+  (\S+) +(\w+)", result.stdout, re.MULTILINE))
    done = {"block-pool": "passed", "preemption": "failed", "real-model": "passed"}
    assert statuses == {exercise.name: "blank" for exercise in EXERCISES} | done
    assert result.returncode == 1
    assert_says(result.stdout, "2 of 12 passed", f"check {folder} 1")
    assert run_course("check", folder, "03-block-pool").returncode == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required"),
        ("check", "DIR"),
        ("check {blank} 13", "There is no exercise '13'. Give a number or name: 1 layer"),
        ("check {blank} 3 --time-limit 0", "give a number above 0"),
        ("check {blank} 3 --time-limit nan", "give a number above 0"),
        ("check {blank} 3 --model gpt2", "Only exercise 12 takes --model"),
        ("check {blank}/pages", "is no learner's copy"),
        ("check {checkout}", "the project's own source"),
        ("start {checkout}", "the project's own source"),
        ("start {checkout}/nanoserve/copy", "the project's own source"),
        ("start {blank}/README.md", "is a file"),
        ("start {blank}/README.md/copy", "Not a directory"),
    ],
)
def test_a_bad_command_is_refused_with_its_reason(blank, capsys, arguments, message):
    words = [word.format(blank=blank, checkout=CHECKOUT) for word in arguments.split()]
    with pytest.raises(SystemExit, match=r"^2$"):
        sys.exit(main(words))
    assert message in capsys.readouterr().err


def test_a_model_runs_on_the_exercises_that_pass_and_its_speed_is_measured(blank, tiny, tmp_path):
    folder = shutil.copytree(blank, tmp_path / "copy")
    for name in ("layer", "paged-attention", "chunked-prefill", "drafts", "real-model"):
        write_attempt(folder, name)
    write_attempt(folder, "preemption", "last=False", "last=True")
    # This shows that the model has run on the learner's code, since the grader's pools are smaller.
    ran = tmp_path / "ran"
    note = f"if self.size > 9: open({str(ran)!r}, 'w').close()\nblock.refs -= 1"
    write_attempt(folder, "block-pool", "block.refs -= 1", note)

    result = run_course("check", folder, 12, "--model", tiny, "--time-limit", 300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert ran.exists()
    yours = "Your code: layer, paged-attention, block-pool, chunked-prefill, drafts"
    assert_says(result.stdout, yours, "prefix-cache, preemption, sampler", "GB of memory")
    rows = re.findall(r"^ +(\d) +[\d.]+ +[\d.]+ +\d+%$", result.stdout, re.MULTILINE)
    assert rows == ["1", "8"]


def test_a_model_that_answers_differently_on_the_learners_code_fails(tiny, tmp_path):
    from course.real_model import run  # which imports torch

    write_attempt(tmp_path, "layer", "return x + self.mlp(", "return -x - self.mlp(")
    verdict = run(str(tiny), Graft(tmp_path, find_exercise("layer").functions), seconds=300)
    assert verdict.status == "failed"
    assert_says(verdict.details, "Token 0 of the answer differs", "yours:", "ours:")
