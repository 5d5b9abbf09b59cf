"""One module for each exercise, whose `cases()` gives its histories, the simplest first.

`tensors.py`, `workload.py` and `replay.py` hold what several of them, or the tests, share.
"""
