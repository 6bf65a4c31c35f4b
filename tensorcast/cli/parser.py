"""Builds the argument parser from the modules of the commands."""

import argparse
from typing import Protocol

from tensorcast.cli.commands import (
    bench,
    calibrate,
    estimate,
    explain,
    generate,
    plan,
    quality,
    quantize,
    serve,
    simulate,
    verify,
)
from tensorcast.cli.strict_parser import CommandParser, StrictParser
from tensorcast.utils.version import __version__

DESCRIPTION = "Compile a model to Triton kernels and run it, or estimate its latency and memory on any GPU."


class Command(Protocol):
    """What the module of a command defines."""

    SUMMARY: str

    def add_flags(self, parser: argparse.ArgumentParser) -> None: ...

    def run(self, args: argparse.Namespace) -> int:
        """Do the work, and return the exit status."""


COMMANDS: dict[str, Command] = {
    "generate": generate,
    "serve": serve,
    "estimate": estimate,
    "plan": plan,
    "simulate": simulate,
    "explain": explain,
    "bench": bench,
    "quality": quality,
    "quantize": quantize,
    "calibrate": calibrate,
    "verify": verify,
}


def _add_general_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON and nothing else")
    parser.add_argument("--verbose", action="store_true", help="log each stage and pass on stderr")
    parser.add_argument(
        "--extension",
        action="append",
        metavar="MODULE",
        help="import this module or .py file first, so that it can register rewrites, kernels and rules; may repeat",
    )


def build_parser() -> argparse.ArgumentParser:
    parser = StrictParser(prog="tensorcast", description=DESCRIPTION)
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=CommandParser)
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.SUMMARY, description=command.SUMMARY)
        subparser.set_defaults(run=command.run)
        command.add_flags(subparser)
        _add_general_flags(subparser)
    return parser
