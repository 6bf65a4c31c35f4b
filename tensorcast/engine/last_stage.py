"""Hands a step's results from the last stage of a pipeline, which samples, to the other stages.

They go between the hosts. So no GPU waits for them, and the earlier stages run later steps meanwhile.
"""

import json

from tensorcast.config.parallel import ParallelConfig
from tensorcast.distributed import groups
from tensorcast.engine.request import Logprobs
from tensorcast.engine.sampling import Sampled


def from_last_stage(
    scores: list[Logprobs], sampled: list[Sampled], parallel: ParallelConfig
) -> tuple[list[Logprobs], list[Sampled]]:
    """Return the logprobs of prompts and the sampled tokens that the last stage passes. Every stage must call it."""
    stages = parallel.pipeline_parallel_size
    message = b""
    if parallel.stage_of(groups.rank()) == stages - 1:
        tokens = [(token, logprobs and list(logprobs.items())) for token, logprobs in sampled]
        message = json.dumps([[list(row.items()) for row in scores], tokens]).encode()
    rows, tokens = json.loads(groups.broadcast_bytes(message, stages, parallel.stage_size, source=stages - 1))
    return list(map(dict, rows)), [Sampled(token, None if pairs is None else dict(pairs)) for token, pairs in tokens]
