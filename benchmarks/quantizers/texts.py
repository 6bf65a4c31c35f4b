"""Cuts the calibration and evaluation texts into token ids, so that every tool gets exactly the same ones.

Usage: python -m benchmarks.quantizers.texts JARGON FOLDER

JARGON is the public-domain Jargon File, which Debian's `jargon-text` installs as
/usr/share/doc/jargon-text/jargon.txt.gz. It gives the calibration text and, from other entries, the evaluation text
"near". The evaluation text "far" is the language reference that ships with Python.
"""

import gzip
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
WINDOW_TOKENS = 256
CALIBRATION_WINDOWS = 16
EVALUATION_WINDOWS = 8


def _spread_windows(text: str, count: int) -> Tensor:
    """Return `count` windows that are evenly spaced over a text, without its first and last part."""
    paragraphs = (" ".join(paragraph.split()) for paragraph in text.split("\n\n"))
    unwrapped = "\n\n".join(dict.fromkeys(filter(None, paragraphs)))
    ids = transformers.AutoTokenizer.from_pretrained(TOKENIZER)(unwrapped, return_tensors="pt", verbose=False).input_ids
    starts = torch.linspace(0.1, 0.9, count).mul(ids.shape[1]).long()
    return torch.stack([ids[0, start : start + WINDOW_TOKENS] for start in starts])


def main() -> None:
    jargon, folder = map(Path, sys.argv[1:])
    windows = _spread_windows(gzip.decompress(jargon.read_bytes()).decode(), CALIBRATION_WINDOWS + EVALUATION_WINDOWS)
    is_held_out = torch.arange(len(windows)) % 3 == 1
    far = _spread_windows("\n\n".join(topics.values()), EVALUATION_WINDOWS)
    folder.mkdir(parents=True, exist_ok=True)
    ids = {"calibration": windows[~is_held_out], "near": windows[is_held_out], "far": far}
    save_file(ids, folder / "ids.safetensors")


if __name__ == "__main__":
    main()
