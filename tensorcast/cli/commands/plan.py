"""`tensorcast plan`: searches for the best ways to serve a model."""

import argparse
import functools
from typing import Literal

from tensorcast.cli import common
from tensorcast.cli.inputs import check_reports
from tensorcast.config.parallel import FLAGS, ParallelConfig
from tensorcast.planner.api import plan
from tensorcast.planner.question import DEFAULT_MARGIN
from tensorcast.utils.errors import TensorcastError, require_positive
from tensorcast.utils.files import write_text

SUMMARY = "find the parallel layouts, precisions and batch sizes that serve a model within latency limits"
PREFILL_SIZES = "tp", "ep", "pp"


def _split(text: str) -> list[str]:
    """Split a list at its commas. An empty list becomes one empty value, which the parser rejects."""
    return [word.strip() for word in text.split(",") if word.strip()] or [""]


def _split_lower(text: str) -> list[str]:
    return _split(text.lower())


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_list = functools.partial(add, action="extend", metavar="A[,B]")
    common.add_model(parser, needs_weights=False)
    add_list("--hardware", required=True, type=_split, help="the names or files of GPU profiles")
    add("--gpus", type=int, metavar="N", help="the number of GPUs; with --request-rate, the most to use")
    add("--input-len", type=int, required=True, metavar="N", help="tokens in a prompt")
    add("--output-len", type=int, required=True, metavar="N", help="tokens in an answer")
    add("--cached-len", type=int, default=0, metavar="N", help="tokens of a prompt that the prefix cache holds")
    add("--max-tpot-ms", type=float, metavar="X", help="limit on the time per output token (TPOT), in ms")
    add("--max-ttft-ms", type=float, metavar="X", help="limit on the time to first token (TTFT), in ms")
    add(
        "--percentile",
        type=float,
        metavar="P",
        help="apply the limits to this percentile, such as 99, and not the mean",
    )
    add(
        "--margin",
        type=float,
        default=DEFAULT_MARGIN,
        metavar="X",
        help="the share of each limit to keep free (default: %(default)s)",
    )
    add("--request-rate", type=float, metavar="X", help="find the fewest GPUs that serve X requests a second")
    add_list("--price", type=_split, help="the price of a GPU for an hour: 2.5, or h100=2.5,h200=3.2")
    add_list("--quant", type=_split_lower, help="quantization schemes to try; by default the model's own")
    add_list("--kv-dtype", type=_split_lower, help="KV cache dtypes to try: auto, fp8, int8")
    add("--all-layouts", action="store_true", help="try every parallel size for each part of the model, which is slow")
    add(
        "--memory-fraction",
        type=float,
        default=0.95,
        metavar="X",
        help="the share of GPU memory that may be used (default: %(default)s)",
    )
    common.add_engine(parser)
    add("--prefill-chunk", type=int, metavar="N", help="the most prompt tokens in a step; by default the engine's own")
    add("--max-batch", type=int, metavar="N", help="the most requests that run at once; by default the engine's own")
    common.add_layers(parser)
    add("--progress", action="store_const", const=True, help="show a progress bar even outside a terminal")
    add("--html", metavar="FILE", help="write a report with the recommendation, its cost and its risk")
    common.add_speculation(parser)
    common.add_parallelism(parser)

    add = parser.add_argument_group("split serving").add_argument
    add("--disaggregate", action="store_true", help="also try separate pools for prefill and decode")
    for flag in PREFILL_SIZES:
        add(f"--prefill-{flag}", type=int, metavar="N", help=f"pin the prefill pool's --{flag}")


def _read_layouts(args: argparse.Namespace) -> ParallelConfig | Literal["all"] | None:
    """Return the layout that any of the parallelism flags pins. `--world-size` stands for `--gpus`."""
    if args.world_size is not None and args.gpus not in (None, args.world_size):
        raise TensorcastError("in a plan --world-size means the same as --gpus; give one of them")
    sizes = [getattr(args, name) for name in FLAGS.values() if name != "world_size"]
    switches = args.embedding_parallel, args.sequence_parallel, args.fp8_dispatch
    if all(size is None for size in sizes) and not any(switches):
        return "all" if args.all_layouts else None
    if args.all_layouts:
        raise TensorcastError("--all-layouts cannot go with flags that pin one layout, such as --tp")
    return common.read_parallelism(args)


def _read_price(words: list[str] | None) -> float | dict[str, float] | None:
    if not words:
        return None
    try:
        if len(words) == 1 and "=" not in words[0]:
            return float(words[0])
        pairs = [word.split("=") for word in words]
        return {name.strip(): float(value) for name, value in pairs}
    except ValueError:
        raise TensorcastError(f"--price takes 2.5 or h100=2.5,h200=3.2, not {','.join(words)!r}") from None


def _seconds(flag: str, milliseconds: float | None) -> float | None:
    if milliseconds is None:
        return None
    require_positive(flag, milliseconds)
    return milliseconds / 1e3


def run(args: argparse.Namespace) -> int:
    check_reports(args.model, args.hardware, args.html)
    plans = plan(
        args.model,
        hardware=args.hardware,
        gpus=args.world_size if args.gpus is None else args.gpus,
        input_len=args.input_len,
        output_len=args.output_len,
        price=_read_price(args.price),
        max_tpot_s=_seconds("--max-tpot-ms", args.max_tpot_ms),
        max_ttft_s=_seconds("--max-ttft-ms", args.max_ttft_ms),
        request_rate=args.request_rate,
        quant=args.quant,
        kv_cache=args.kv_dtype,
        layouts=_read_layouts(args),
        percentile=args.percentile,
        margin=args.margin,
        disaggregate=args.disaggregate,
        prefill_layouts=common.read_prefill_layout(args, PREFILL_SIZES),
        cached_len=args.cached_len,
        speculative=common.read_speculation(args),
        acceptance=args.acceptance,
        memory_fraction=args.memory_fraction,
        engine=args.engine,
        prefill_chunk=args.prefill_chunk,
        max_batch=args.max_batch,
        layers=args.layers,
        progress=args.progress,
    )
    if args.html:
        write_text(args.html, plans.to_html())
    if args.json:
        common.print_json([found.to_dict() for found in plans])
    else:
        print(plans)
    return 0
