"""What happened in a whole trace and what it saved, in sentences for the top of the page."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nanoserve.step import counted
from nanoserve.trace.frame import Frame


class Finding(NamedTuple):
    lead: str  # the result, in a few words
    text: str  # how it came about
    frame: int  # where to see it
    event: str = ""  # the kind of event to show there


def findings(frames: Sequence[Frame], block_bytes: int, eviction_note: str) -> list[Finding]:
    return [
        *_failures(frames),
        *_speculation(frames),
        *_memory(frames, block_bytes),
        *_chunking(frames),
        *_preemptions(frames),
        *_evictions(frames, eviction_note),
        *_cache_hits(frames),
        *_tier_hits(frames),
    ]


def savers(frames: Sequence[Frame]) -> dict[str, str]:
    """The names of what saved blocks in this trace, and how each does it."""
    found = {}
    if _first(frames, "released"):
        found["the window"] = "Blocks that fell behind the window were released."
    if _first(frames, "compressed"):
        found["compression"] = (
            "KV was copied into fewer blocks. The step that copies holds both the old blocks and "
            "the new, and then frees the old."
        )
    if any(frame.memory.shared for frame in frames):
        found["sharing"] = "Requests that begin alike shared blocks."
    return found


def _first(frames: Sequence[Frame], kind: str) -> int:
    """The first frame with such an event; or 0, the frame before any step, which has none."""
    return next((i for i, frame in enumerate(frames) if frame.has(kind)), 0)


def _failures(frames: Sequence[Frame]) -> Iterator[Finding]:
    if failed := sum(frame.failed for frame in frames):
        yield Finding(
            f"{counted(failed, 'request')} ended with an error.",
            "The engine's log gives the cause.",
            next(i for i, frame in enumerate(frames) if frame.failed),
            "finished",
        )


def _speculation(frames: Sequence[Frame]) -> Iterator[Finding]:
    checks = [(name, drafts) for frame in frames for name, drafts in frame.drafts.items()]
    if not checks:
        return
    drafted = sum(len(drafts.token_ids) for _, drafts in checks)
    accepted = sum(drafts.accepted for _, drafts in checks)
    gained = sum(max(drafts.gained, 1) for _, drafts in checks)
    requests = len({name for name, _ in checks})
    scope = f", added up over {requests} requests" if requests > 1 else ""
    yield Finding(
        f"Speculation saved {counted(gained - len(checks), 'step')}{scope}.",
        f"The model checked {counted(drafted, 'draft')} (guesses at the next tokens) and accepted "
        f"{accepted:,}. That gave {counted(gained, 'token')} in {counted(len(checks), 'step')}, "
        "where each token would have taken a step of its own.",
        max(range(len(frames)), key=lambda i: _most_accepted(frames[i])),
        "drafted",
    )


def _most_accepted(frame: Frame) -> int:
    return max((drafts.accepted for drafts in frame.drafts.values()), default=-1)


def _memory(frames: Sequence[Frame], block_bytes: int) -> Iterator[Finding]:
    best = max(range(len(frames)), key=lambda i: frames[i].memory.saved)
    memory = frames[best].memory
    causes = savers(frames)
    if memory.saved and causes:
        held = memory.held + memory.shared
        saving = f"{counted(memory.saved, 'block')} ({_size(memory.saved * block_bytes)})"
        yield Finding(
            f"{' and '.join(causes).capitalize()} saved up to {saving}.",
            f"{' '.join(causes.values())} Step {frames[best].number} ran with "
            f"{counted(held, 'block')} in place of {held + memory.saved:,}.",
            best,
        )


def _cache_hits(frames: Sequence[Frame]) -> Iterator[Finding]:
    found = 0
    for frame in frames:
        hits = {event.request_id for event in frame.events if event.kind == "cache_hit"}
        hits -= {event.request_id for event in frame.events if event.kind == "blended"}
        starts = {work.request_id: work.start for work in reversed(frame.chunks)}
        found += sum(starts.get(request_id, 0) for request_id in hits)
    if found:
        yield Finding(
            f"The prefix cache saved computing {counted(found, 'token')}.",
            "Their KV had been computed before.",
            _first(frames, "cache_hit"),
            "cache_hit",
        )


def _tier_hits(frames: Sequence[Frame]) -> Iterator[Finding]:
    for kind, place in (("host_hit", "host memory"), ("disk_hit", "disk")):
        if blocks := sum(len(e.blocks) for frame in frames for e in frame.events if e.kind == kind):
            yield Finding(
                f"{counted(blocks, 'block')} came back from {place}.",
                "The pool did not have their KV, so it was copied in, and not computed again.",
                _first(frames, kind),
                kind,
            )


def _chunking(frames: Sequence[Frame]) -> Iterator[Finding]:
    cuts = Counter(e.request_id for frame in frames for e in frame.events if e.kind == "chunked")
    if cuts:
        yield Finding(
            f"{counted(len(cuts), 'prompt')} took more than one step to read.",
            "Each step read a chunk, as much as it had room for.",
            _first(frames, "chunked"),
            "chunked",
        )


def _preemptions(frames: Sequence[Frame]) -> Iterator[Finding]:
    victims = [e.request_id for frame in frames for e in frame.events if e.kind == "preempted"]
    if victims:
        again = sum(w.size for frame in frames for w in frame.chunks if w.purpose == "recompute")
        names = set(victims)
        who = f"Request {victims[0]} was" if len(names) == 1 else f"{len(names):,} requests were"
        times = f" {len(victims):,} times" if len(victims) > len(names) else ""
        yield Finding(
            f"{who} preempted{times}.",
            "No block was free, so a running request gave up its own and waited. "
            f"Catching up took computing {counted(again, 'token')} again.",
            _first(frames, "preempted"),
            "preempted",
        )


def _evictions(frames: Sequence[Frame], eviction_note: str) -> Iterator[Finding]:
    lost = sum(len(e.blocks) for frame in frames for e in frame.events if e.kind == "evicted")
    if lost:
        ending = f", {eviction_note}" if eviction_note else ""
        yield Finding(
            f"{counted(lost, 'cached block')} {'was' if lost == 1 else 'were'} evicted.",
            f"When no block is blank, KV that no request holds is overwritten{ending}.",
            _first(frames, "evicted"),
            "evicted",
        )


def _size(count: int) -> str:
    power = min(3, (count.bit_length() - 1) // 10)
    return f"{round(count / 1024**power, 1):g} {('B', 'KiB', 'MiB', 'GiB')[power]}"
