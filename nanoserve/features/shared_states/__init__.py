"""Lets requests that arrive together share a prefix, in a model with recurrent layers.

A block of KV can be shared in the step that computes it. A recurrent state is whole only after that
step, so the later request waits for it.
"""
