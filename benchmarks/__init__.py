"""Benchmarks and the reproduction of the paper. Run them from a checkout: see docs/benchmarks.md."""
