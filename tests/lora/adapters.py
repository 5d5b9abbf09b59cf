"""Random adapters."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from nanoserve import LoRARequest


def save(base, folder, seed=0, **settings):
    """Made by peft. Returns its request and the model. B is random, since zero tests nothing."""
    import peft
    import transformers

    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    usual = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    model = peft.get_peft_model(model, peft.LoraConfig(**usual | settings)).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name or ("lora_A" in name and not weight.any()):
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder)
    return LoRARequest(folder.name, seed, folder), model


def random_for(base, seed):
    """One for the attention of any family's checkpoint. It is saved once, beside that."""
    folder = base.with_name(f"{base.name}-adapter-{seed}")
    if not folder.exists():
        generator, tensors = torch.Generator().manual_seed(seed), {}
        for name, weight in load_file(base / "model.safetensors").items():
            if re.search(r"[._](attn|attention)\.\w+\.weight", name) and weight.ndim == 2:
                outputs, inputs = (weight.T if ".c_" in name else weight).shape  # GPT-2's differ
                for half, shape in {"A": (2, inputs), "B": (outputs, 2)}.items():
                    key = name.replace(".weight", f".lora_{half}.weight")
                    tensors[key] = 0.1 * torch.randn(shape, generator=generator)
        folder.mkdir()
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps({"r": 2}))
    return LoRARequest(folder.name, seed, folder)
