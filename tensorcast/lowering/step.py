"""`CompiledStep`: a lowered program, with everything that its callers need to know to run it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch.fx import GraphModule

from tensorcast.config.options import Options
from tensorcast.distributed.cuda_graph_sync import CudaGraphSync
from tensorcast.distributed.groups import uses_nccl
from tensorcast.graph.program import Program
from tensorcast.graph.report import Report
from tensorcast.lowering.cuda_graphs import why_not_capturable
from tensorcast.lowering.token_counts import Counts, collective_span
from tensorcast.lowering.user_ops import nodes_of_users, why_not_safe
from tensorcast.weights.binding import Derived


@dataclass(frozen=True)
class CompiledStep:
    """A flat graph of kernel launches. It checks nothing, so each caller adds the checks that it needs.

    `torch.compile` cannot know what changes between calls, and checks everything at each: see checked.py. The engine
    binds the weights once, and then only replays CUDA graphs: see engine/bound_step.py.

    `module` takes the program's inputs, then the tensors from `derive`, and then the token counts if it has `counts`.
    """

    module: GraphModule
    program: Program  # before lowering
    options: Options
    report: Report
    on_gpu: bool
    # Gives the quantized and sharded weights and KV caches for the program's inputs. It is None if there are none.
    derive: Callable[[Sequence[object]], Derived] | None
    has_kept_sources: bool  # whether some of those come from weights that are not freed, and so may change
    counts: Counts | None

    @property
    def wants_cuda_graphs(self) -> bool:
        return self.on_gpu and self.options.cuda_graphs

    def why_no_cuda_graph(self) -> str | None:
        """Return the reason, if the ops of this step rule out a CUDA graph."""
        user_nodes = nodes_of_users(self.module.graph)
        return why_not_safe(user_nodes) or why_not_capturable(self.program, bool(user_nodes))

    def cuda_graph_sync(self) -> CudaGraphSync | None:
        """Return what keeps the ranks of this step in agreement on CUDA graphs, if they need it."""
        communicates = self.counts or any(map(collective_span, self.module.graph.nodes))
        if not (uses_nccl() and communicates):
            return None
        config = self.options.parallel
        pipeline = config if self.options.has_pipeline else None
        # All stages must choose the same group. One without experts may have no counts, but has the same shared parts.
        if self.counts and (pipeline is None or self.counts.parts_hash):
            return CudaGraphSync(config.replica_size, config.timeout_s)
        return CudaGraphSync(config.tensor_parallel_size, config.timeout_s, pipeline)
