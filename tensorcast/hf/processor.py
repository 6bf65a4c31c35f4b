"""Opens the processor of a vision-language model, and copies its settings."""

import shutil
from pathlib import Path

import transformers

from tensorcast.hf.hub import find_file, pinned, split_revision
from tensorcast.hf.sources import find_sources
from tensorcast.utils.errors import TensorcastError, first_line

SETTINGS_FILES = "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"


def _settings_files(name: str) -> dict[str, Path]:
    found = {file: find_file(name, file) for file in SETTINGS_FILES}
    return {file: Path(path) for file, path in found.items() if path}


def _source_with_processor(model: str) -> str | None:
    return next((name for name in find_sources(pinned(model)).names if _settings_files(name)), None)


def has_processor(model: str) -> bool:
    return _source_with_processor(model) is not None


def load_processor(model: str) -> transformers.ProcessorMixin:
    """Open the processor of a folder or a Hub model. An adapter without one of its own has that of its base."""
    source = _source_with_processor(model)
    if source is None:
        raise TensorcastError(f"{split_revision(model)[0]} has no processor for images")
    location, revision = split_revision(source)
    try:
        return transformers.AutoProcessor.from_pretrained(
            location, revision=revision or "main", trust_remote_code=False
        )
    except Exception as error:  # such as a missing torchvision, which some processors need
        cause = " ".join(str(error).split()) or first_line(error)
        raise TensorcastError(f"cannot load the processor of {location!r}: {cause[:240]}") from error


def copy_processor(model: str, folder: Path) -> None:
    """Copy the settings of a model's processor into a folder, if it has any."""
    source = _source_with_processor(model)
    for file, path in _settings_files(source).items() if source else ():
        shutil.copyfile(path, folder / file)
