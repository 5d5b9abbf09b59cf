"""Makes a learner's copy: the engine with the exercises' functions blank, and the pages."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from course.exercises import CHECKOUT, EXERCISES, CourseError
from course.source import with_bodies

ENGINE = CHECKOUT / "nanoserve"
COURSE = CHECKOUT / "course"
_SUFFIXES = (".py", ".md", ".js", ".css", ".html", ".typed")  # an editor's backup has solutions


def start(folder: Path) -> int:
    """Write the files that the folder lacks, and touch no other. Returns how many there were."""
    refuse_the_checkout(folder)
    if folder.exists() and not folder.is_dir():
        raise CourseError(f"{folder} is a file. Name a folder for your copy.")
    added = 0
    for file, content in _files(folder):
        file.parent.mkdir(parents=True, exist_ok=True)
        # Mode "x" refuses any name that is taken, even by a link that leads nowhere.
        with suppress(FileExistsError), file.open("xb") as new_file:
            new_file.write(content)
            added += 1
    return added


def refuse_the_checkout(folder: Path) -> None:
    place = folder.resolve()
    is_inside = place.is_relative_to(ENGINE) or place.is_relative_to(COURSE)
    if is_inside or CHECKOUT.is_relative_to(place):
        raise CourseError(
            f"{folder} holds the project's own source. Name another folder, such as ../my-engine"
        )


def _files(folder: Path) -> Iterator[tuple[Path, bytes]]:
    files = {ours: folder / ours.relative_to(CHECKOUT) for ours in sorted(ENGINE.rglob("*"))}
    files[COURSE / "README.md"] = folder / "README.md"
    blanks: dict[Path, dict[str, str]] = defaultdict(dict)
    for exercise in EXERCISES:
        files[COURSE / exercise.page] = folder / exercise.page
        for function in exercise.functions:
            files[function.our_file] = function.file_in(folder)
            filler = f'raise NotImplementedError("see {exercise.page}")'
            blanks[function.our_file][function.name] = filler

    for ours, theirs in files.items():
        if ours in blanks:
            yield theirs, with_bodies(ours.read_text("utf-8"), blanks[ours]).encode()
        elif ours.suffix in _SUFFIXES:
            yield theirs, ours.read_bytes()
