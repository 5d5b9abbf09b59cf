"""A GGUF file that cannot be used gets an error that names the cause, in bounded memory."""

import copy
import random
import shutil
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from nanoserve.features.quantized.gguf.header import read_header
from tests.helpers import greedy, run
from tests.quantized import gguf_files


def write(folder, **options):
    return gguf_files.write(
        folder, folder / "m.gguf", lambda name: "F16" if "down" in name else "Q4_0", **options
    )


@pytest.fixture(scope="module")
def data(tiny, tmp_path_factory):
    return write(shutil.copytree(tiny, tmp_path_factory.mktemp("gguf") / "model")).read_bytes()


def put(data, at, number):
    return data[:at] + struct.pack("<Q", number) + data[at + 8 :]


def after(data, key):
    return data.index(key) + len(key)


DAMAGE = {
    "is not a GGUF file": lambda data: b"",
    "Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    "of version 1": lambda data: b"GGUF\1" + data[5:],
    "big-endian": lambda data: b"GGUF\0\0\0\3" + data[8:],
    "header goes past the end": lambda data: data[:300],
    "the tensor .* goes past the end": lambda data: data[:-100],
    "claims 1099511627776 tensors": lambda data: put(data, 8, 2**40),
    "claims 1099511627776 keys": lambda data: put(data, 16, 2**40),
    "truncated or damaged": lambda data: put(data, 24, 2**63),
    "claims 8589934592 items": lambda data: put(data, after(data, b"ggml.tokens") + 8, 2**33),
    "the architecture must be one of .*'mamba'": lambda data: data.replace(b"llama", b"mamba"),
    "lacks the tensor blk.1.ffn_up.weight": lambda data: data.replace(
        b"blk.1.ffn_up", b"blk.7.ffn_up"
    ),
    "two keys named 'tokenizer.ggml.eos_token_id'": lambda data: data.replace(
        b"ggml.bos_token_id", b"ggml.eos_token_id"
    ),
    "pre must be one of .*'gpt-9'.*`tokenizer`": lambda data: data.replace(b"gpt-2", b"gpt-9"),
}


@pytest.mark.parametrize("said", DAMAGE)
def test_a_damaged_file(make_engine, data, tmp_path, said):
    (path := tmp_path / "m.gguf").write_bytes(DAMAGE[said](data))
    with pytest.raises(ValueError, match=said):
        make_engine(path)


def test_a_tokenizer_from_elsewhere_replaces_one_that_is_not_known(
    make_engine, data, tiny, tmp_path
):
    (path := tmp_path / "m.gguf").write_bytes(data.replace(b"gpt-2", b"gpt-9"))
    assert len(make_engine(path, tokenizer=tiny).get_tokenizer().encode("abc")) == 4


IQ2 = gguf.GGMLQuantizationType.IQ2_XXS
EDITS = {
    "in the type IQ2_XXS.*Q4_K_M": lambda w: w.add_tensor(
        "x", np.zeros((1, 66), np.uint8), raw_dtype=IQ2
    ),
    "expert_count=8 is not supported": lambda w: w.add_expert_count(8),
    "holds no model, but .*adapter": lambda w: w.add_type("adapter"),
    "no use for.*attn_sinks": lambda w: w.add_tensor("blk.0.attn_sinks.weight", np.ones(4, "f")),
    "no use for.*cls.output": lambda w: w.add_tensor("cls.output.weight", np.ones((2, 64), "f")),
    "no use for.*output.bias": lambda w: w.add_tensor("output.bias", np.ones(259, "f")),
    "no use for.*rope_factors_short": lambda w: w.add_tensor(
        "rope_factors_short.weight", np.ones(8, "f")
    ),
    "has both blk.0.attn_qkv.weight and blk.0.attn_q.weight": lambda w: w.add_tensor(
        "blk.0.attn_qkv.weight", np.ones((128, 64), "f")
    ),
    "sampling.mirostat is not supported": lambda w: w.add_sampling_mirostat(2),
    "has shape .* metadata implies": lambda w: w.add_feed_forward_length(96),
}


@pytest.mark.parametrize("said", EDITS)
def test_a_file_that_is_not_supported(make_engine, tiny_copy, said):
    with pytest.raises(ValueError, match=said):
        make_engine(write(tiny_copy, edit=EDITS[said]))


def test_a_part_that_is_missing_or_renamed(make_engine, tiny_copy):
    first = write(tiny_copy, parts=3)
    (tiny_copy / "m-00003-of-00003.gguf").unlink()
    with pytest.raises(
        FileNotFoundError, match=r"m-00003-of-00003\.gguf, which is one of the 3 parts"
    ):
        make_engine(first)
    with pytest.raises(ValueError, match="one of 3 parts of a model, and its name does not agree"):
        make_engine(first.rename(tiny_copy / "whole.gguf"))


def test_a_tensor_that_two_parts_hold(make_engine, tiny_copy):
    def edit(writer):
        name, tensor = next(iter(writer.tensors[0].items()))
        writer.tensors[1][name] = copy.copy(tensor)

    with pytest.raises(ValueError, match=r"00001-of-00002\.gguf and .*00002\.gguf both hold"):
        make_engine(write(tiny_copy, parts=2, edit=edit))


def test_a_tag_matches_whole_and_an_ambiguous_one_is_refused(make_engine, tmp_path):
    for name in ("a-Q6_K_L.gguf", "a.Q8_0.gguf", "b.Q8_0.gguf", "mmproj-Q6_K.gguf"):
        (tmp_path / name).touch()
    with pytest.raises(FileNotFoundError, match="no GGUF file for Q6_K; it has Q6_K_L, Q8_0"):
        make_engine(f"{tmp_path}:Q6_K")
    with pytest.raises(ValueError, match=r"several files for q8_0: a\.Q8_0\.gguf, b\.Q8_0\.gguf"):
        make_engine(f"{tmp_path}:q8_0")


@pytest.mark.slow
def test_mutated_headers_load_or_are_refused_in_little_memory(make_engine, data, tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(data)
    end = min(tensor.start for tensor in read_header(path).tensors.values())
    rng, refused = random.Random(0), 0
    # Most of a header is its vocabulary, in which a change does little.
    places = [*range(after(data, b"ggml.tokens") + 40), *range(data.index(b"ggml.bos"), end)]
    tracemalloc.start()
    try:
        for _ in range(300):
            mutated = bytearray(data)
            for at in rng.sample(places, rng.choice([1, 1, 3])):
                mutated[at] = rng.choice(
                    [0, 1, 2, 9, 127, 255, mutated[at] ^ 1 << rng.randrange(8)]
                )
            path.write_bytes(mutated)
            try:
                engine = make_engine(path, backend="reference", num_blocks=4)
            except (ValueError, MemoryError) as error:
                assert str(path) in str(error)
                refused += 1
                continue
            try:
                assert len(run(engine, [1, 2], greedy(1))[0].token_ids) == 1
            except RuntimeError as error:  # a changed offset makes weights of other bytes
                assert "A weight may be damaged" in str(error)
        assert tracemalloc.get_traced_memory()[1] < 50e6 and 150 < refused < 300
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("key", "cause"),
    [(b"embedding_length", "embedding_length"), (b"attention.key_length", "channels")],
)
def test_a_size_that_no_tensor_has_is_refused_before_it_is_used(
    make_engine, data, tmp_path, key, cause
):
    at = after(data, key) + 4  # past its type
    (path := tmp_path / "m.gguf").write_bytes(
        data[:at] + (2**30).to_bytes(4, "little") + data[at + 4 :]
    )
    with pytest.raises(ValueError, match=cause):
        make_engine(path)
