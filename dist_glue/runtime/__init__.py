"""Execution on one device: its capabilities and defaults, and eager or CUDA-graph executors."""

import os

# oneDNN caches a compiled bf16 matmul for each shape, and packed batches seldom repeat one. Its default capacity of
# 1,024 takes a gigabyte, and is slower.
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "128")
