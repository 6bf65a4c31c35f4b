"""`tensorcast quality`: measures how quantization changes a model's predictions on a text."""

import argparse
import dataclasses
from pathlib import Path

from tensorcast.cli import common
from tensorcast.cli.documents import read_documents
from tensorcast.cli.inputs import check_model
from tensorcast.config.options import Options
from tensorcast.utils.errors import TensorcastError, require_count

SUMMARY = "measure the perplexity of a quantized model on your text, and find the most sensitive layers"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    common.add_model(parser, needs_weights=True)
    add("text", metavar="TEXT", help="a plain file, or JSON lines of chats or texts")
    add("--reference", metavar="MODEL", help="the unquantized model, if MODEL is a quantized one")
    add("--window", type=int, default=512, metavar="N", help="tokens in each forward pass (default: %(default)s)")
    add(
        "--max-tokens",
        type=int,
        default=8192,
        metavar="N",
        help="use only the first N tokens of the text (default: %(default)s)",
    )
    add("--worst", type=int, default=10, metavar="N", help="list the N most sensitive layers (default: %(default)s)")
    common.add_quantization(parser)


def run(args: argparse.Namespace) -> int:
    quant = common.read_quantization(args)
    text = read_documents(Path(args.text), "text")
    require_count("--window", args.window, 2)
    require_count("--max-tokens", args.max_tokens, 2)
    require_count("--worst", args.worst, 0)
    if Options(quant=quant).quant is None and args.reference is None:
        raise TensorcastError("name a scheme with --quant, or give a quantized checkpoint and its --reference")
    model = check_model(args.model)
    reference = args.reference and check_model(args.reference)
    from tensorcast.tools.text import measure_text_quality

    quality = measure_text_quality(model, reference, text, args.window, args.max_tokens, quant)
    quality = dataclasses.replace(quality, layers=quality.layers[: args.worst])
    data = dataclasses.asdict(quality) | {"layers": [layer._asdict() for layer in quality.layers]}
    common.print_result(args, data, quality)
    return 0
