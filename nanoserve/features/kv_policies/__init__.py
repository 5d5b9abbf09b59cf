"""Carries KV policies out. Start at `feature.py`, which hands the core one part for each seam."""
