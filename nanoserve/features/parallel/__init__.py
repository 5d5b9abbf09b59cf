"""Tensor parallelism: a transform that shards the weights, and an executor that runs all ranks."""
