"""Calibrated quantization: runs a model's graph on samples, a block at a time, and rounds its weights to fit them.

Start reading at api.py.
"""
