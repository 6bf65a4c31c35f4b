"""Compares calibrated quantization with llm-compressor, GPTQModel and AutoRound."""
