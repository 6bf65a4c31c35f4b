"""Pipeline parallelism: cuts a model's graph into stages, and keeps that of one rank.

plan.py    divides the layers among the stages, after sharding, and marks the values that enter each stage
assign.py  decides which stage runs each op, and so which values the stages exchange
cut.py     keeps this rank's ops, after fusion, and inserts the sends, receives and broadcasts
"""

from tensorcast.passes.stages.cut import cut_stages
from tensorcast.passes.stages.plan import blocks_across_stages, plan_stages

__all__ = ["blocks_across_stages", "cut_stages", "plan_stages"]
