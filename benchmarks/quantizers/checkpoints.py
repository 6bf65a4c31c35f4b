"""Loads each checkpoint that `peer` wrote, and compares our logits with those of the tool that wrote it.

Usage: python -m benchmarks.quantizers.checkpoints FOLDER [GLOB]

The error is the norm of the difference over the norm of the tool's logits. We compute in fp32. A tool that computes in
16 bits has a rounding error of its own, which is most of the difference.
"""

import sys
from pathlib import Path

from safetensors.torch import load_file
from tabulate import tabulate
from torch import Tensor, nn

import tensorcast as tc
from tensorcast.compiler.eager.linears import quantized_linear
from tensorcast.hf.prepared import quantized_weight


def worst_linear(model: nn.Module, recorded: dict[str, Tensor]) -> str:
    """Return the largest error of any linear on the tool's own input, which no earlier rounding has changed."""
    errors = []
    for name in (key.removesuffix(".input") for key in recorded if key.endswith(".input")):
        ours = quantized_linear(recorded[f"{name}.input"].float(), *quantized_weight(model, name), None)
        theirs = recorded[f"{name}.output"].float()
        errors.append((ours - theirs).norm() / theirs.norm())
    return f"{max(errors):.1e}" if errors else ""


def compare(run: Path) -> tuple[str, ...]:
    recorded = load_file(run / "logits.safetensors")
    model = tc.load(next(run.rglob("config.json")).parent, dtype="float32", device="cpu")
    ours = model(recorded["ids"], use_cache=False).logits
    theirs = recorded["logits"].float()
    error = (ours - theirs).norm() / theirs.norm()
    divergence = (theirs.softmax(-1) * (theirs.log_softmax(-1) - ours.log_softmax(-1))).sum(-1).mean()
    agreement = (ours.argmax(-1) == theirs.argmax(-1)).float().mean()
    figures = f"{error:.1e}", f"{divergence:.1e}", f"{agreement:.1%}", worst_linear(model, recorded)
    return run.name, str(recorded["logits"].dtype), *figures


def main() -> None:
    folder, glob = [*sys.argv[1:], "*"][:2]
    rows = []
    for path in sorted(Path(folder).glob(f"{glob}/logits.safetensors")):
        rows.append(compare(path.parent))
        print(*rows[-1], file=sys.stderr, flush=True)
    headers = "run", "the tool's dtype", "logit error", "KL", "top-1", "worst linear"
    print(tabulate(rows, headers, disable_numparse=True))


if __name__ == "__main__":
    main()
