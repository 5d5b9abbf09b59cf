"""Quantised weights, which stay packed in memory.

`gguf/` and `safetensors/` decode each file format into `codes.py`'s one form, without loss.
`rounding.py` makes the same form from unquantised weights.
`matrix.py` slices and stacks that form, and `cpu/` and `gpu.py` multiply by it.
"""
