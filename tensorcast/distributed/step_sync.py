"""Exchanges token counts between DP ranks on the host, once a step, and keeps finished ranks stepping.

DP ranks need this when they share a layer, such as the experts, because its collectives need everyone's sizes.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

from tensorcast.distributed.groups import gather_numbers
from tensorcast.utils.errors import TensorcastError

# A message is [structure hash, shared-parts hash, count, repeats, count, repeats, ...], padded with zeros. Its size
# does not depend on the graph, so ranks with different graphs can still exchange it and report the mismatch.
STRUCTURE = 0
PARTS = 1
HEADER = 2
MAX_RUNS = 31  # pairs of count and repeats
FINISHED = -1  # in place of the structure hash: this rank has no tokens left

Counts = tuple[tuple[int, ...], ...]  # for each place in a graph that counts tokens, the count of each DP rank


class PartsDiffer(TensorcastError):
    """The DP ranks would compute different things in a layer that they share. All ranks raise it together."""


@functools.lru_cache(maxsize=256)
def _encode(structure: int, parts: int, counts: tuple[int, ...]) -> list[int]:
    runs = []
    for count, equal in itertools.groupby(counts):
        runs += [count, len(list(equal))]
    if len(runs) > 2 * MAX_RUNS:
        raise TensorcastError(
            f"where DP ranks share a layer, a graph's token count may change {MAX_RUNS - 1} times at most"
        )
    padding = [0] * (2 * MAX_RUNS - len(runs))
    return [structure, parts, *runs, *padding]


@functools.lru_cache(maxsize=256)
def _decode(messages: tuple[tuple[int, ...], ...]) -> Counts:
    by_dp_rank = []
    for message in messages:
        runs = zip(message[HEADER::2], message[HEADER + 1 :: 2], strict=True)
        by_dp_rank.append([count for count, repeats in runs for _ in range(repeats)])
    return tuple(zip(*by_dp_rank, strict=True))


def exchange(counts: Sequence[int], structure: int, tp_size: int, stage_size: int, parts: int = 0) -> Counts:
    """Return the token counts of all DP ranks, after checking that their graphs match.

    `structure` is a hash of the graph's collectives between DP ranks, and `parts` of what it computes between those.
    """
    own = _encode(structure, parts, tuple(counts))
    messages = gather_numbers(own, stage_size)
    if any(message[STRUCTURE] == FINISHED for message in messages):
        messages = gather_numbers(own, stage_size)  # the finished ranks have now started an idle step
    tp_groups_agree = all(message == messages[rank - rank % tp_size] for rank, message in enumerate(messages))
    if tp_groups_agree and any(message[PARTS] != parts for message in messages):
        raise PartsDiffer(
            "the DP ranks run different graphs in an MLP, projection, head or layer of experts that they share, as "
            "happens when its code reads the number of tokens; give that part the tensor_parallel_size of attention, "
            "or call the same model with the same shapes on each DP rank"
        )
    if any(message[STRUCTURE] != structure for message in messages):
        raise TensorcastError("the DP ranks run different graphs in one step; call the same model on each")
    if not tp_groups_agree:
        raise TensorcastError(
            f"the {tp_size} ranks of a TP group have different token counts; give them the same inputs"
        )
    return _decode(tuple(map(tuple, messages[::tp_size])))


def others_have_work(stage_size: int) -> bool:
    """Tell the other DP ranks that this one has finished. If some have not, it must now run one idle step."""
    return any(message[STRUCTURE] != FINISHED for message in gather_numbers(_encode(FINISHED, 0, ()), stage_size))


def step_until_all_finish(step: Callable[[], object], stage_size: int) -> None:
    """Run idle steps until every DP rank has finished, because the others' tokens still need this rank's weights."""
    while others_have_work(stage_size):
        step()
