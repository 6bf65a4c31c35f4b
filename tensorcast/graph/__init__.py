"""Captured graphs, and the tools that passes, lowering and the cost model use on them.

A node's `meta` holds:

    val        its fake value
    module     the path of the module that made it
    role       for an input: "parameter", "buffer" (it has a fixed address), "cache" (`prepare` owns it) or "input";
               once lowered, "derived" for what the weight store supplies
    name       for an input: the name that its owner knows it by
    owned      for a parameter: its `WeightRole`, where the whole model is known
    adapter    for a linear: whether it runs inside one of peft's adapters
    scale_group  for a weight: a number that it shares with those that have the same outer scale
    written    for an input: whether the graph writes to it
    pinned     the captured value, where someone can observe its layout
    scheme     for a linear, or an input that is a stack of experts: the quantization planned for it
    part       for a linear: "head" or "router"
    routed     for experts: whether their routing has been fused already, where it could be
    placement  how ranks share it, once sharded
    absorbed   the names of the ops that it replaced
    shared     whether it is computed once for all the blocks that have the same inputs
    op         once lowered, the op that a kernel stands for
    cost       its price, under the cost target
"""
