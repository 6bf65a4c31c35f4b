"""The flags that several commands share, and the functions that read them."""

import argparse
import dataclasses
import json
from collections.abc import Callable, Iterable

from tensorcast.config.formats import HEADS, KV_CACHES, SCHEMES
from tensorcast.config.options import ENGINES, QuantConfig
from tensorcast.config.parallel import FLAGS, ParallelConfig
from tensorcast.config.speculative import Speculative, check_runnable
from tensorcast.hf.fields import find_fields
from tensorcast.utils.errors import TensorcastError, require_count

SIZE_HELP = {
    "--world-size": "number of ranks in all; by default as few as the other sizes allow",
    "--tp": "tensor-parallel size: the ranks that split the attention heads",
    "--pp": "pipeline-parallel size: the stages that hold different layers",
    "--o-proj-tp": "tensor-parallel size of attention's output projection; by default --tp",
    "--mlp-tp": "tensor-parallel size of the MLPs; by default --tp",
    "--lmhead-tp": "tensor-parallel size of the output head; by default --tp",
    "--ep": "expert-parallel size: the ranks that hold different experts",
    "--expert-tp": "tensor-parallel size of each expert",
}


def add_model(parser: argparse.ArgumentParser, needs_weights: bool) -> None:
    forms = "a Hub id, or a folder of safetensors" if needs_weights else "a Hub id, a folder or a config.json"
    parser.add_argument("model", metavar="MODEL", help=forms)
    parser.add_argument("--revision", metavar="REV", help="a branch, tag or commit of a MODEL on the Hub")


def add_quantization(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("quantization").add_argument
    add("--quant", type=str.lower, metavar="SCHEME", help=f"{', '.join(SCHEMES)} or none")
    add("--group-size", type=int, metavar="N", help="number of weights that share a scale")
    add(
        "--head",
        type=str.lower,
        metavar="POLICY",
        help=f"also quantize the output head: {', '.join(HEADS)}, or a scheme",
    )
    add(
        "--module",
        action="append",
        metavar="GLOB=SCHEME",
        help="another scheme for some modules, as in '*.down_proj=fp8'; may repeat, and the first match wins",
    )
    add("--exclude", action="append", metavar="GLOB", help="modules to leave unquantized; may repeat")
    add(
        "--kv-dtype",
        type=str.lower,
        default="auto",
        choices=("auto", *KV_CACHES),
        help="dtype of the KV cache; auto is the model's own",
    )


def add_parallelism(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("parallelism").add_argument
    for flag, name in FLAGS.items():
        add(flag, dest=name, type=int, metavar="N", help=SIZE_HELP[flag])
    add("--embedding-parallel", type=str.lower, choices=("col", "row"), help="split the embedding by columns or rows")
    add("--sequence-parallel", action="store_true", help="split a prefill's tokens for the norms and residual adds")
    add("--fp8-dispatch", action="store_true", help="send tokens to other ranks' experts in FP8")


def add_engine_limits(add: Callable[..., object]) -> None:
    """Add the flags that `generate` and `serve` share, through the `add_argument` of a parser or a group."""
    add(
        "--prefill-chunk",
        type=int,
        metavar="N",
        help="the most prompt tokens in a step; by default what suits the model and the GPU",
    )
    add("--cache-tokens", type=int, metavar="N", help="the most tokens in the KV cache; by default what memory allows")
    add(
        "--timeout",
        dest="timeout_s",
        type=float,
        metavar="S",
        help="seconds that a rank waits for another (default: 600)",
    )


def add_layers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layers", type=int, metavar="N", help="keep only the first N layers")


def add_step(parser: argparse.ArgumentParser, context: int | None) -> None:
    """Add the sizes of one forward pass. `context` is the default number of cached tokens."""
    add = parser.add_argument
    add("--batch", type=int, default=1, metavar="N", help="sequences on each data-parallel rank (default: %(default)s)")
    add(
        "--tokens",
        type=int,
        default=1,
        metavar="N",
        help="new tokens for each sequence: 1 for decode, more for prefill (default: %(default)s)",
    )
    default = "" if context is None else f" (default: {context})"
    add(
        "--context", type=int, default=context, metavar="N", help=f"tokens already in each sequence's KV cache{default}"
    )
    add_layers(parser)


def add_engine(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--engine",
        type=str.lower,
        default=ENGINES[0],
        choices=ENGINES,
        help="the engine whose kernels are estimated (default: %(default)s)",
    )


def add_speculation(parser: argparse.ArgumentParser, estimates: bool = True) -> None:
    """An estimate must be told the acceptance, and a command that runs a model finds it."""
    add = parser.add_argument_group("speculative decoding").add_argument
    add("--speculative", type=str.lower, metavar="METHOD", help="speculative decoding: mtp, ngram, draft or dflash")
    add("--draft-tokens", type=int, metavar="N", help="with --speculative: the most tokens that a step drafts")
    add("--draft-model", "--draft", metavar="MODEL", help="with --speculative: the model that drafts")
    if estimates:
        add("--acceptance", type=float, metavar="X", help="with --speculative: the chance that a draft is accepted")


def read_speculation(args: argparse.Namespace) -> Speculative | None:
    given = {"tokens": args.draft_tokens, "model": args.draft_model}
    fields = {name: value for name, value in given.items() if value is not None}
    if args.speculative is None and fields:
        raise TensorcastError("--draft-tokens and --draft-model need --speculative")
    return None if args.speculative is None else Speculative(args.speculative, **fields)


def read_drafter(args: argparse.Namespace, parallel: ParallelConfig) -> Speculative | None:
    """Return the speculation of a command that runs a model. What would fail is reported before the model loads."""
    speculative = read_speculation(args)
    if speculative is not None:
        check_runnable(speculative, parallel)
        if speculative.model is not None:
            find_fields(speculative.model, built_in=False)
    return speculative


def read_prefill_layout(args: argparse.Namespace, flags: Iterable[str]) -> ParallelConfig | None:
    """Return the layout that flags such as `--prefill-tp` give, or None if none is given."""
    given = {FLAGS[f"--{flag}"]: getattr(args, f"prefill_{flag}".replace("-", "_")) for flag in flags}
    sizes = {name: size for name, size in given.items() if size is not None}
    return ParallelConfig(**sizes) if sizes else None


def _module_rule(text: str) -> tuple[str, str]:
    glob, _, scheme = (part.strip() for part in text.rpartition("="))
    if not glob or not scheme:
        raise TensorcastError(f"--module takes GLOB=SCHEME, as in '*.down_proj=fp8', not {text!r}")
    return glob, scheme.lower()


def read_quantization(args: argparse.Namespace, needs_scheme: bool = True) -> QuantConfig | str | None:
    """Return the `quant` option: a scheme's name, or a QuantConfig if any other flag adjusts it."""
    if args.quant is None and not args.module:
        excludes = args.exclude and needs_scheme
        if excludes or (args.group_size is not None and args.head is None):
            flag = "--exclude" if excludes else "--group-size"
            raise TensorcastError(f"{flag} adjusts a scheme; name one with --quant: {', '.join(SCHEMES)}")
    fields = {
        "modules": args.module and [_module_rule(text) for text in args.module],
        "group_size": args.group_size,
        "head": args.head,
        "exclude": args.exclude,
        "kv_cache": None if args.kv_dtype == "auto" else args.kv_dtype,
    }
    given = {name: value for name, value in fields.items() if value is not None}
    config = QuantConfig(args.quant, **given)  # this checks the names before anything slow begins
    return config if given else args.quant


def read_parallelism(args: argparse.Namespace) -> ParallelConfig:
    names = [field.name for field in dataclasses.fields(ParallelConfig)]
    return ParallelConfig(**{name: getattr(args, name) for name in names if getattr(args, name, None) is not None})


def check_batch(args: argparse.Namespace) -> None:
    require_count("--batch", args.batch)


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2, default=str))


def print_result(args: argparse.Namespace, data: object, text: object) -> None:
    """Print `data` as JSON if `--json` was given, and otherwise `text`."""
    if args.json:
        print_json(data)
    else:
        print(text)
