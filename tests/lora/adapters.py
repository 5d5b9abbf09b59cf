"""Random adapters, made and saved by peft."""

import torch

from nanoserve import LoRARequest


def save(base, folder, seed=0, **settings):
    """Returns its request, and peft's model. peft starts B at zero, which would test nothing."""
    import peft
    import transformers

    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    usual = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    model = peft.get_peft_model(model, peft.LoraConfig(**usual | settings)).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder)
    return LoRARequest(folder.name, seed, folder), model
