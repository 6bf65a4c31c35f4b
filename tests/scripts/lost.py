"""Two ranks take a step together, and then the second one dies or stalls."""

import dataclasses
import os
import sys
import time

import torch

from tensorcast.config.parallel import ParallelConfig
from tensorcast.distributed import groups
from tensorcast.ops.collectives import all_reduce
from tensorcast.ops.stages import receive

config = ParallelConfig(tensor_parallel_size=2)
groups.join(config, [])
assert all_reduce(torch.ones(1), 2).item() == 2
groups.join(dataclasses.replace(config, timeout_s=3), [])
if groups.rank() == 0:
    groups.join(config, [])  # as when it alone compiles another graph of the first layout, which must change nothing
if groups.rank():
    os._exit(3) if sys.argv[1] == "dies" else time.sleep(600)
receive(torch.ones(1), 1, 2, 1) if sys.argv[2] == "receive" else all_reduce(torch.ones(1), 2)
