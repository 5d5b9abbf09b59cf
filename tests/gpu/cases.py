"""Ragged batches, and runs of them that compare a back end with the reference."""

import random
from dataclasses import replace

import torch

from nanoserve import SamplingParams
from nanoserve.backends.reference import ReferenceBackend
from nanoserve.model.ops import Norm
from nanoserve.runner.batch import build_batch
from nanoserve.step import Chunk
from tests.gpu.device import skip_unless_the_card_has
from tests.helpers import greedy, random_ids, run
from tests.rounding import NOISE, assert_rounded

MIXED = [(70, 1), (0, 19), (133, 3), (0, 1), (15, 2)]  # each chunk's (cached tokens, new tokens)


def close(actual, expected, roundings=1):
    """For a result whose terms were rounded to its type this many times on the way.

    One rounding moves a term by at most half of the type's epsilon times its size. Terms may
    cancel, so their size is taken to be that of the largest number in the row.
    """
    size = expected.abs().amax(-1, keepdim=True).float()
    allowed = NOISE + roundings * torch.finfo(actual.dtype).eps / 2 * size
    excess = ((actual.float() - expected.float()).abs() / allowed).max()
    assert actual.shape == expected.shape and excess <= 1, f"{excess:.2f} times the allowed error"


def shuffled_chunks(sizes, block_size):
    """Chunks whose blocks are scattered over a pool, except its first and last; and its size."""
    counts = [-(-(cached + new) // block_size) for cached, new in sizes]
    free = random.Random(0).sample(range(1, sum(counts) + 1), sum(counts))
    tables = [tuple(free.pop() for _ in range(count)) for count in counts]
    chunks = [
        Chunk(str(i), cached, new, tuple(random_ids(new, i)), (table,), (), None)
        for i, ((cached, new), table) in enumerate(zip(sizes, tables, strict=True))
    ]
    return chunks, sum(counts) + 2


def check_attention(backend, spec, sizes, dtype, kv_dtype=None, block_size=16, normed=True):
    """Store and attend, in a pool that is NaN wherever no query may look."""
    skip_unless_the_card_has(dtype), skip_unless_the_card_has(kv_dtype)
    torch.manual_seed(0)
    device, reference = backend.device, ReferenceBackend(backend.device, 1)
    chunks, blocks = shuffled_chunks(sizes, block_size)
    shape = blocks, *backend.block_shape(spec, block_size)
    cache = torch.full(shape, torch.nan, dtype=kv_dtype or dtype, device=device)
    for chunk in chunks:
        oldest = max(0, chunk.start - spec.window + 1) if spec.window else 0
        slots = torch.arange(oldest, chunk.start)
        where = torch.tensor(chunk.tables[0])[slots // block_size], slice(None), slots % block_size
        cache[where] = torch.randn(len(slots), 2, spec.kv_heads, spec.head_size).to(cache)
    batch = build_batch(chunks, block_size, device)
    qkv = torch.randn(len(batch.token_ids), (spec.heads + 2 * spec.kv_heads) * spec.head_size)
    norms = [Norm((torch.rand(spec.head_size) + 0.5).to(dtype), 1e-6) for _ in "qk"]
    ours, theirs = (b.attention(spec, norms if normed else None) for b in (backend, reference))
    cos_sin = backend.rotary(100 ** -torch.linspace(0, 1, spec.head_size // 2), 1.1)(
        batch.positions
    )

    qkv, exact_cache = qkv.to(device, dtype), cache.to(torch.float32, copy=True)
    queries = ours.rotate_and_store(qkv, cos_sin, cache, batch.slot_mapping[0])
    assert_rounded(
        queries, theirs.rotate_and_store(qkv.float(), cos_sin, exact_cache, batch.slot_mapping[0])
    )
    assert_rounded(cache, exact_cache)
    # The reference reads what the kernel stored, in the type that the kernel multiplies in.
    # The kernel then rounds twice: the softmax's weights, and the result.
    expected = theirs.attend(queries.float(), cache.to(dtype), batch.context(0))
    close(ours.attend(queries, cache, batch.context(0)), expected, roundings=2)


PROMPTS = [random_ids(13), [*random_ids(13)[:9], 7], [5]]
SAMPLED = SamplingParams(seed=3, max_tokens=6, ignore_eos=True, logprobs=2, temperature=0.8)
PARAMS = [
    greedy(6, logprobs=2, prompt_logprobs=1),
    replace(SAMPLED, top_p=0.8, top_k=30, frequency_penalty=1, repetition_penalty=1.3),
    replace(
        SAMPLED,
        min_p=0.05,
        logit_bias={3: 2},
        allowed_token_ids=range(50),
        min_tokens=2,
        stop_token_ids=[0],
    ),
]


def assert_same_as_reference(engine, reference):
    """Equal tokens, and log-probabilities within 1e-3. Both engines are in float32."""
    for ours, theirs in zip(
        run(engine, PROMPTS, PARAMS), run(reference, PROMPTS, PARAMS), strict=True
    ):
        assert ours.token_ids == theirs.token_ids
        rows = [out.logprobs + (out.prompt_logprobs or [])[1:] for out in (ours, theirs)]
        for row, expected in zip(*rows, strict=True):
            assert row.keys() == expected.keys()
            assert all(abs(row[token].logprob - expected[token].logprob) < 1e-3 for token in row)
