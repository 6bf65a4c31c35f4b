"""Compares the search's mixes with one scheme in all layers, at equal predicted time.

Usage: python -m benchmarks.quantizers.mixed FOLDER MODEL [SCHEME ...]

The mixes are the frontier's best that are no slower than one and two thirds of the way from `w4a16` to `w8a16`. Each is
calibrated on the whole calibration text, and priced again as a whole. SCHEMEs replace the search's default ones.
"""

import sys
from pathlib import Path

from safetensors.torch import load_file

import tensorcast as tc
from benchmarks.quantizers.ours import TEXTS, config_for, divergences, original

HARDWARE = "h100"
MAX_DIVERGENCE = 0.05
SHARES = 1 / 3, 2 / 3


def main() -> None:
    folder, name, schemes = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
    samples = load_file(folder / "ids.safetensors")["calibration"]
    candidates = [config_for(scheme) for scheme in schemes] or None
    frontier = tc.search_quant(original(name), samples, HARDWARE, MAX_DIVERGENCE, schemes=candidates).frontier
    print(frontier, flush=True)
    (folder / f"{Path(name).name}-frontier.html").write_text(frontier.to_html())

    def run(label: str, quant: tc.QuantConfig) -> tuple[float, dict[str, float]]:
        seconds = tc.estimate_step(name, quant=quant, hardware=HARDWARE).latency_s
        found = divergences(folder, name, quant)
        print(f"{label}: {seconds * 1e6:.1f} us,", *(f"{text} {found[text]:.4f}" for text in TEXTS), flush=True)
        return seconds, found

    (fast_s, coarse), (slow_s, fine) = (run(scheme, config_for(scheme)) for scheme in ("w4a16", "w8a16"))
    for share in SHARES:
        point = [point for point in frontier if point.latency_s <= fast_s + share * (slow_s - fast_s)][-1]
        seconds, found = run(f"{point.mix} (the frontier has {point.latency_s * 1e6:.1f} us)", point.quant)
        along = min(max((seconds - fast_s) / (slow_s - fast_s), 0), 1)
        line = {text: coarse[text] + along * (fine[text] - coarse[text]) for text in TEXTS}
        print("  times the line between the two:", *(f"{found[text] / line[text]:.2f}" for text in TEXTS), flush=True)


if __name__ == "__main__":
    main()
