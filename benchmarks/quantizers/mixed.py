"""Compares the search's mixes with one scheme in all layers, at equal predicted time.

Usage: python -m benchmarks.quantizers.mixed FOLDER MODEL [SCHEME ...]

The mixes are the frontier's best that are no slower than one and two thirds of the way from `w4a16` to `w8a16`. Each is
calibrated on the whole calibration text, and priced again as a whole. SCHEMEs replace the search's default ones.
"""

import json
import sys
from pathlib import Path

from safetensors.torch import load_file

import tensorcast as tc
from benchmarks.quantizers.ours import TEXTS, config_for, divergences, original

HARDWARE = "h100"
MAX_DIVERGENCE = 0.05
ENDS = "w4a16", "w8a16"
SHARES = 1 / 3, 2 / 3


def show(label: str, seconds: float, found: dict[str, float]) -> None:
    print(f"{label}: {seconds * 1e6:.1f} us,", *(f"{text} {found[text]:.4f}" for text in TEXTS), flush=True)


def uniform(folder: Path, name: str, scheme: str) -> dict[str, float]:
    """Return the divergences of one scheme in all layers, which `ours` may have recorded already."""
    recorded = folder / f"{Path(name).name}-tensorcast-gptq-{scheme}" / "result.json"
    return json.loads(recorded.read_text()) if recorded.exists() else divergences(folder, name, config_for(scheme))


def main() -> None:
    folder, name, schemes = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
    samples = load_file(folder / "ids.safetensors")["calibration"]
    candidates = [config_for(scheme) for scheme in schemes] or None
    frontier = tc.search_quant(original(name), samples, HARDWARE, MAX_DIVERGENCE, schemes=candidates).frontier
    print(frontier, flush=True)
    (folder / f"{Path(name).name}-frontier.html").write_text(frontier.to_html())

    def seconds_of(quant: tc.QuantConfig) -> float:
        return tc.estimate_step(name, quant=quant, hardware=HARDWARE).latency_s

    fast_s, slow_s = (seconds_of(config_for(scheme)) for scheme in ENDS)
    mixes = []
    for share in SHARES:
        point = [point for point in frontier if point.latency_s <= fast_s + share * (slow_s - fast_s)][-1]
        mixes.append((seconds_of(point.quant), divergences(folder, name, point.quant)))
        show(f"{point.mix} ({point.latency_s * 1e6:.1f} us and {point.divergence:.4f} on the frontier)", *mixes[-1])
    coarse, fine = (uniform(folder, name, scheme) for scheme in ENDS)
    show(ENDS[0], fast_s, coarse)
    show(ENDS[1], slow_s, fine)
    for seconds, found in mixes:
        along = min(max((seconds - fast_s) / (slow_s - fast_s), 0), 1)
        line = {text: coarse[text] + along * (fine[text] - coarse[text]) for text in TEXTS}
        show("times the line between the two", seconds, {text: found[text] / line[text] for text in TEXTS})


if __name__ == "__main__":
    main()
