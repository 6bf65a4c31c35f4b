"""The command line. Commands import torch only when they run, so that help and usage errors are instant."""

import argparse
import dataclasses
import io
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import tensorcast as tc
from tensorcast.errors import TensorcastError, require_count
from tensorcast.files import read_text, write_text
from tensorcast.formats import HEADS, KV_CACHES, SCHEMES
from tensorcast.generation import cli as generation
from tensorcast.named import StepSizes, check_step
from tensorcast.named.subject import Subject
from tensorcast.options import ENGINES, Options, QuantConfig
from tensorcast.parallel import FLAGS, ParallelConfig
from tensorcast.planning import cli as planning
from tensorcast.ranks import launch

MODEL_HELP = "a Hub id, a folder or a config.json"
NORM_BENCH = "rmsnorm-gelu"


def _quant(args: argparse.Namespace) -> Any:
    """A bare name stays a name, because "none" differs from no choice where a checkpoint is quantized."""
    fields = {"group_size": args.group_size, "head": args.head, "exclude": args.exclude}
    fields["kv_cache"] = None if args.kv_dtype == "auto" else args.kv_dtype
    given = {name: value for name, value in fields.items() if value is not None}
    return QuantConfig(args.quant or QuantConfig.scheme, **given) if given else args.quant


def _options(args: argparse.Namespace, **more: Any) -> dict[str, Any]:
    """The backend's options, checked before anything slow begins."""
    if args.batch is not None:
        require_count("--batch", args.batch)
    sizes = {field.name: getattr(args, field.name, None) for field in dataclasses.fields(ParallelConfig)}
    options = {
        "quant": _quant(args),
        "parallel": ParallelConfig(**{k: v for k, v in sizes.items() if v is not None}),
    } | more
    Options.parse(options)
    return options


def _generate(args: argparse.Namespace) -> int:
    return generation.run(args, _options(args))


def _estimate(args: argparse.Namespace) -> int:
    options = _options(args, target="cost", hardware=args.hardware, engine=args.engine)
    step = {"batch": args.batch, "tokens": args.tokens, "context": args.context}
    estimate = tc.estimate_step(args.model, **step, layers=args.layers, **options)
    if args.trace:
        write_text(args.trace, json.dumps({"traceEvents": estimate.get_trace_events()}))
    heading = f"{args.model}: " + ", ".join(f"{name} {value}" for name, value in step.items())
    if args.html:
        write_text(args.html, estimate.to_html(heading))
    if args.json:
        print(json.dumps(estimate.to_dict(), indent=2))
    else:
        print(estimate.summary(), heading, estimate.table_averages(args.by), sep="\n\n")
    return 0


def _explain(args: argparse.Namespace) -> int:
    options = _options(args, target="cost", hardware=args.hardware, dump_dir=args.dump_dir)
    step = StepSizes(args.batch, args.tokens, args.context)
    check_step(*step)
    from tensorcast.named.whole import price_whole

    _, reports = price_whole(Subject.find(args.model, args.layers, options["quant"]), step, Options.parse(options))
    if args.json:
        parts = [{"applied": r.applied, "skipped": list(map(dataclasses.asdict, r.skipped))} for r in reports]
        print(json.dumps(parts, indent=2))
    else:
        print(*reports, f"Each stage's graph is in {args.dump_dir}", sep="\n\n")
    return 0


def _bench(args: argparse.Namespace) -> int:
    options = _options(args)
    if options["parallel"].world_size > 1:
        raise TensorcastError("bench times one GPU; leave out --world-size and --tp")
    from tabulate import tabulate

    from tensorcast.bench.compare import Case, compare, require_gpu, show_results
    from tensorcast.bench.norm import WIDTHS, compare_norm

    if args.model == NORM_BENCH:
        require_gpu()
        rows = list(map(compare_norm, WIDTHS))
        print(json.dumps(rows, indent=2) if args.json else tabulate(rows, "keys", floatfmt=".3g"))
        return int(any("speedup" not in row for row in rows))
    context = (1024 if args.tokens == 1 else 0) if args.context is None else args.context
    case = Case(
        args.model,
        args.batch,
        args.tokens,
        context,
        Options(quant=options["quant"]).quant and options["quant"],
        args.layers,
    )
    (result,) = compare([(case, [peer for peer in args.peers.split(",") if peer not in ("", "none")])])
    print(json.dumps(result, indent=2, default=str) if args.json else show_results(result))
    return int("error" in result["contenders"]["tensorcast"])


def _quality(args: argparse.Namespace) -> int:
    options, text = Options(quant=_quant(args)), read_text(Path(args.text))
    for flag, value, least in (
        ("--window", args.window, 2),
        ("--max-tokens", args.max_tokens, 2),
        ("--worst", args.worst, 0),
    ):
        require_count(flag, value, least)
    if options.quant is None and args.reference is None:
        raise TensorcastError("name a scheme with --quant, or give a quantized checkpoint and its --reference")
    from tensorcast.models.text import judge_text

    found = judge_text(args.model, args.reference, text, args.window, args.max_tokens, _quant(args))
    found = dataclasses.replace(found, layers=found.layers[: args.worst])
    print(
        json.dumps(dataclasses.asdict(found) | {"layers": [x._asdict() for x in found.layers]}, indent=2)
        if args.json
        else found
    )
    return 0


def _quantize(args: argparse.Namespace) -> int:
    quant = _quant(args)
    if quant is None:
        raise TensorcastError(f"name a scheme with --quant: {', '.join(SCHEMES)}")
    Options(quant=quant)
    tc.save(tc.load(args.model, quant=quant), args.folder)
    print(json.dumps({"folder": args.folder}) if args.json else f"Wrote {args.folder}")
    return 0


def _calibrate(args: argparse.Namespace) -> int:
    from tabulate import tabulate

    from tensorcast.calibrate import calibrate

    profile = calibrate(args.profile, args.hardware, args.tables or (), args.save_table)
    rows = [dict(zip(fit._fields[:-1], fit, strict=False)) for fit in profile.kernels]
    print(
        json.dumps(rows, indent=2) if args.json else f"{tabulate(rows, 'keys', floatfmt='.1%')}\nWrote {args.profile}"
    )
    return 0


def _verify_kernels(ops: Sequence[str]) -> list[Any]:
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    try:
        from tensorcast.kernels.verify import verify_all
    except ModuleNotFoundError as error:
        raise TensorcastError(f"kernels need {error.name}, which is not installed") from error
    return verify_all(ops)


def _verify(args: argparse.Namespace) -> int:
    from tabulate import tabulate

    if args.ranks is None:
        verdicts = _verify_kernels(args.op or ())
    else:
        require_count("--ranks", args.ranks)
        if args.ranks > 1 and not launch.is_rank():
            return launch.start_ranks(args.ranks, args.argv)
        from tensorcast.ranks.check import check_ranks

        verdicts = list(check_ranks(args.ranks))
    if args.ranks and os.environ.get("RANK", "0") != "0":
        return 0
    rows = [dataclasses.asdict(verdict) | {"status": verdict.status} for verdict in verdicts]
    print(json.dumps(rows, indent=2) if args.json else tabulate(rows, "keys", floatfmt=".2f"))
    return int(not all(verdict.passed for verdict in verdicts))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TensorcastError(f"{message} (see {self.prog} --help)")


def _add_quantization(group: Any) -> None:
    group.add_argument("--quant", type=str.lower, metavar="S", help=f"{', '.join(SCHEMES)} or none")
    group.add_argument("--group-size", type=int, metavar="N", help="weights that share a scale")
    group.add_argument("--head", type=str.lower, metavar="P", help=f"quantize the output head: {', '.join(HEADS)}")
    group.add_argument("--exclude", action="append", metavar="GLOB", help="modules to leave unquantized; may repeat")
    group.add_argument(
        "--kv-dtype", type=str.lower, default="auto", choices=("auto", *KV_CACHES), help="the KV cache's type"
    )


def _add_layout(parser: argparse.ArgumentParser) -> None:
    layout = parser.add_argument_group("layout")
    layout.add_argument("--batch", type=int, default=1, metavar="N", help="sequences for each attention group")
    _add_quantization(layout)
    for flag, name in FLAGS.items():
        layout.add_argument(flag, dest=name, type=int, metavar="N", help=name.replace("_", " "))
    layout.add_argument("--embedding-parallel", type=str.lower, choices=("col", "row"), help="split the embedding")
    layout.add_argument("--sequence-parallel", action="store_true", help="share out a prefill's norms and sums")
    layout.add_argument("--fp8-dispatch", action="store_true", help="send tokens to other ranks' experts in FP8")


def _add_step(parser: argparse.ArgumentParser, context: int | None) -> None:
    parser.add_argument("--tokens", type=int, default=1, metavar="N", help="new tokens for each sequence")
    parser.add_argument("--context", type=int, default=context, metavar="N", help="tokens cached for each sequence")
    parser.add_argument("--layers", type=int, metavar="N", help="keep only the first N layers")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tensorcast", description="Run a model's graph on Triton kernels, or price it for any GPU.")
    parser.add_argument("--version", action="version", version=tc.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Any, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(run.__name__.lstrip("_"), help=summary, description=summary)
        added.set_defaults(run=run)
        added.add_argument("--json", action="store_true", help="print JSON and nothing else")
        if run not in (_verify, _calibrate):
            added.add_argument("model", metavar="MODEL", help=MODEL_HELP)
            _add_quantization(added) if run in (_quality, _quantize) else _add_layout(added)
        return added

    generation.add_flags(command(_generate, generation.SUMMARY))
    estimate = command(_estimate, "time and memory of one forward pass on a GPU that need not be here")
    estimate.add_argument("--hardware", required=True, help="a profile's name, such as h100, or its file")
    _add_step(estimate, 0)
    estimate.add_argument("--engine", default=ENGINES[0], choices=ENGINES)
    estimate.add_argument("--by", type=str.lower, default="op", choices=("op", "module"), help="the table's rows")
    estimate.add_argument("--trace", metavar="FILE", help="write a Chrome trace")
    estimate.add_argument("--html", metavar="FILE", help="write a report with plots")
    plan = commands.add_parser("plan", help=planning.SUMMARY, description=planning.SUMMARY)
    plan.set_defaults(run=planning.run)
    planning.add_flags(plan)
    explain = command(_explain, "what each pass did and declined; writes the graph dumps")
    explain.add_argument("--hardware", default="h100", help="for the costs in the dumps")
    _add_step(explain, 1024)
    explain.add_argument(
        "--dump-dir", default=os.environ.get("TENSORCAST_DUMP_DIR") or "tensorcast-dumps", metavar="DIR"
    )
    bench = command(_bench, "measured time on this GPU, beside the prediction, the floor and the peers")
    bench.epilog = f"MODEL may also be {NORM_BENCH}, for that fusion alone."
    _add_step(bench, None)
    bench.add_argument("--peers", default="eager,inductor,tuned", help="any of eager, inductor and tuned, or none")
    quality = command(_quality, "what quantization costs on your text: perplexity, KL divergence and the worst layers")
    quality.add_argument("text", metavar="TEXT", help="a text file")
    quality.add_argument(
        "--reference", metavar="MODEL", help="the unquantized model, when MODEL is a quantized checkpoint"
    )
    quality.add_argument("--window", type=int, default=512, metavar="N", help="tokens in each forward pass")
    quality.add_argument("--max-tokens", type=int, default=8192, metavar="N", help="of the text's start")
    quality.add_argument("--worst", type=int, default=10, metavar="N", help="layers to list")
    quantize = command(_quantize, "write a quantized checkpoint in the compressed-tensors format")
    quantize.add_argument("folder", metavar="FOLDER")
    calibrate = command(_calibrate, "fit a hardware profile to our kernels on this GPU, or to tables of measured times")
    calibrate.add_argument("profile", metavar="PROFILE", nargs="?", default="profile.json", help="the file to write")
    calibrate.add_argument("--hardware", help="the profile with the datasheet figures; by default this GPU's")
    source = calibrate.add_mutually_exclusive_group()
    source.add_argument("--tables", action="append", metavar="DIR", help="a folder of measurements; may repeat")
    source.add_argument("--save-table", metavar="FILE", help="also write this GPU's measurements")
    verify = command(_verify, "every kernel against its reference, on the GPU or in Triton's interpreter")
    either = verify.add_mutually_exclusive_group()
    either.add_argument("--op", action="append", help="only this op's kernels; may repeat")
    either.add_argument("--ranks", type=int, metavar="N", help="instead, sharded models on N ranks against whole ones")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # generated text need not fit the locale
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        args = _parser().parse_args(argv)
        args.argv = sys.argv[1:] if argv is None else list(argv)
        return args.run(args)
    except TensorcastError as error:
        if not launch.hand_up(str(error)):
            print(f"tensorcast: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again as it flushes at exit
        return 141
    except OSError as error:  # such as a full disk
        print(f"tensorcast: {error}", file=sys.stderr)
        return 2
