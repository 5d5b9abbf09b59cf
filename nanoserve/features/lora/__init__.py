"""LoRA adapters: each request may add its own low-rank products to the model's linear layers."""
