"""Products with quantised weights on the `cpu` back end.

`layout.py` arranges the weights, `product.py` has the loops, and `vectors.py` their instructions.
"""
