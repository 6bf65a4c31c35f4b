"""A model's config as plain data, from a Hub id, a folder or a config.json. Nothing here imports transformers."""

import difflib
import functools
import os
from pathlib import Path
from typing import Any

from tensorcast.errors import TensorcastError
from tensorcast.files import read_json
from tensorcast.hub import find_file
from tensorcast.models import catalog

SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_from_hub = functools.lru_cache(maxsize=256)(find_file)  # one request for each file in a process


def _download(name: str, built_in: bool) -> Path:
    try:
        path, problem = _from_hub(name, "config.json"), "it has no config.json"
    except TensorcastError as error:
        path, problem = None, str(error).partition("config.json: ")[2]
    if path is None and not built_in:
        raise TensorcastError(
            f"{name!r} is no folder, and the Hub did not give it ({problem}); "
            "pass a folder with its weights, or a whole Hub id, as in OWNER/NAME"
        )
    if path is None:
        near = difflib.get_close_matches(name, list(catalog.MODELS), n=3)
        raise TensorcastError(
            f"{name!r} is no file or folder, is not built in, and the Hub did not give it ({problem}); "
            f"pass its config.json, or a built-in model such as {', '.join(near or list(catalog.MODELS)[3:6])}"
        )
    return path


def _config_path(name: str) -> Path | None:
    """The config of a model on this machine."""
    path = Path(name).expanduser()
    if os.path.isdir(path):
        return find_file(str(path), "config.json") or path / "config.json"
    local = os.path.exists(path) or name.lower().endswith(".json") or os.path.isabs(path) or name.startswith(".")
    return path if local else None


def _named_fields(name: str, built_in: bool) -> dict[str, Any]:
    """With the quantization that ModelOpt, AutoGPTQ or AutoAWQ may declare in a file of their own."""
    path = _config_path(name)
    if path is None and built_in and (known := catalog.look_up(name)):
        return known
    fields = read_json(path or _download(name, built_in), "config")
    text = fields.get("text_config")
    declared = fields.get("quantization_config") or (
        text.get("quantization_config") if isinstance(text, dict) else None
    )
    if declared is not None and not isinstance(declared, dict):
        raise TensorcastError(f"the quantization_config of {name} must be a JSON object")
    beside = name if path is None else str(path.parent) if path.name.lower() == "config.json" else None
    find = _from_hub if path is None else find_file
    for file, method in SIDE_FILES.items():
        if beside and (not declared or declared.get("quant_method") == method) and (side := find(beside, file)):
            own = read_json(side, "quantization config")
            nested = own.get("quantization")
            declared = {"quant_method": method, **(nested if isinstance(nested, dict) else own), **(declared or {})}
    return fields | ({"quantization_config": declared} if declared else {})


def find_fields(model: Any, built_in: bool = True) -> dict[str, Any]:
    if isinstance(model, str | os.PathLike):
        return _named_fields(os.fspath(model), built_in)
    if hasattr(model, "get_text_config") and not isinstance(model, type):
        return model.to_dict()
    raise TensorcastError(f"a model is a Hub id, a folder, a config.json or a transformers config, not {model!r}")
