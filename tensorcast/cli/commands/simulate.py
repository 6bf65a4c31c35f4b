"""`tensorcast simulate`: gives the latency percentiles of a deployment under real traffic."""

import argparse

from tensorcast.cli import common
from tensorcast.config.pool import Pool
from tensorcast.planner.simulation.api import simulate
from tensorcast.utils.errors import TensorcastError

SUMMARY = "simulate a server under a log of requests or Poisson arrivals, and give percentiles of its latency"
PREFILL_SIZES = "world-size", "tp", "ep", "pp"


def add_flags(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser, needs_weights=False)
    add = parser.add_argument
    log = add("log", metavar="LOG", help="a CSV or JSON lines file with each request's time and lengths; optional")
    log.required = False  # with nargs="?", it could not follow a flag
    add("--hardware", required=True, metavar="GPU", help="the name or file of a GPU profile")
    common.add_engine(parser)
    common.add_layers(parser)

    add = parser.add_argument_group("traffic").add_argument
    add("--request-rate", type=float, metavar="X", help="requests a second; it stretches the times of a LOG")
    add("--input-len", type=int, metavar="N", help="without a LOG: tokens in a prompt")
    add("--output-len", type=int, metavar="N", help="without a LOG: tokens in an answer")
    add("--cached-len", type=int, metavar="N", help="without a LOG: tokens of a prompt that the prefix cache holds")
    add("--num-requests", type=int, metavar="N", help="without a LOG: how many requests arrive (default: 2000)")
    add("--seed", type=int, default=0, metavar="N", help="of the Poisson arrivals (default: %(default)s)")
    add("--time-unit", type=str.lower, metavar="UNIT", help="of the times in a LOG: s, ms, us or ns")

    add = parser.add_argument_group("servers").add_argument
    add("--workers", type=int, default=1, metavar="N", help="copies of the layout (default: %(default)s)")
    add("--prefill-chunk", type=int, metavar="N", help="the most prompt tokens in a step; by default the engine's own")
    add("--max-batch", type=int, metavar="N", help="the most requests that run at once; by default the engine's own")
    add("--cache-tokens", type=int, metavar="N", help="the most tokens in the KV cache; by default what memory allows")
    add("--no-prefix-cache", action="store_true", help="compute every prompt whole")
    common.add_speculation(parser)

    add = parser.add_argument_group("split serving, in which the other flags describe the decode pool").add_argument
    add("--prefill-workers", type=int, metavar="N", help="workers that only prefill")
    add("--prefill-hardware", metavar="GPU", help="their GPU; by default --hardware")
    for flag in PREFILL_SIZES:
        add(f"--prefill-{flag}", type=int, metavar="N", help=f"their --{flag}; with none of these, the same layout")
    common.add_quantization(parser)
    common.add_parallelism(parser)


def _read_prefill(args: argparse.Namespace) -> Pool | None:
    layout = common.read_prefill_layout(args, PREFILL_SIZES)
    if args.prefill_workers is not None:
        return Pool(layout, args.prefill_workers, hardware=args.prefill_hardware)
    if layout or args.prefill_hardware:
        raise TensorcastError("a prefill pool needs --prefill-workers")
    return None


def run(args: argparse.Namespace) -> int:
    found = simulate(
        args.model,
        args.log,
        request_rate=args.request_rate,
        input_len=args.input_len,
        output_len=args.output_len,
        cached_len=args.cached_len,
        num_requests=args.num_requests,
        seed=args.seed,
        time_unit=args.time_unit,
        speculative=common.read_speculation(args),
        acceptance=args.acceptance,
        workers=args.workers,
        prefill=_read_prefill(args),
        prefill_chunk=args.prefill_chunk,
        max_batch=args.max_batch,
        cache_tokens=args.cache_tokens,
        prefix_cache=not args.no_prefix_cache,
        layers=args.layers,
        hardware=args.hardware,
        engine=args.engine,
        quant=common.read_quantization(args),
        parallel=common.read_parallelism(args),
    )
    common.print_result(args, found.to_dict(), found)
    return 0
