"""Checkpoints: reading 16-bit and quantized ones a tensor at a time, and writing compressed-tensors."""
