"""Tensor parallelism: a transform that cuts the weights, and an executor that leads the ranks."""
