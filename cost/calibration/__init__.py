"""Fits the kernel models to measured times, from tables or from this machine's GPU."""
