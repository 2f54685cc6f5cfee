"""Ours against the ordinary way, as ratios within one run: `python -m benchmarks --help`."""
