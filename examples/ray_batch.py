"""A batch job on two engines, with Ray Data. It needs the `ray` extra."""

import sys

import ray

from nanoserve import SamplingParams
from nanoserve.ray_data import generate, start_ray

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
prompts = [f"The capital of {land} is" for land in ("France", "Japan", "Peru", "Kenya")]
start_ray()  # before the first dataset, which would start Ray with its default settings
rows = ray.data.from_items([{"prompt": prompt} for prompt in [*prompts, ""]])  # or read_parquet
params = SamplingParams(temperature=0, max_tokens=8)
for row in generate(rows, model, params, actors=2, batch_size=2).iter_rows():
    print(f"{row['prompt']!r} -> {row['error'] or row['generated_text']!r}")
