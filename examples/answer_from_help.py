"""Answers a question from Python's help topics: embed, retrieve, rerank, generate.

python examples/answer_from_help.py "What does the nonlocal statement do?"
"""

import sys
import textwrap
from pydoc_data.topics import topics

import numpy as np

from nanoserve import Engine, SamplingParams

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WRITER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def split(text: str) -> list[str]:
    return textwrap.wrap(" ".join(text.split()), width=500)


def retrieve(question: str, passages: list[str], count: int) -> list[str]:
    """The passages whose vectors are nearest to the question's. That is quick, but rough."""
    with Engine(EMBEDDER) as engine:
        # A few passages are tables, with more tokens than the model reads.
        outputs = engine.embed([question, *passages], truncate_prompt_tokens=-1)
    vectors = np.stack([output.embedding for output in outputs])
    cosines = vectors[1:] @ vectors[0]  # this model's vectors have length 1
    return [passages[index] for index in np.argsort(-cosines)[:count]]


def rerank(question: str, passages: list[str], count: int) -> list[str]:
    """A cross-encoder reads the question together with each passage, and so judges better."""
    with Engine(RERANKER) as engine:
        scores = np.array([output.score for output in engine.score(question, passages)])
    return [passages[index] for index in np.argsort(-scores)[:count]]


def answer(question: str, passages: list[str]) -> str:
    context = "\n\n".join(passages)
    content = f"{context}\n\nAnswer briefly, from the text above: {question}"
    with Engine(WRITER) as engine:
        params = SamplingParams(temperature=0, max_tokens=100)
        (output,) = engine.chat([{"role": "user", "content": content}], params)
    return output.text


if __name__ == "__main__":
    question = " ".join(sys.argv[1:]) or "What does the nonlocal statement do?"
    passages = sorted({passage for text in topics.values() for passage in split(text)})
    best = rerank(question, retrieve(question, passages, 20), 3)
    print(*(f"> {passage}" for passage in best), answer(question, best), sep="\n\n")
