"""lm-evaluation-harness must score the same through the server as with transformers.

It needs the harness and a real model, so pytest leaves it alone. docs/server.md says how to run it.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import lm_eval

from bench import MODEL
from benchmarks.contestants import Contestant
from benchmarks.serving import server

TOLERANCE = 1e-3  # of a choice's log-likelihood
CAPITALS = {
    "Australia": "Canberra",
    "Bhutan": "Thimphu",
    "Brazil": "Brasília",
    "Burkina Faso": "Ouagadougou",
    "France": "Paris",
    "Iceland": "Reykjavík",
    "Japan": "Tokyo",
    "Moldova": "Chișinău",
}


def questions():
    """A small model gets some of these wrong, so that a score can move either way."""
    cities = list(CAPITALS.values())
    for i, country in enumerate(CAPITALS):
        choices = [cities[(i + step - i % 4) % len(cities)] for step in range(4)]
        yield {"question": f"The capital of {country} is", "choices": choices, "answer": i % 4}
    for i in range(16):
        a, b = 3 + 5 * i, 2 + 7 * i % 23
        choices = [str(a + b + step - i % 4) for step in range(4)]
        yield {"question": f"{a} + {b} =", "choices": choices, "answer": i % 4}


def evaluate(folder, kind, **arguments):
    """The task's scores, and each choice's log-likelihood and whether it is the greedy one."""
    data = Path(folder, "questions.jsonl")
    data.write_text("\n".join(map(json.dumps, questions())), encoding="utf-8")
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": folder},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    report = lm_eval.simple_evaluate(kind, arguments, [task], batch_size=8, bootstrap_iters=0)
    scores = {name: report["results"]["quiz"][f"{name},none"] for name in ("acc", "acc_norm")}
    return scores, [pair for row in report["samples"]["quiz"] for pair in row["filtered_resps"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--python", default=sys.executable, help="one that has nanoserve[server]")
    args = parser.parse_args()
    os.environ.pop("OPENAI_API_KEY", None)  # the harness would send it
    options = {"device": "cpu", "kv_cache_dtype": "float32"}
    ours = Contestant("nanoserve", args.model, "nanoserve", options, args.python)
    with tempfile.TemporaryDirectory() as folder:
        with server(ours) as port:
            url = f"http://127.0.0.1:{port}/v1/completions"
            scores, choices = evaluate(folder, "local-completions", model=args.model, base_url=url)
        oracle = {"dtype": "float32", "device": "cpu", "attn_implementation": "eager"}
        expected, references = evaluate(folder, "hf", pretrained=args.model, **oracle)
    pairs = list(zip(choices, references, strict=True))
    worst = max(abs(own[0] - reference[0]) for own, reference in pairs)
    disputed = sum(own[1] != reference[1] for own, reference in pairs)
    print(f"nanoserve:    {scores}\ntransformers: {expected}")
    print(f"{len(pairs)} choices: log-likelihoods within {worst:.1e}, {disputed} differ on greedy")
    if scores != expected or disputed or not worst <= TOLERANCE:
        sys.exit("They do not agree.")


if __name__ == "__main__":
    main()
