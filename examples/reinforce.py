"""Reinforcement learning: nanoserve samples, torch trains, and the engine takes the new weights.

The model learns to answer sums correctly and then stop. The method is the core of GRPO: sample a
group of replies to each question, and make those that beat their group's mean more likely.
It needs transformers, for the trainer's copy of the model.
"""

import random
import re
import sys
import time

import torch
from transformers import AutoModelForCausalLM

from nanoserve import Engine, SamplingParams

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, QUESTIONS, REPLIES, TEMPERATURE = 12, 3, 8, 0.9

# With "processed_logprobs", the engine reports the distribution that it sampled from.
engine = Engine(MODEL, logprobs_mode="processed_logprobs", max_model_len=256)
params = SamplingParams(n=REPLIES, temperature=TEMPERATURE, max_tokens=12, logprobs=0)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)


def chat(a, b):
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"What is {a} + {b}?"},
    ]


def reward(reply, answer):
    """Half for a last number that is right, and half for stopping within `max_tokens`."""
    is_right = re.findall(r"\d+", reply.text)[-1:] == [str(answer)]
    return (is_right + (reply.finish_reason == "stop")) / 2


def padded(rows):
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


def learn(output, rewards):
    """Add one group's gradient. Returns each token's gap between the two log-probabilities."""
    # The trainer gets ids and not text, because tokenising again could give other ids.
    prompt, replies = output.prompt_token_ids, output.outputs
    ids = padded([prompt + reply.token_ids for reply in replies])
    sampled = padded(
        [[row[t].logprob for t, row in zip(r.token_ids, r.logprobs, strict=True)] for r in replies]
    )
    is_real = padded([[True] * len(reply.token_ids) for reply in replies])
    logits = model(ids[:, :-1], logits_to_keep=sampled.shape[1]).logits / TEMPERATURE
    logprobs = logits.log_softmax(-1).gather(2, ids[:, len(prompt) :, None])[..., 0]
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    loss = -(advantages[:, None] * logprobs)[is_real].mean()
    loss.backward()
    return (logprobs.detach() - sampled)[is_real].abs()


rng, start = random.Random(0), time.monotonic()
for step in range(STEPS):
    sums = [(rng.randrange(10), rng.randrange(10)) for _ in range(QUESTIONS)]
    outputs = engine.chat([chat(a, b) for a, b in sums], params, use_tqdm=False)
    engine.sleep()  # the trainer can use the KV pool's memory

    pairs = zip(outputs, sums, strict=True)
    rewards = torch.tensor([[reward(r, a + b) for r in out.outputs] for out, (a, b) in pairs])
    gaps = torch.cat([learn(*group) for group in zip(outputs, rewards, strict=True)])
    optimizer.step()
    optimizer.zero_grad()

    engine.update_weights(model.named_parameters())
    engine.wake_up()
    print(
        f"step {step:2}  {time.monotonic() - start:3.0f} s  reward {rewards.mean():.2f}  "
        f"logprob gap: mean {gaps.mean():.4f}, largest {gaps.max():.4f}  {outputs[0].text!r}"
    )
