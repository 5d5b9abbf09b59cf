"""Tensor parallelism: a transform that shards the weights, and a worker that runs all ranks."""
