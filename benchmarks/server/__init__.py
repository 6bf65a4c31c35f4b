"""Benchmarks of `tensorcast serve`."""
