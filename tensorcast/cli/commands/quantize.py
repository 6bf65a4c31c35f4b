"""`tensorcast quantize`: writes a quantized checkpoint."""

import argparse
import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorcast.cli import common
from tensorcast.cli.documents import read_documents
from tensorcast.cli.inputs import check_model, model_files, profile_files
from tensorcast.config.calibration import DEFAULT_METHOD, METHODS, OBJECTIVES
from tensorcast.config.formats import SCHEMES
from tensorcast.config.hardware import find_hardware
from tensorcast.config.options import ENGINES, QuantConfig
from tensorcast.hf.sources import find_sources
from tensorcast.utils.errors import TensorcastError, require_count, require_positive
from tensorcast.utils.files import check_writable, same_folder, write_text

if TYPE_CHECKING:
    from tensorcast.search.frontier import Frontier

SUMMARY = "write a quantized checkpoint in the compressed-tensors format, calibrated on your text or rounded to nearest"
WINDOW = 2048
CALIBRATION_TOKENS = 128 * WINDOW
HARDWARE = "h100"
CALIBRATION_FLAGS = "method", "calibration_tokens", "static", "max_divergence"
SEARCH_ARGUMENTS = "hardware", "objective", "engine", "batch", "tokens", "mix_experts"


def add_flags(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser, needs_weights=True)
    parser.add_argument("folder", metavar="FOLDER", help="the output folder; any weights in it are replaced")
    common.add_quantization(parser)

    add = parser.add_argument_group("calibration").add_argument
    add("--calibration", metavar="TEXT", help="calibrate on this plain file, or these JSON lines of chats or texts")
    add("--method", type=str.lower, choices=METHODS, help=f"how to calibrate (default: {DEFAULT_METHOD})")
    add("--calibration-tokens", type=int, metavar="N", help=f"use the first N tokens (default: {CALIBRATION_TOKENS})")
    add("--window", type=int, default=WINDOW, metavar="N", help="tokens in each sequence (default: %(default)s)")
    add("--static", action="store_true", default=None, help="store one scale for each linear's activations")
    add("--evaluation", metavar="TEXT", help="measure the quality on this text, not on a held-out part of the other")

    add = parser.add_argument_group("mixed precision").add_argument
    add("--max-divergence", type=float, metavar="X", help="choose each layer's scheme, within this KL divergence")
    add("--objective", type=str.lower, choices=OBJECTIVES, help=f"what to minimize (default: {OBJECTIVES[0]})")
    add("--hardware", metavar="GPU", help=f"the GPU to predict times for: a name or a profile (default: {HARDWARE})")
    add("--engine", type=str.lower, choices=ENGINES, help=f"whose kernels are estimated (default: {ENGINES[0]})")
    add("--batch", type=int, metavar="N", help="sequences in the step that is timed (default: 1)")
    add("--tokens", type=int, metavar="N", help="new tokens for each sequence: more than 1 is prefill (default: 1)")
    add("--mix-experts", action="store_true", default=None, help="let layers' experts differ; transformers cannot")
    add("--html", metavar="FILE", help="write a page with a plot of the frontier")


def _require_flag(args: argparse.Namespace, needed: str, dependents: Iterable[str]) -> None:
    given = next((name for name in dependents if getattr(args, name) is not None), None)
    if given and getattr(args, needed) is None:
        raise TensorcastError(f"--{given} needs --{needed}".replace("_", "-"))


def _read_quant(args: argparse.Namespace) -> QuantConfig | str | None:
    quant = common.read_quantization(args, needs_scheme=args.max_divergence is None)
    if quant is None and args.max_divergence is None:
        raise TensorcastError(f"name a scheme with --quant: {', '.join(SCHEMES)}")
    if not args.static:
        return quant
    return dataclasses.replace(quant if isinstance(quant, QuantConfig) else QuantConfig(quant), static=True)


def _read_search(args: argparse.Namespace) -> dict[str, Any] | None:
    if args.max_divergence is None:
        return None
    require_positive("--max-divergence", args.max_divergence)
    given = {name: getattr(args, name) for name in SEARCH_ARGUMENTS if getattr(args, name) is not None}
    for name in given.keys() & {"batch", "tokens"}:
        require_count(f"--{name}", given[name])
    return given | {"hardware": find_hardware(args.hardware or HARDWARE), "max_divergence": args.max_divergence}


def _check_outputs(args: argparse.Namespace) -> str:
    """Raise if an output cannot be written or would replace an input. Return the model's checked name."""
    check_writable(args.folder, folder=True)
    model = check_model(args.model)
    if any(same_folder(source, args.folder) for source in find_sources(model).names):
        raise TensorcastError(f"{args.folder} holds the model's own weights, which would be lost; name another folder")
    if args.html:
        texts = filter(None, (args.calibration, args.evaluation))
        inputs = [*texts, *model_files(args.model), *profile_files([args.hardware or HARDWARE])]
        check_writable(args.html, inputs=inputs)
    return model


def run(args: argparse.Namespace) -> int:
    _require_flag(args, "calibration", CALIBRATION_FLAGS)
    _require_flag(args, "max_divergence", (*SEARCH_ARGUMENTS, "html"))
    quant = _read_quant(args)
    search = _read_search(args)
    max_tokens = CALIBRATION_TOKENS if args.calibration_tokens is None else args.calibration_tokens
    require_count("--calibration-tokens", max_tokens)
    require_count("--window", args.window, 2)
    calibration = args.calibration and read_documents(Path(args.calibration), "calibration text")
    evaluation = args.evaluation and read_documents(Path(args.evaluation), "evaluation text")
    model = _check_outputs(args)
    from tensorcast.tools.quantize import Job, quantize

    data: dict[str, Any] = {}

    def show_frontier(frontier: "Frontier") -> None:
        data["search"] = frontier.to_dict()
        if args.html:
            write_text(args.html, frontier.to_html(f"Mixed precision for {Path(args.model).name}"))
        if not args.json:
            print(frontier, end="\n\n", flush=True)

    method = args.method or DEFAULT_METHOD
    job = Job(model, args.folder, quant, calibration, evaluation, method, args.window, max_tokens, search)
    summary, quality = quantize(job, show_frontier)
    data |= dataclasses.asdict(summary) | {"left_alone": [entry._asdict() for entry in summary.left_alone]}
    data["quality"] = quality and {name: value for name, value in vars(quality).items() if name != "layers"}
    if quality:
        source = args.evaluation or "a held-out part of the calibration text"
        verdict = f"Quality on {source}\n{quality}"
    else:
        verdict = "The quality was not measured; --evaluation TEXT or `tensorcast quality` does that."
    common.print_result(args, data, f"{summary}\n\n{verdict}")
    return 0
