"""Traces the step that the engine compiles: one row of many requests' tokens, over a paged KV cache."""

import torch
from torch import Tensor

from tensorcast._compat.fake_tensors import make_dynamic, symbol_facts
from tensorcast._compat.frames import Untraceable
from tensorcast.config.engine_defaults import BLOCK_SIZE
from tensorcast.config.options import Options
from tensorcast.cost.analysis.builder import CostGraphBuilder
from tensorcast.cost.analysis.layer_table import LayerPlaces
from tensorcast.cost.analysis.prefill_chunk import matrix_work
from tensorcast.cost.analysis.sizes import NO_WINDOW, ONLY_DECODES
from tensorcast.cost.model.expressions import NUMBER
from tensorcast.cost.model.stages import LayerTable, PlacedTensor
from tensorcast.engine.kv_cache import CacheTensor, KVCacheLayout
from tensorcast.engine.layers import cache_argument, find_cache_layout
from tensorcast.engine.pageable import Unpageable, check_graph
from tensorcast.engine.paged_forward import PagedForward, StepTensors, num_token_rows
from tensorcast.estimator.estimate import cause_of
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.estimator.notes import omitted_part_notes
from tensorcast.estimator.repeat import repeated_memory, repeated_table
from tensorcast.estimator.trace import ModelTrace
from tensorcast.estimator.trace_store import CACHE_GROUP, WHOLE_CACHE, CacheGroup, CostTrace
from tensorcast.graph.meta import meta_of
from tensorcast.graph.nodes import inputs_of
from tensorcast.hf.configs import position_limit
from tensorcast.hf.paged_calls import tracing_paged_calls
from tensorcast.weights.owned import OwnedCache

# The dynamic sizes, by their names in `PagedSizes`. They are traced at primes, which no model's own sizes equal.
TRACED_SIZES = {
    "tokens": 1031,
    "logits": 257,
    "batch": 263,
    "query_starts": 37,
    "table_width": 269,
    "slots": 4099,
    "states": 271,
}


class PagedTrace(ModelTrace):
    """The engine's step, which is one graph for all sizes. Building or finishing it may raise `Unpageable`."""

    def __init__(self, spec: ModelSpec, options: Options) -> None:
        super().__init__(spec, options)
        model = self.model
        layout = find_cache_layout(model, BLOCK_SIZE)
        paged = PagedForward.of(model, model.forward, layout, cache_argument(model))
        self.specs = layout.specs
        self.axis_names = {}
        self.tensors = self._step_tensors(layout)  # kept alive, because they are known by their ids
        tables = self.tensors.block_tables
        layers = zip(self.tensors.kv_caches, layout.layers, strict=True)
        cache_groups = {id(tensors[name]): layer[name].group for tensors, layer in layers for name in layer}
        self.cache_ids = cache_groups.keys()
        self.groups = cache_groups | {id(table): group for group, table in enumerate(tables)}
        self.windows = {id(table): spec.window for table, spec in zip(tables, layout.specs, strict=True)}
        try:
            with tracing_paged_calls(model):
                self._trace(paged.step, model.forward, self.tensors)
        except Untraceable as error:
            raise Unpageable(f"a step is not one graph ({cause_of(error)})") from error

    def _input(self, dtype: torch.dtype, *shape: int | str) -> Tensor:
        """Make a tensor on the meta device. Each axis that is given by its name becomes a symbol."""
        sizes = [TRACED_SIZES[size] if isinstance(size, str) else size for size in shape]
        tensor = torch.empty(sizes, dtype=dtype, device="meta")
        names = {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
        self.axis_names[id(tensor)] = names
        make_dynamic(tensor, list(names))
        return tensor

    def _step_tensors(self, layout: KVCacheLayout) -> StepTensors:
        def cache_like(tensor: CacheTensor) -> Tensor:
            shape: list[int | str] = list(tensor.shape)
            shape[tensor.slot_axis] = "states" if layout.specs[tensor.group].recurrent else "slots"
            return OwnedCache().attach(self._input(tensor.dtype, *shape))

        num_groups = len(layout.specs)
        return StepTensors(
            kv_caches=[{name: cache_like(tensor) for name, tensor in layer.items()} for layer in layout.layers],
            block_tables=[self._input(torch.int32, "batch", "table_width") for _ in range(num_groups)],
            last_token_ids=self._input(torch.long, "batch"),
            token_data=self._input(torch.long, num_token_rows(num_groups), "tokens"),
            query_start_loc=self._input(torch.long, "query_starts"),
            logits_indices=self._input(torch.long, "logits"),
        )

    def _cache_groups(self, builder: CostGraphBuilder) -> tuple[list[CacheGroup], LayerTable]:
        """Return the KV cache groups, and a table of the bytes that each layer has in them."""
        places = LayerPlaces(builder)
        placed = []
        resident = list(builder.resident_tensors())
        groups = []
        for number, spec in enumerate(self.specs):
            inputs = {index for index in self.cache_inputs if self.groups[self.input_ids[index]] == number}
            tensors = [tensor for tensor in resident if tensor.source in inputs]
            _, size, shares = repeated_memory(builder, tensors, inputs, (), places)
            kind = CACHE_GROUP.format(number)
            placed += [PlacedTensor(x._replace(kind=kind), layers) for x, layers in shares if x.kind == WHOLE_CACHE]
            groups.append(CacheGroup(spec.window, spec.chunked, spec.recurrent, size))
        return groups, repeated_table(places.table(placed), self.layers)

    def finish(self, requested: Options) -> CostTrace:
        program, report, options = self._run_remaining_passes(requested)
        check_graph(program.inlined().graph, [self.groups.get(key) for key in self.input_ids])
        symbol_names, _, specialized_axes = symbol_facts(self.fake_inputs, self.input_axes)
        if specialized_axes:
            raise Unpageable(f"its graph holds for only one size of {', '.join(sorted(specialized_axes))}")
        for node, key in zip(inputs_of(program.top.graph), self.input_ids, strict=True):
            if key in self.windows:
                meta_of(node)["window"] = self.windows[key] or NO_WINDOW

        builder = CostGraphBuilder(program)
        symbol_names |= {symbol: symbol.name for symbol in ONLY_DECODES}
        builder.symbols |= {symbol: builder.terms.size(name) for symbol, name in symbol_names.items()}
        graph, whole_cache, table = self._cost_graph(builder, report, options, full_length_inputs=self.cache_inputs)
        cache_groups, groups_table = self._cache_groups(builder)
        return CostTrace(
            graph=graph,
            guard=[(NUMBER, True)],
            fixed=[],
            started=None,
            whole_cache=whole_cache,
            limit=position_limit(self.model.config),
            omitted=omitted_part_notes(self.model),
            quant_understood=self.quant_understood,
            layer_table=table._replace(resident=[*table.resident, *groups_table.resident]),
            cache_groups=cache_groups,
            matrix_work=matrix_work(program),
        )
