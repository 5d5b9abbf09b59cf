"""The parts of the benchmark that need a checkout: peers, the limit, the chart and other costs.

They build on bench.py, which imports none of them, and they may use nanoserve's internals. Every
worker process loads extras.py, also in a peer's environment or with another checkout's nanoserve.
So the modules that extras.py imports must import nanoserve and other packages inside functions.
"""
