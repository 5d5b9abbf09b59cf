"""The engine in 16 bits at a real shape, against transformers in float32, with random weights.

    python -m tests.gpu.accuracy [--dry-run]

It fails if the engine's mean error is over one and a half times that of transformers in 16 bits.
"""

import random
import sys
import tempfile
import time

import torch
import transformers

import bench
from nanoserve import Engine, SamplingParams

MARGIN = 1.5


class Oracle:
    def __init__(self, folder, dry_run):
        self.device = "cpu" if dry_run else "cuda"
        is_old = not dry_run and torch.cuda.get_device_capability() < (8, 0)
        self.dtype = torch.float16 if is_old else torch.bfloat16
        self.new_tokens = 8 if dry_run else 64
        shape = bench.shape_of("qwen3-0.6b", dry_run)
        del shape["torch_dtype"]
        torch.manual_seed(0)
        with torch.device(self.device):
            config = transformers.AutoConfig.for_model(**shape)
            model = transformers.AutoModelForCausalLM.from_config(config)
        # With transformers' own small weights, attention would hardly change the answer.
        for weight in model.parameters():
            if weight.ndim == 1:
                weight.data.normal_(1, 0.2)
            else:
                weight.data.normal_(0, weight.shape[1] ** -0.5)
        model.to(self.dtype).save_pretrained(folder)
        load = transformers.AutoModelForCausalLM.from_pretrained
        self.models = [load(folder, dtype=t).to(self.device) for t in (torch.float32, self.dtype)]
        rng = random.Random(0)
        lengths = (5, 19) if dry_run else (5, 70, 700, 3000)
        self.prompts = [[rng.randrange(shape["vocab_size"]) for _ in range(n)] for n in lengths]

    @torch.inference_mode()
    def errors(self, engine):
        """The mean error of the engine's likeliest log-probabilities, and that of transformers."""
        params = SamplingParams(max_tokens=self.new_tokens, ignore_eos=True, seed=0, logprobs=20)
        ours, theirs = [], []
        for output in engine.generate(self.prompts, params, use_tqdm=False):
            ids = torch.tensor([output.prompt_token_ids + output.token_ids[:-1]]).to(self.device)
            logits = (model(ids, logits_to_keep=self.new_tokens).logits[0] for model in self.models)
            exact, rounded = (each.float().log_softmax(-1).cpu() for each in logits)
            for place, row in enumerate(output.outputs[0].logprobs):
                found = torch.tensor([entry.logprob for entry in row.values()])
                ours.append(found - exact[place, list(row)])
                theirs.append(rounded[place, list(row)] - exact[place, list(row)])
        return [float(torch.cat(errors).abs().mean()) for errors in (ours, theirs)]


def run_without_blocking_calls(engine, prompts):
    """PyTorch raises if anything but the step's own fence makes the host wait."""
    plain = SamplingParams(max_tokens=8, ignore_eos=True, top_k=20, top_p=0.9)
    edited = SamplingParams(max_tokens=8, ignore_eos=True, presence_penalty=1, logprobs=1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for params in (plain, edited):
            engine.generate(prompts, params, use_tqdm=False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    print("No call blocks the host.")


def main(dry_run):
    transformers.logging.disable_progress_bar()
    verdicts = []

    def check(title, engine):
        ours, theirs = oracle.errors(engine)
        verdicts.append(ours <= MARGIN * theirs)
        verdict = "passed" if verdicts[-1] else "FAILED"
        print(f"{title}: mean error {ours:.4f}, and transformers' {theirs:.4f}: {verdict}")

    def start(**options):
        began = time.perf_counter()
        usual = {"backend": "triton", "num_blocks": 512, "use_tqdm_on_load": False}
        engine = Engine(folder, dtype=str(oracle.dtype).removeprefix("torch."), **usual, **options)
        print(f"Started in {time.perf_counter() - began:.1f} s with {options or 'the defaults'}.")
        return engine

    with tempfile.TemporaryDirectory() as folder:
        oracle = Oracle(folder, dry_run)
        with start(enforce_eager=True) as engine:
            check("Eager", engine)
        with start(enforce_eager=True, batch_invariant=True) as engine:
            check("batch_invariant", engine)
        with start() as engine:
            check("With graphs", engine)
            engine.sleep()
            engine.wake_up()
            check("After sleeping", engine)
            if not dry_run:
                run_without_blocking_calls(engine, oracle.prompts)
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main("--dry-run" in sys.argv))
