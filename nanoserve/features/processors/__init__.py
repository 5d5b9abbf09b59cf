"""`SamplingParams(logits_processors=)`: functions that change logits before sampling."""
