"""`tensorcast generate`: answers a prompt, or a file of prompts."""

import argparse
from pathlib import Path
from typing import Any

from tensorcast.cli import common
from tensorcast.cli.images import read_image
from tensorcast.cli.prompts import Prompt, check_text, read_prompts
from tensorcast.config.constraints import CONSTRAINTS
from tensorcast.config.engine_defaults import MAX_BATCH
from tensorcast.config.sampling import SamplingParams
from tensorcast.distributed import launch
from tensorcast.hf.fields import find_fields
from tensorcast.hf.hub import pinned
from tensorcast.utils.errors import TensorcastError, require_count
from tensorcast.utils.files import read_text

SUMMARY = "answer a prompt, or a file of prompts, on the GPU if there is one"
MAX_COPIES = 2**16
COUNTS = "max_new_tokens", "prefill_chunk", "cache_tokens"
SAMPLING = "temperature", "top_k", "top_p", "seed", "stop_tokens", "stop_strings"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    common.add_model(parser, needs_weights=True)
    prompt = add("prompt", metavar="PROMPT", help="the text to answer; leave it out with --prompts")
    prompt.required = False  # with nargs="?", it could not follow a flag
    add("--prompts", metavar="FILE", help="a file with one prompt on each line, or a .jsonl or .json file")
    add("--image", dest="images", action="append", metavar="FILE", help="an image that PROMPT is about; may repeat")
    add("--raw", action="store_true", help="continue the prompt, without the model's chat template")
    add(
        "--batch",
        type=int,
        metavar="N",
        help=f"answer N copies of PROMPT; with --prompts, the most that run at once (by default {MAX_BATCH})",
    )
    add(
        "--max-new-tokens",
        type=int,
        default=64,
        metavar="N",
        help="the most tokens in an answer (default: %(default)s)",
    )
    common.add_engine_limits(add)

    add = parser.add_argument_group("sampling").add_argument
    add("--temperature", type=float, default=0.0, metavar="T", help="0, the default, is greedy")
    add("--top-k", type=int, metavar="N", help="sample from the N likeliest tokens")
    add("--top-p", type=float, default=1.0, metavar="P", help="sample from the fewest tokens with total probability P")
    add("--seed", type=int, metavar="N", help="make sampling repeatable")
    add(
        "--stop-token",
        dest="stop_tokens",
        type=int,
        action="append",
        metavar="ID",
        help="stop at this token id instead of the model's own; may repeat",
    )
    add(
        "--stop",
        dest="stop_strings",
        action="append",
        metavar="TEXT",
        help="stop at this text, and leave it out of the answer; may repeat",
    )

    add = parser.add_argument_group("structured output").add_mutually_exclusive_group().add_argument
    add("--json-schema", metavar="FILE", help="answer with JSON that fits this schema: a file, or JSON text")
    add("--json-object", action="store_true", help="answer with any JSON object")
    add("--regex", metavar="PATTERN", help="answer with a text that this regular expression matches in full")
    add("--choice", dest="choices", action="append", metavar="TEXT", help="answer with one of these; may repeat")
    add("--grammar", metavar="FILE", help="answer with a text of this Lark or GBNF grammar")
    common.add_speculation(parser, estimates=False)
    common.add_quantization(parser)
    common.add_parallelism(parser)


def _check_settings(args: argparse.Namespace) -> None:
    if args.batch is not None:
        require_count("--batch", args.batch, most=MAX_COPIES)
    for name in COUNTS:
        if getattr(args, name) is not None:
            require_count(name, getattr(args, name))
    SamplingParams(**{name: getattr(args, name) for name in SAMPLING})


def _check_ranks_can_read(name: str, what: str, ranks: int) -> None:
    if ranks > 1 and not Path(name).expanduser().is_file():
        raise TensorcastError(f"every rank reads the {what}, so {name} must be a file, not a pipe")


def _read_constraint(args: argparse.Namespace, ranks: int) -> dict[str, Any]:
    """Return the constraint's fields of `SamplingParams`, with the text of a file in place of its name."""

    def read(name: str, what: str) -> str:
        text = read_text(Path(name), what)
        _check_ranks_can_read(name, what, ranks)
        return text

    fields = {name: getattr(args, name) for name in CONSTRAINTS}
    if args.json_schema is not None and not args.json_schema.lstrip().startswith("{"):
        fields["json_schema"] = read(args.json_schema, "schema")
    if args.grammar is not None:
        fields["grammar"] = read(args.grammar, "grammar")
    SamplingParams(**fields)
    return fields


def _read_prompts(args: argparse.Namespace, ranks: int) -> list[Prompt]:
    if (args.prompt is None) == (args.prompts is None):
        raise TensorcastError("give either a PROMPT or --prompts FILE")
    if args.prompts is None:
        return [check_text(args.prompt, "the prompt")]
    if args.images:
        raise TensorcastError("--image goes with a PROMPT, not with --prompts")
    prompts = read_prompts(Path(args.prompts))
    _check_ranks_can_read(args.prompts, "prompts", ranks)
    return prompts


def run(args: argparse.Namespace) -> int:
    quant = common.read_quantization(args)
    parallel = common.read_parallelism(args)
    _check_settings(args)
    speculative = common.read_drafter(args, parallel)
    constraint = _read_constraint(args, parallel.world_size)
    prompts = _read_prompts(args, parallel.world_size)
    images = list(map(read_image, args.images or ()))
    find_fields(args.model, built_in=False)  # reports a wrong name before torch loads
    if parallel.world_size > 1 and not launch.is_rank():
        return launch.start_ranks(parallel.world_size, args.argv)
    from tensorcast.cli.generate_output import TextGenerator

    settings = {name: getattr(args, name) for name in (*COUNTS, *SAMPLING)} | constraint
    settings["max_batch"] = args.batch or MAX_BATCH
    settings["speculative"] = speculative
    model = pinned(args.model)  # so that the tokenizer and the weights are of one commit
    generator = TextGenerator(
        model, prompts, images=images, chat=not args.raw, quant=quant, parallel=parallel, settings=settings
    )
    if args.prompts:
        generator.print_each()
    else:
        generator.print_copies(args.batch or 1, args.json)
    return 0
