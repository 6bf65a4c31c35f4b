"""Measures the most used families of models through `generate`, against the floor that their bytes set."""
