"""What structured output costs, and what its forced tokens save."""

import statistics
import time
from typing import Any

from bench import Contestant, Figures
from benchmarks.costs import ratio

FIELDS = {
    "product_name": {"type": "string", "maxLength": 30},
    "overall_sentiment": {"enum": ["positive", "negative", "neutral"]},
    "star_rating": {"type": "integer", "minimum": 1, "maximum": 5},
    "would_recommend": {"type": "boolean"},
    "short_summary": {"type": "string", "maxLength": 80},
}
RECORD = {"properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
# After its first key this forces nothing, and a string allows most of the vocabulary.
TEXT = {"properties": {"text": {"type": "string"}}, "required": ["text"]}
REVIEW = "Describe this review in JSON. Review {}: The kettle boils fast, but its lid is loose."


def structured_costs(who: Contestant, repeats: int) -> list[Figures]:
    from nanoserve import Engine, SamplingParams

    engine = Engine(who.model, **who.options)

    def run(params: list[Any]) -> tuple[float, list[int]]:
        engine.reset_prefix_cache()
        chats = [[{"role": "user", "content": REVIEW.format(i)}] for i in range(len(params))]
        start = time.perf_counter()
        outputs = engine.chat(chats, params, use_tqdm=False)
        return time.perf_counter() - start, [len(output.token_ids) for output in outputs]

    def speed(schema: Figures, count: int, **settings: Any) -> float:
        """Against free requests that generate as many tokens each."""
        form: Any = {"json": {"type": "object", **schema}}
        bound = [SamplingParams(temperature=0, structured_outputs=form, **settings)] * count
        _, lengths = run(bound)
        free = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for n in lengths]
        return statistics.median(run(free)[0] / run(bound)[0] for _ in range(repeats))

    return [
        ratio("32 requests for a record: speed against free text", speed(RECORD, 32), 0.9),
        ratio("32 requests for one long string: the same", speed(TEXT, 32, max_tokens=64), 0.9),
        ratio("one request for a record: the same", speed(RECORD, 1), 1.2),
    ]
