"""Keeps cached blocks below the pool: in host memory, and on disk. See docs/kv-tiers.md."""
