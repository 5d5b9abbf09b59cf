"""Grades prefix hashes, look-ups and the order of eviction. Any good hash function passes."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

from course.history import Action, Case, Fact, Play, shrinks_to
from nanoserve import SamplingParams
from nanoserve.cache.layout import CacheLayout
from nanoserve.cache.manager import BlockManager
from nanoserve.cache.pool import BlockPool, CachedBlock, LeastRecentlyUsed
from nanoserve.request import Request
from nanoserve.step import NULL_BLOCK, counted

BLOCK_SIZE = 2
# The first two look alike if their digits are joined, and the third does not fit in bytes.
BLOCKS = [(1, 11), (11, 1), (70000, 1)]


@dataclass(frozen=True)
class LookUp(Case):
    key: bytes
    tokens: tuple[int, ...]

    def setting(self) -> str:
        return "Block 0 is in the index under the key (b'x', 0), and holds the tokens (5, 6)."

    def play(self) -> Play:
        pool = BlockPool(2)
        pool.make_findable(pool.take(), (b"x", 0), (5, 6), 0)
        yield Action(f"find({(self.key, 0)}, {self.tokens})")
        found = pool.find((self.key, 0), self.tokens)
        hint = "A hit needs the same key and the same tokens. Block 0 is a block like any other."
        yield Fact("the block that is found", "NULL_BLOCK" if found == NULL_BLOCK else found, hint)
        hint = "find only looks. The manager shares the block later, if it admits the request."
        yield Fact("block 0's record", repr(pool.blocks[0]), hint)


@dataclass(frozen=True)
class Evicting(Case):
    def setting(self) -> str:
        return "An empty LeastRecentlyUsed."

    def play(self) -> Play:
        order = LeastRecentlyUsed()
        yield Action("add() for blocks 2, 0 and 1, in that order")
        for block_id in (2, 0, 1):
            order.add(CachedBlock(id=block_id, hits=0, depth=0))
        hint = "evict forgets the candidate that was added first, and returns only its id."
        yield Action("evict()")
        yield Fact("what evict returns", order.evict(), hint, echo=True)
        yield Action("remove(0)")
        order.remove(0)
        yield Action("evict()")
        hint = "A block that was evicted or removed is no candidate any more."
        yield Fact("what evict returns", order.evict(), hint)


@dataclass(frozen=True)
class Prompt:
    tokens: tuple[int, ...] = shrinks_to(())
    salt: str = shrinks_to("")
    stays: bool = shrinks_to(False)  # it holds its blocks to the end of the history


@dataclass(frozen=True)
class Prompts(Case):
    prompts: tuple[Prompt, ...] = shrinks_to(())
    num_blocks: int = shrinks_to(1)
    window: int | None = shrinks_to(None)

    def setting(self) -> str:
        words = f"A pool of {counted(self.num_blocks, 'block')}, of {BLOCK_SIZE} tokens each."
        return words + (f" The model has a window of {self.window} tokens." if self.window else "")

    def play(self) -> Play:
        pool = BlockPool(self.num_blocks)
        manager = BlockManager(pool, CacheLayout(BLOCK_SIZE, (self.window,)))
        prefixes: dict[bytes, str] = {}  # the first prefix that had each hash
        for prompt in self.prompts:
            tokens = list(prompt.tokens)
            if manager.layout.blocks_for(len(tokens)) > pool.num_free:
                continue
            request = Request(
                id="", params=SamplingParams(), tokens=tokens, max_length=99, cache_salt=prompt.salt
            )
            ending = "keeps its blocks" if prompt.stays else "is released"
            yield Action(f"The prompt {_prefix(request, len(tokens))} is computed, and {ending}")
            yield from _hash_facts(manager, request, prefixes)

            cached = manager.admit(request, manager.find_prefix(request))
            hint = "A prompt starts from the longest prefix for whose blocks find returns an id."
            yield Fact("the cache hit", f"{cached} tokens were cached", hint, echo=True)
            manager.extend(request, len(tokens) - cached)
            manager.commit(request, len(tokens))
            hint = (
                "The candidate that was released longest ago is evicted, and one that is in use "
                "again is no candidate. A request releases its last block first, so that a prefix "
                "loses its end before its start."
            )
            findable = sorted(prefixes[block_hash] for block_hash, _ in pool.index)
            yield Fact("the prefixes that stay in the cache", findable, hint)
            if not prompt.stays:
                manager.release(request)
                yield from _release_facts(pool, request)


def _prefix(request: Request, length: int) -> str:
    salt = f" with the salt {request.cache_salt!r}" if request.cache_salt else ""
    return f"{request.tokens[:length]}{salt}"


def _hash_facts(manager: BlockManager, request: Request, prefixes: dict[bytes, str]) -> Play:
    full_blocks = len(request.tokens) // BLOCK_SIZE
    if full_blocks > 1:  # nobody has asked for the first block's hash yet
        manager.prefix_hash(request, 1)
        hint = "Keep each hash in request.block_hashes, up to the depth that was asked for."
        yield Fact("len(block_hashes) after prefix_hash(1)", len(request.block_hashes), hint)
    for depth in range(full_blocks):
        block_hash = manager.prefix_hash(request, depth)
        yield Fact("the type of a hash", type(block_hash).__name__)
        is_listed = request.block_hashes[depth : depth + 1] == [block_hash]
        hint = "Return the hash at the depth that was asked for. Later ones may be known already."
        yield Fact(f"whether prefix_hash({depth}) is block_hashes[{depth}]", is_listed, hint)
        prefix = _prefix(request, (depth + 1) * BLOCK_SIZE)
        owner = prefixes.setdefault(block_hash, prefix)
        is_known = [*prefixes.values()].count(prefix) == 1
        relation = "stands for this prefix alone" if is_known else "differs from the last time"
        if owner != prefix:
            relation = f"is also the hash of {owner}"
        hint = (
            "Equal prefixes have equal hashes, and no others do. A prefix is the salt and all the "
            "tokens up to the block's end. So a hash covers the hash before it, and the first one "
            "covers the salt."
        )
        yield Fact(f"the hash of {prefix}", relation, hint)


def _release_facts(pool: BlockPool, request: Request) -> Play:
    hint = "Release each block of the tables once. NULL_BLOCK is no block: live_blocks omits it."
    yield Fact("the reference counts", sorted(b.refs for b in pool.blocks if b.refs), hint)
    names = ("tables", "held_blocks", "scheduled", "computed")
    fields = [f"{name}={getattr(request, name)}" for name in names]
    yield Fact("the released request", fields, "It has no blocks, and so no KV.")
    yield Fact("the released request's tokens", tuple(request.tokens), "It keeps its tokens.")


def cases() -> Iterator[Case]:
    # Single calls come first, since their failures point to one function.
    yield from (LookUp(b"x", (5, 6)), LookUp(b"y", (5, 6)), LookUp(b"x", (5, 7)))
    yield Evicting()
    repeated = Prompt((1, 2, 3, 4, 5))
    yield Prompts((repeated, repeated), 4)
    random = Random(0)

    def prompt() -> Prompt:
        blocks = random.choices(BLOCKS, (4, 1, 1), k=random.randint(1, 3))
        tokens = [token for block in blocks for token in block] + [7] * random.randint(0, 1)
        return Prompt(tuple(tokens), random.choice(("", "", "", "pepper")), random.random() < 0.15)

    for window in [None] * 50 + [2] * 10:
        yield Prompts(tuple(prompt() for _ in range(8)), random.randint(4, 7), window)
