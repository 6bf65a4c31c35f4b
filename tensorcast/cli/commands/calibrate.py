"""`tensorcast calibrate`: fits the kernel timings of a hardware profile."""

import argparse

from tensorcast.cli import common

SUMMARY = "fit a hardware profile to this GPU, or to tables of measured times"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "profile", metavar="PROFILE", nargs="?", default="profile.json", help="the file to write (default: %(default)s)"
    )
    parser.add_argument("--hardware", help="the profile that has the datasheet figures; by default this GPU's")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--tables", action="append", metavar="DIR", help="a folder of measurements; may repeat")
    source.add_argument("--save-table", metavar="FILE", help="also write this GPU's measurements")
    parser.add_argument("--kinds", nargs="+", default=(), metavar="KIND", help="measure only these kinds of kernel")


def run(args: argparse.Namespace) -> int:
    from tabulate import tabulate

    from tensorcast.tools.calibrate import write_profile

    profile = write_profile(args.profile, args.hardware, args.tables or (), args.save_table, args.kinds)
    rows = [dict(zip(fit._fields[:-1], fit, strict=False)) for fit in profile.kernels]  # without their parameters
    common.print_result(args, rows, f"{tabulate(rows, 'keys', floatfmt='.1%')}\nWrote {args.profile}")
    return 0
