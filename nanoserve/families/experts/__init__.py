"""Mixtures of experts, as one operation on each back end. `reference.py` says what it computes."""
