"""Helpers for the dotted paths of modules."""

import re


def without_numbers(module: str) -> str:
    """Replace the indices in a path with stars, so that `layers.3.mlp` becomes `layers.*.mlp`."""
    return re.sub(r"\b\d+\b", "*", module)


def list_member(module: str) -> str | None:
    """Cut a path after its first index, so that `layers.3.mlp` becomes `layers.3`. Return None if it has none."""
    found = re.match(r"(?:[^.]*\.)*?\d+(?=\.|$)", module)
    return found and found.group()
