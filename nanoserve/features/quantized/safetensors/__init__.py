"""Safetensors whose config.json has a `quantization_config`. One file reads each method."""
