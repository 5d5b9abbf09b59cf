"""The parts of bench.py that need a checkout: peers, the limit, the chart and other measurements.

They build on bench.py and may use nanoserve's internals. bench.py imports them only inside the
functions that use them, so that it also works without this folder.
"""
