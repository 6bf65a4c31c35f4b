"""Calibrates a model on the peers' token ids, and prints its divergences beside llm-compressor's.

Usage: python -m benchmarks.quantizers.ours FOLDER MODEL SCHEME [SCHEME ...]
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from tabulate import tabulate
from torch import nn

import tensorcast as tc
from benchmarks.quantizers.peer import INT4_GROUP, divergence

TEXTS = "near", "far"


def original(name: str) -> nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def config_for(scheme: str) -> tc.QuantConfig:
    return tc.QuantConfig(scheme, group_size=INT4_GROUP if scheme.startswith("w4") else None)


def divergences(folder: Path, name: str, quant: tc.QuantConfig) -> dict[str, float]:
    """Calibrate by the default method, and return the divergence on each evaluation text."""
    texts = load_file(folder / "ids.safetensors")
    quantized = tc.calibrate_model(original(name), texts["calibration"], quant)
    exact = original(name)
    return {text: divergence(exact, quantized, texts[text]) for text in TEXTS}


def main() -> None:
    folder, name = Path(sys.argv[1]), sys.argv[2]
    for scheme in sys.argv[3:]:
        result = {"model": name, "tool": "tensorcast", "method": "gptq", "scheme": scheme}
        run = folder / f"{Path(name).name}-tensorcast-gptq-{scheme}"
        run.mkdir(exist_ok=True)
        (run / "result.json").write_text(json.dumps(result | divergences(folder, name, config_for(scheme))) + "\n")
    results = [json.loads(path.read_text()) for path in folder.glob("*/result.json")]
    columns = "scheme", "tool", "method", *TEXTS
    rows = [[result[key] for key in columns] for result in results if result["model"] == name and TEXTS[0] in result]
    print(tabulate(sorted(rows), columns, floatfmt=".4f"))


if __name__ == "__main__":
    main()
