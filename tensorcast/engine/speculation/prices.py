"""Prices the graphs that a speculative step launches, with the cost model of the GPU that runs them."""

from collections.abc import Sequence

import torch

from tensorcast._compat.fake_tensors import hints
from tensorcast.config.hardware import Hardware, nearest_profile
from tensorcast.config.options import Options
from tensorcast.cost.analysis.annotate import annotate
from tensorcast.cost.analysis.builder import CostGraphBuilder
from tensorcast.cost.analysis.sizes import NO_WINDOW
from tensorcast.cost.model.evaluator import CostEvaluator, Values
from tensorcast.cost.model.kernels import ATTENTION_EFFICIENCY, OURS
from tensorcast.cost.model.timing import timer_for
from tensorcast.engine.image_step import IMAGE_DATA
from tensorcast.engine.model_input import StepShape
from tensorcast.engine.paged_step import PagedStep
from tensorcast.engine.speculation.head_traces import EMBEDDINGS, HIDDEN_STATES, LAST_POSITIONS, TOKEN_IDS
from tensorcast.engine.step_trace import BLOCK_TABLE, LOGITS_INDICES, TOKEN_DATA
from tensorcast.graph.meta import meta_of
from tensorcast.graph.nodes import expression, fake_tensors, inputs_of

# The field of `StepShape` that is the dynamic size of an input. Other sizes, such as the cache's, cost nothing.
SIZE_NAMES = {
    **dict.fromkeys((TOKEN_DATA, IMAGE_DATA, TOKEN_IDS, EMBEDDINGS, HIDDEN_STATES, LAST_POSITIONS), "tokens"),
    LOGITS_INDICES: "logits",
}


def gpu_profile(device: torch.device) -> Hardware | None:
    """Return the profile that is nearest to a GPU, or None for a CPU."""
    if device.type != "cuda":
        return None
    card = torch.cuda.get_device_properties(device)
    return nearest_profile(card.name, card.major * 10 + card.minor, card.total_memory)


class GraphPrices:
    """The cost graph of one compiled graph, on this rank."""

    def __init__(self, step: PagedStep, options: Options, gpu: Hardware) -> None:
        program = step.program.copy()
        windows = {f"{BLOCK_TABLE}.{group}": spec.window for group, spec in enumerate(step.layout.specs)}
        for node in inputs_of(program.top.graph):
            if node.meta.get("source") in windows:
                meta_of(node)["window"] = windows[node.meta["source"]] or NO_WINDOW
        annotate(program, None)

        builder = CostGraphBuilder(program)
        for node in inputs_of(program.top.graph):
            name = SIZE_NAMES.get(node.meta.get("source", ""))
            for size in (size for tensor in fake_tensors(node) for size in tensor.shape):
                symbol = expression(size)
                if symbol.is_Symbol and name:
                    builder.symbols[symbol] = builder.terms.size(name)
                elif symbol.is_Symbol:
                    builder.symbols.setdefault(symbol, builder.terms.number(hints([size])[0]))
        self._evaluator = CostEvaluator(builder.build(options))
        self._gpu = gpu

    def _values(self, tokens: int, logits: int, context: int) -> Values:
        return self._evaluator.values({"tokens": tokens, "logits": logits, "context": context})

    def seconds(self, shape: StepShape, context: int) -> float:
        """Return the time of a pass whose requests have this many tokens. A run of tokens reads its cache once."""
        timer = timer_for(self._gpu, OURS)
        values = self._values(shape.tokens, shape.logits, context)
        run_length = shape.tokens if shape.has_prefills else shape.run_length
        if run_length == 1:
            return self._evaluator.step(values, timer).seconds
        num_runs = -(-shape.tokens // run_length)
        cost = self._evaluator.step(values, timer, {"attention": self._values(num_runs, shape.logits, context)})
        seconds = cost.seconds
        for event, count in cost.runs:
            if event.category == "attention":
                math_s = event.flops * run_length / (self._gpu.bf16 * ATTENTION_EFFICIENCY)
                seconds += count * max(math_s - event.latency_s, 0.0)
        return seconds

    def working_bytes(self, shapes: Sequence[StepShape]) -> int:
        """Return the most memory that the activations of a pass of one of these shapes take."""
        values = self._values(max(shape.tokens for shape in shapes), max(shape.logits for shape in shapes), 1)
        return round(values[self._evaluator.graph.peak])
