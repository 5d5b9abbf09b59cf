"""The GPU back ends. cuBLAS does most matrix products, and Triton the rest."""

import os

# Fused multiply-adds are Triton's default up to 3.9, which warns that they will need asking for.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
