"""Products with quantised weights on the `cpu` back end.

`layout.py` arranges the weights, `product.py` has the loops, and `vectors.py` their instructions.
`int8.py` has the loops for `quantization="int8"`, whose inputs keep more bits.
"""
