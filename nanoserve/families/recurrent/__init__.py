"""Gated DeltaNet layers, whose state lives in the KV pool. Start at `state.py`."""
