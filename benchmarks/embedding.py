"""Races embedding engines on texts of mixed length, and on one short query.

Each contestant tokenises, pools and normalises, and their vectors are compared with each other.
The peers get the texts sorted by length, so that their batches need little padding.
"""

import importlib
import random
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np

from bench import Contestant, Figures, peak_memory_mb, worker
from benchmarks.peers import PEER_HOME, peer_python

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = 2000
QUERY = "How do I catch an exception?"
PACKAGES = ["sentence-transformers", "onnx", "onnxruntime", "openvino"]
INPUTS = ["input_ids", "attention_mask", "token_type_ids"]

Embed = Callable[[list[str]], Any]  # gives [texts, hidden]


def make_texts(count: int) -> list[str]:
    """Passages of 4 to 150 words from Python's help topics. Most are short, as real ones are."""
    from pydoc_data.topics import topics

    words = [word for _, text in sorted(topics.items()) for word in text.split() if word.isalpha()]
    rng = random.Random(0)
    starts = [rng.randrange(len(words) - 150) for _ in range(count)]
    return [" ".join(words[i : i + round(4 * 37.5 ** rng.random())]) for i in starts]


# What runs in a contestant's worker process


def _nanoserve(who: Contestant) -> Embed:
    from nanoserve import Engine

    engine = Engine(who.model, **who.options)
    return lambda texts: [out.embedding for out in engine.embed(texts, use_tqdm=False)]


def _reference(who: Contestant) -> Any:
    return importlib.import_module("sentence_transformers").SentenceTransformer(who.model)


def _sentence_transformers(who: Contestant) -> Embed:
    model = _reference(who)
    return lambda texts: model.encode(texts, batch_size=who.options["batch"])


def _exported(who: Contestant) -> str:
    """The path of an ONNX file of the whole model, with its pooling."""
    torch = importlib.import_module("torch")
    path = PEER_HOME / "onnx-models" / ("".join(filter(str.isalnum, who.model)) + ".onnx")
    if path.exists():
        return str(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    model = _reference(who)
    model[0].auto_model.set_attn_implementation("eager")  # which ONNX Runtime knows how to fuse
    whole = torch.nn.Sequential(model)
    whole.forward = lambda *x: model(dict(zip(INPUTS, x, strict=True)))["sentence_embedding"]
    example = model.tokenizer([QUERY, "A"], padding=True, return_tensors="pt")
    unfinished = path.with_suffix(".partial")
    torch.onnx.export(
        whole.eval(),
        tuple(example[name] for name in INPUTS),
        unfinished,
        input_names=INPUTS,
        dynamic_axes={name: {0: "texts", 1: "tokens"} for name in INPUTS},
        dynamo=False,
    )
    return str(unfinished.rename(path))


def _in_batches(who: Contestant, run: Callable[[list[Figures]], list[Any]]) -> Embed:
    tokenizer = importlib.import_module("tokenizers").Tokenizer.from_pretrained(who.model)
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def padded(rows: list[list[int]]) -> Figures:
        ids = np.array([row + [0] * (len(rows[-1]) - len(row)) for row in rows])
        mask = np.arange(ids.shape[1]) < np.array([[len(row)] for row in rows])
        return dict(zip(INPUTS, (ids, mask.astype(np.int64), np.zeros_like(ids)), strict=True))

    def embed(texts: list[str]) -> Any:
        rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order = np.argsort([len(row) for row in rows])
        size = who.options["batch"]
        batches = [[rows[i] for i in order[at : at + size]] for at in range(0, len(rows), size)]
        return np.concatenate(run([padded(batch) for batch in batches]))[np.argsort(order)]

    return embed


def _onnx_runtime(who: Contestant) -> Embed:
    runtime = importlib.import_module("onnxruntime")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = importlib.import_module("torch").get_num_threads()
    optimizer = importlib.import_module("onnxruntime.transformers.optimizer")
    config = importlib.import_module("transformers").AutoConfig.from_pretrained(who.model)
    sizes = config.num_attention_heads, config.hidden_size
    fused = optimizer.optimize_model(_exported(who), "bert", *sizes)
    session = runtime.InferenceSession(fused.model.SerializeToString(), options)
    return _in_batches(who, lambda batches: [session.run(None, batch)[0] for batch in batches])


def _openvino(who: Contestant) -> Embed:
    openvino = importlib.import_module("openvino")
    hints = {"PERFORMANCE_HINT": who.options["hint"]}
    queue = openvino.AsyncInferQueue(openvino.compile_model(_exported(who), "CPU", hints))

    def run(batches: list[Figures]) -> list[Any]:
        done = {}

        def keep(request: Any, index: int) -> None:
            done[index] = request.get_output_tensor().data.copy()

        queue.set_callback(keep)
        for index, batch in enumerate(batches):
            queue.start_async(batch, index)
        queue.wait_all()
        return [done[index] for index in range(len(batches))]

    return _in_batches(who, run)


@cache
def _started(who: Contestant) -> Embed:
    starters = {
        "nanoserve": _nanoserve,
        "sentence-transformers": _sentence_transformers,
        "ONNX Runtime": _onnx_runtime,
        "OpenVINO": _openvino,
    }
    embed = starters[who.engine](who)
    embed(make_texts(64))
    return embed


def first_vectors(who: Contestant) -> Any:
    return np.array(_started(who)(make_texts(16))).tolist()


def run_texts(who: Contestant, count: int) -> Figures:
    texts = make_texts(count)
    embed = _started(who)
    start = time.perf_counter()
    vectors = embed(texts)
    seconds = time.perf_counter() - start
    held_mb = (sum(map(len, texts)) + sum(vector.nbytes for vector in vectors)) / 1e6
    return {"seconds": seconds, "peak_mb": peak_memory_mb(), "held_mb": held_mb}


def run_query(who: Contestant) -> float:
    """The median of many, in seconds."""
    embed = _started(who)
    times = []
    for _ in range(200):
        start = time.perf_counter()
        embed([QUERY])
        times.append(time.perf_counter() - start)
    return statistics.median(times)


# The race


def peers(model: str, given_python: str | None) -> list[Contestant]:
    python = peer_python("embedding", PACKAGES, given_python)
    settings: list[tuple[str, Figures]] = [  # batches of 1, 16 and 32 are slower on two cores
        ("sentence-transformers", {"batch": 8}),
        ("ONNX Runtime", {"batch": 4}),
        ("OpenVINO", {"batch": 4, "hint": "THROUGHPUT"}),
        ("OpenVINO", {"batch": 4, "hint": "LATENCY"}),
    ]
    labels = [f"{name} {options.get('hint', '').lower()}".strip() for name, options in settings]
    return [
        Contestant(name, model, label, options, python)
        for label, (name, options) in zip(labels, settings, strict=True)
    ]


def embedding_costs(ours: Contestant, others: list[Contestant], repeats: int) -> list[Figures]:
    contestants = [ours, *others]
    with ExitStack() as stack:
        workers = [stack.enter_context(worker(who)) for who in contestants]
        vectors = [np.array(call(first_vectors)) for call in workers]
        for who, theirs in zip(contestants, vectors, strict=True):
            if not np.allclose(theirs, vectors[0], atol=0.02):
                raise SystemExit(f"{who.label} gives other vectors than {ours.label}")
        batches = [[call(run_texts, TEXTS) for call in workers] for _ in range(repeats)]
        queries = [[call(run_query) for call in workers] for _ in range(repeats)]
        many = workers[0](run_texts, 10 * TEXTS)
    seconds = np.median([[run["seconds"] for run in turn] for turn in batches], axis=0)
    found = {
        f"{what}: {who.label}": value
        for what, values in (
            (f"seconds to embed {TEXTS:,} texts", seconds),
            ("ms to embed one query", np.median(queries, axis=0) * 1e3),
        )
        for who, value in zip(contestants, values.tolist(), strict=True)
    }
    for count, run in ((TEXTS, batches[-1][0]), (10 * TEXTS, many)):
        found[f"peak MB beside {count:,} texts and their vectors"] = run["peak_mb"] - run["held_mb"]
    return [{"cost": name, "measured": value} for name, value in found.items()]
