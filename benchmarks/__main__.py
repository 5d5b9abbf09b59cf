"""The whole benchmark. In a checkout, `python bench.py` runs this module."""

import bench
from benchmarks.extras import FullBenchmark

if __name__ == "__main__":
    bench.main(FullBenchmark)
