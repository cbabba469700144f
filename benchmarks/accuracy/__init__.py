"""Accuracy under label noise: see docs/benchmarks.md."""
