"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import os
from pathlib import Path

from tensorcast.errors import TensorcastError, first_line


def folder_of(model: str | os.PathLike[str]) -> str:
    """A model's folder, which any of its files may stand for. A Hub id stays as it is."""
    name = os.path.expanduser(os.fspath(model))
    return os.path.dirname(os.path.abspath(name)) if os.path.isfile(name) else name


def find_file(model: str, name: str) -> Path | None:
    """A model's file, in any letter case, fetched first if the model is on the Hub."""
    if os.path.isdir(model):
        found = min((own for own in os.listdir(model) if own.lower() == name.lower()), default=None)
        return Path(model, found) if found else None
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model, name))
    except errors.EntryNotFoundError:  # the repository lacks it, or it is not cached and the Hub is out of reach
        return None
    except Exception as error:
        raise TensorcastError(
            f"{model!r} is no folder, and the Hub did not give its {name}: {first_line(error)[:160]}"
        ) from error
