"""Embeddings, reranking, probabilities of options and hidden states: requests that sample nothing.

`recipe.py` reads what a checkpoint computes from its hidden states, `texts.py` tokenises for it,
`calls.py` makes the requests, and `hooks.py` brings their hidden states back from each step.
"""
