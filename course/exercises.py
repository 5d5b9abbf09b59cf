"""The exercises, and the functions that each leaves blank."""

from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parents[1]


class CourseError(Exception):
    """A problem that the learner can mend. Its message is shown without a traceback."""


class Function(NamedTuple):
    module: str
    name: str  # with its class, if it is a method

    @property
    def our_file(self) -> Path:
        return CHECKOUT.joinpath(*self.module.split(".")).with_suffix(".py")

    def file_in(self, folder: Path) -> Path:
        """Where a learner's copy has it."""
        return folder.joinpath(*self.module.removeprefix("course.").split(".")).with_suffix(".py")


class Exercise(NamedTuple):
    number: int
    name: str
    functions: tuple[Function, ...]
    needs: str | None = None  # a package that not every platform has

    @property
    def page(self) -> str:
        return f"pages/{self.number:02}-{self.name}.md"

    @property
    def grader(self) -> str:
        """The module whose `cases()` grade it."""
        return f"course.graders.{self.name.replace('-', '_')}"


def _in(module: str, *names: str) -> tuple[Function, ...]:
    return tuple(Function(f"nanoserve.{module}", name) for name in names)


EXERCISES = (
    Exercise(
        1,
        "layer",
        _in("model.ops", "Norm.__call__")
        + _in("backends.paged_attention", "_rotate")
        + _in("model.decoder", "Mlp.__call__", "Layer.forward"),
    ),
    Exercise(
        2, "paged-attention", _in("backends.paged_attention", "_store", "PagedAttention.attend")
    ),
    Exercise(
        3, "block-pool", _in("cache.pool", "BlockPool.take", "BlockPool.share", "BlockPool.release")
    ),
    Exercise(
        4,
        "prefix-cache",
        _in("cache.manager", "BlockManager.prefix_hash", "BlockManager.release")
        + _in("cache.pool", "BlockPool.find")
        + _in("cache.pool", *(f"LeastRecentlyUsed.{name}" for name in ("add", "remove", "evict"))),
    ),
    Exercise(
        5,
        "chunked-prefill",
        _in("scheduler", "Scheduler._spend_budget", "Scheduler._schedule_chunk"),
    ),
    Exercise(6, "preemption", _in("scheduler", "Scheduler._make_room", "Scheduler._requeue")),
    Exercise(7, "sampler", _in("backends.reference", "ReferenceBackend.sample")),
    Exercise(
        8,
        "drafts",
        _in("scheduler", "Scheduler._with_drafts", "_verified")
        + _in("cache.manager", "BlockManager.rewind"),
    ),
    Exercise(
        9,
        "triton-kernel",
        _in("backends.gpu.attention", "_key_addresses", "_add_turn", "_merge"),
        needs="triton",
    ),
    Exercise(10, "cuda-graph", _in("runner.graphs", "_copy_in", "HeadGraphs.__call__")),
    Exercise(
        11, "kv-policy", _in("policies.h2o", "H2O.observe", "H2O.score", "H2O.after_eviction")
    ),
    Exercise(12, "real-model", (Function("course.prediction", "tokens_per_second"),)),
)
REAL_MODEL = EXERCISES[-1]
# The real model runs on these. The others need a GPU or an option to take part.
USED_BY_REAL_MODEL = EXERCISES[:8]


def find_exercise(number_or_name: str) -> Exercise:
    """Accepts `3`, `03`, `block-pool` and `03-block-pool`."""
    for exercise in EXERCISES:
        number = exercise.number
        spellings = (str(number), f"{number:02}", exercise.name, Path(exercise.page).stem)
        if number_or_name.lower() in spellings:
            return exercise
    choices = ", ".join(f"{exercise.number} {exercise.name}" for exercise in EXERCISES)
    raise CourseError(f"There is no exercise {number_or_name!r}. Give a number or name: {choices}")
