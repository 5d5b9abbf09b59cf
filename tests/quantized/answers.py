import torch

from tests import checkpoints
from tests.helpers import greedy, random_ids, run


def error_from_transformers(engine, folder, length=40):
    """The largest, over the likeliest tokens at every position of a prompt."""
    ids = random_ids(length)
    (output,) = run(engine, ids, greedy(0, prompt_logprobs=5))
    oracle = checkpoints.oracle_logprobs(folder, ids)
    errors = [
        entry.logprob - oracle[position, token]
        for position, row in enumerate(output.prompt_logprobs[1:])
        for token, entry in row.items()
    ]
    return float(torch.tensor(errors).abs().max())
