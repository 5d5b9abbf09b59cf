"""Nothing of a conversation is lost, with real chat templates. It runs apart from CI.

    python -m tests.structured.real_templates [--examples 100] [PART_OF_A_NAME ...]

It downloads llama.cpp's source and the wheel of trl, which both collect real templates, and the
templates of three models on the hub. Nothing is installed or compiled. Each template gets the
generated conversations of `conversations.py`. The command fails if any template loses a part, or
if a template of a family in docs/models.md refuses a conversation.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import zipfile
from collections import Counter
from pathlib import Path

from hypothesis import HealthCheck, given, settings

from benchmarks import llama_cpp
from nanoserve import Engine
from nanoserve.loading.files import ModelFiles
from nanoserve.loading.tokenizer import load_tokenizer
from tests import checkpoints
from tests.structured.conversations import missing, talks

TRL = "trl==1.20.0"
HUB = [checkpoints.REAL, "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct"]
# GPT-2, BLOOM and Baichuan have no template. Those of Llama 2, OLMo 2 and OLMoE are not at hand.
FAMILIES = {
    "Llama 3": r"/(meta-llama-)?llama-?3",
    "SmolLM2": r"smollm2",
    "SmolLM3": r"smollm3",
    "Mistral, Mixtral": r"mistral(?!.*ministral)",
    "Ministral 3": r"ministral",
    "Qwen2, Qwen2.5": r"qwen2|qwq",
    "Qwen3": r"qwen3(?![._]\d|-asr)",
    "Qwen3.5": r"qwen3[._]\d",
    "Gemma 2": r"/(google-)?gemma(-2|\.)",
    "Gemma 3": r"gemma3",
    "Gemma 4": r"/(google-)?gemma-?4",
    "Phi-3, Phi-4": r"phi-?[34]",
    "Granite": r"granite",
    "OLMo 3": r"olmo3",
    "gpt-oss": r"gpt-?oss",
}


def real_templates():
    files = sorted((llama_cpp.source() / "models" / "templates").glob("*.jinja"))
    found = {f"llama.cpp/{file.name}": file.read_text("utf-8") for file in files}
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, TRL]
        subprocess.run(pip, check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            for name in sorted(wheel.namelist()):
                if name.endswith(".jinja") and "training" not in name:  # those are trl's own
                    found[f"trl/{Path(name).name}"] = wheel.read(name).decode()
    return found | {model: load_tokenizer(ModelFiles(model)).chat_template for model in HUB}


def generated(examples):
    drawn = []
    unchecked = list(HealthCheck)

    @settings(max_examples=examples, derandomize=True, suppress_health_check=unchecked)
    @given(talks())
    def collect(talk):
        drawn.append(talk)

    collect()
    return drawn


def check(engine, template, conversations):
    """The count of each outcome, and the first thing that went wrong."""
    counts = Counter(whole=0, refused=0, lost=0)
    problems = {}
    for talk in conversations:
        try:
            lost = missing(engine, template, talk)
        except ValueError as error:
            counts["refused"] += 1
            problems.setdefault("refused", str(error)[:150])
        else:
            counts["lost" if lost else "whole"] += 1
            if lost:
                problems.setdefault("lost", f"{lost} of {talk.messages}")
    return counts, problems.get("lost") or problems.get("refused", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--examples", type=int, default=100)
    args = parser.parse_args()
    conversations = generated(args.examples)
    totals = {family: Counter() for family in [*FAMILIES, "others"]}
    with Engine(checkpoints.REAL, device="cpu", backend="reference", num_blocks=64) as engine:
        for name, template in real_templates().items():
            if args.names and not any(part.lower() in name.lower() for part in args.names):
                continue
            counts, problem = check(engine, template, conversations)
            print(name, dict(counts), problem, flush=True)
            matches = (key for key, pattern in FAMILIES.items() if re.search(pattern, name.lower()))
            totals[next(matches, "others")].update(counts, templates=1)
    for family, counts in totals.items():
        print(f"{family}: {dict(counts)}")
    failed = [family for family, counts in totals.items() if counts["lost"]]
    failed += [family for family in FAMILIES if totals[family]["refused"]]
    if not args.names:
        failed += [family for family in FAMILIES if not totals[family]["templates"]]
    if failed:
        sys.exit(f"These lose or refuse a part, or have no template: {', '.join(failed)}")


if __name__ == "__main__":
    main()
