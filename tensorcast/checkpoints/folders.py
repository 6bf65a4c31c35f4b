"""Writes a checkpoint's folder: tensors in shards, and the whole in one step or not at all."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from tensorcast.checkpoints.tensors import EXTRA, INDEX, TOKENIZER_FILES, WEIGHTS, has_tokenizer
from tensorcast.files import same_folder
from tensorcast.models.fields import SIDE_FILES

SHARD_BYTES = 2 * 2**30
OLD_WEIGHTS = re.compile(  # and the files that describe their quantization
    "|".join([r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?", EXTRA, *SIDE_FILES]), re.IGNORECASE
)
OLD_TOKENIZER = {
    *TOKENIZER_FILES, "added_tokens.json", "special_tokens_map.json", "merges.txt", "chat_template.jinja",
    "chat_template.json", "additional_chat_templates",
}  # fmt: skip


def write_tensors(folder: Path, tensors: Iterator[tuple[str, Tensor]]) -> None:
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    start = total = 0

    def flush() -> None:
        safetensors.torch.save_file(held, folder / f"shard{len(shards)}", {"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and total - start + tensor.nbytes > SHARD_BYTES:
            flush()
            start = total
        held[name] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        total += tensor.nbytes
    flush()
    names = (
        [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))] if shards[1:] else [WEIGHTS]
    )
    for number, name in enumerate(names):
        (folder / f"shard{number}").rename(folder / name)
    if shards[1:]:
        where = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": where}, indent=2))


@contextlib.contextmanager
def replacing(folder: Path, source: str) -> Iterator[Path]:
    """Yields an empty folder for the model from `source`, which then takes `folder`'s place.

    Old weights go, and so does another model's tokenizer, whose files would be read as part of the new one's.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
    new, old = work / "new", work / "old"
    try:
        new.mkdir()
        yield new
        if folder.exists():
            foreign = OLD_TOKENIZER if has_tokenizer(str(new)) and not same_folder(source, folder) else ()
            for path in folder.iterdir():
                outdated = OLD_WEIGHTS.fullmatch(path.name) or path.name.lower() in foreign
                if not outdated and not (new / path.name).exists():
                    _carry_over(path, new / path.name)
            folder.rename(old)
        new.rename(folder)
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
        shutil.rmtree(work, ignore_errors=True)


def _carry_over(source: Any, target: Any) -> None:
    if os.path.isdir(source) and not os.path.islink(source):
        shutil.copytree(source, target, symlinks=True, copy_function=_carry_over)
        return
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)
