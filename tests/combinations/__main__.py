"""Random cases for as long as you like, over more values than the test suite can afford.

    python -m tests.combinations --minutes 20 --seed 1

Each failure is printed with the command that runs it again.
"""

import argparse
import json
import logging
import random
import shlex
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

from tests.conftest import pytest_configure

pytest_configure()  # before anything imports Triton

import transformers  # noqa: E402

from nanoserve.support.host import usable_cores  # noqa: E402
from nanoserve.support.log import logger  # noqa: E402
from tests.combinations import check  # noqa: E402
from tests.combinations.cases import DIMENSIONS, INTERPRETED, refusals  # noqa: E402

WIDER = DIMENSIONS | {
    "backend": ["cpu"] * 28 + ["reference"] * 8 + ["triton", "flash2", "flash3", "flash3"],
    "block_size": [4, 4, 8, 16, 16, 16, 32, 64, 256],
    "budget": [1, 2, 3, 5, 16, 17, 33, 512],
    "proposer": [*DIMENSIONS["proposer"], "none", "auto", "other"],
    "kv": [*DIMENSIONS["kv"], "bfloat16"],
    "n": [1, 2, 3],
    "layers": [2, 3, 7],
    "drafts": [0, 1, 2, 5],  # 0 is adaptive
    "seqs": [1, 2, 3, 256, 256],
    "slots": [1, 2, 4],  # for adapters
    "updated": [False, False, True],  # the engine sleeps and gets its weights again first
    "eviction": ["lru", "fifo", "lfu"],
    "spare": [0, 0, 1, 3],  # blocks, in a tight pool
    "rounds": [1, 2],  # the second finds the cache warm
}
PLACES = [
    ["a_shape", "tri_shape", "minference", "blend"],
    ["streamingllm", "snapkv", "pyramidkv"],
    ["kivi"],
    ["quest", "retr_attn"],
]


def random_case(rng):
    case = {name: rng.choice(values) for name, values in WIDER.items()}
    if rng.random() < 0.4:
        joined = "+".join(rng.choice(place) for place in PLACES if rng.random() < 0.6)
        case["policy"] = joined or "none"
    case |= {"length": rng.randint(11, 90), "new": rng.randint(1, 40)}
    if case["backend"] in INTERPRETED:
        case |= {"length": rng.randint(11, 24), "new": rng.randint(1, 5), "layers": 2, "rounds": 1}
    if case["backend"] == "cpu":
        case["threads"] = rng.randint(1, min(usable_cores(), 2))
    if rng.random() < 0.5:
        case["boundary"] = rng.randint(1, case["length"])
    return case | {"seed": rng.randrange(10**6)}


def random_cases(seed, minutes):
    rng, end = random.Random(seed), time.monotonic() + 60 * minutes
    while time.monotonic() < end:
        case = random_case(rng)
        if not refusals(case) or rng.random() < 0.1:  # most would be refused otherwise
            yield case


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", type=json.loads, help="run this one alone")
    args, counts = parser.parse_args(), Counter()
    logger.setLevel(logging.ERROR)
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")
    with tempfile.TemporaryDirectory() as folder:
        models = check.Models(Path(folder))
        for case in [args.case] if args.case else random_cases(args.seed, args.minutes):
            try:
                if refusals(case):
                    check.check_refused(models, case, case["seed"])
                    counts["refused"] += 1
                else:
                    happened = check.check_same_answer(models, case, case["seed"])
                    counts.update(["same answer", f"on {case['backend']}", *happened])
            except Exception:
                counts["failed"] += 1
                again = f"python -m tests.combinations --case {shlex.quote(json.dumps(case))}"
                print(f"{traceback.format_exc(limit=-3)}Failed: {again}\n", flush=True)
    for what in ("failed", "refused", "same answer"):
        print(f"{counts[what]:6} {what}")
    for what in sorted(counts.keys() - {"failed", "refused", "same answer"}):
        print(f"{counts[what]:10} {what}")
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
