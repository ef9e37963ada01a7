"""Benchmarks against the fastest comparable tools. Run `python -m benchmarks --help`."""
