"""Measures speculative decoding: its speed on a GPU, and its acceptance on trained weights."""
