"""The command line: runs a command, and turns what stops it into a line or two and an exit status."""

import io
import os
import re
import sys
from collections.abc import Sequence

from tensorcast.cli.flags import build_parser
from tensorcast.errors import TensorcastError
from tensorcast.parallel import FLAGS
from tensorcast.ranks import launch

# The arguments of Python functions that a user would not know by their flags.
SPELLINGS = {name: flag for flag, name in FLAGS.items()} | {
    "timeout_s": "--timeout",
    "max_tpot_s": "--max-tpot-ms",
    "max_ttft_s": "--max-ttft-ms",
    "request_rate": "--request-rate",
}


def _with_flags(refusal: str) -> str:
    """Paths and quoted values stay as they are."""
    return re.sub(r"(?<![^\s(])\w+(?![^\s),;=])", lambda word: SPELLINGS.get(word[0], word[0]), refusal)


def main(argv: Sequence[str] | None = None) -> int:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # generated text need not fit the locale
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        args = build_parser().parse_args(argv)
        args.argv = sys.argv[1:] if argv is None else list(argv)
        return args.run(args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again as it flushes at exit
        return 141
    except (TensorcastError, OSError) as error:  # the latter for a full disk, say
        if not launch.hand_up(str(error)):
            print(f"tensorcast: {_with_flags(str(error))}", file=sys.stderr)
        return 2
