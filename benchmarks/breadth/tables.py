"""The results as Markdown: totals, the classes without a miss, and a row for each other one."""

import textwrap
from collections.abc import Sequence

import torch
import transformers

from benchmarks.breadth.checks import Result

MOST = 0.9  # of the weights; at a tiny size, routers and latent projections, which stay whole, are up to a tenth
CALLS = 2


def _recognized(result: Result) -> bool:
    return not result.left and result.graphs <= CALLS


def _sharded(result: Result) -> bool:
    return not result.wrong and result.split >= MOST


def _short(text: str) -> str:
    """Without the advice that follows a refusal's cause."""
    return textwrap.shorten(text.partition("; if it needs")[0], 130, placeholder=" ...").replace("|", "/")


def _row(result: Result) -> str:
    found, left = sum(result.found.values()), sum(result.left.values())
    causes = [
        result.wrong and f"WRONG: {result.wrong}",
        result.graphs > CALLS and f"{result.graphs} graphs",
        *(result.declined if left else ()),
        left and not result.declined and f"left: {', '.join(result.left)}",
        result.split < MOST and f"whole: {result.unsplit}",
        result.unpriced,
    ]
    shares = f"{found / (found + left or 1):.0%}", f"{result.split:.0%}", "no" if result.unpriced else "yes"
    return f"| {' | '.join((result.kind, *shares, '. '.join(_short(x) for x in causes if isinstance(x, str) and x)))} |"


def tables(results: Sequence[Result]) -> str:
    ran = [result for result in results if not result.not_run]
    clean = [x for x in ran if _recognized(x) and _sharded(x) and not x.unpriced]
    totals = {
        "Run in eager": ran,
        "Match eager, unsharded and on two ranks": [x for x in ran if not x.wrong],
        "Wholly recognized, in one graph a step": [x for x in ran if _recognized(x)],
        f"At least {MOST:.0%} of the weights split": [x for x in ran if _sharded(x)],
        "Priced completely": [x for x in ran if not x.wrong and not x.unpriced],
        "All of these": clean,
    }
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    parts = [
        [f"| Of {len(results)} classes ({versions}) | Classes |", "|---|---|"]
        + [f"| {name} | {len(classes)} |" for name, classes in totals.items()],
        ["| Type | Recognized | Split | Priced | Causes |", "|---|---|---|---|---|"]
        + [_row(result) for result in ran if result not in clean],
        ["| Not run in eager | Cause |", "|---|---|"]
        + [f"| {result.kind} | {_short(result.not_run)} |" for result in results if result.not_run],
    ]
    rest = textwrap.wrap(f"Without a miss: {', '.join(x.kind for x in clean) or 'none'}.", 120, break_on_hyphens=False)
    return "\n\n".join("\n".join(lines) for lines in (*(part for part in parts if len(part) > 2), rest))
