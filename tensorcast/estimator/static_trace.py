"""Traces a step over transformers' static cache, with symbols for the batch, the tokens and the capacity."""

from tensorcast._compat.fake_tensors import symbol_facts
from tensorcast.config.options import Options
from tensorcast.cost.analysis.builder import CostGraphBuilder
from tensorcast.cost.analysis.resident import tensors_of
from tensorcast.cost.model.cost_graph import ResidentTensor
from tensorcast.cost.model.expressions import ExprBuilder
from tensorcast.cost.model.stages import PlacedTensor
from tensorcast.estimator import dynamic_axes
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.estimator.notes import omitted_part_notes
from tensorcast.estimator.states import growth_of
from tensorcast.estimator.step_inputs import with_static_cache
from tensorcast.estimator.trace import ModelTrace
from tensorcast.estimator.trace_store import CostTrace
from tensorcast.hf import caches
from tensorcast.hf.configs import position_limit


class StaticTrace(ModelTrace):
    """The step of a prepared model, in which every sequence has as many tokens and as long a context."""

    def __init__(self, spec: ModelSpec, sizes: dict[str, int], started: bool, options: Options) -> None:
        """Trace at `sizes`: the batch, the tokens and the capacity. `started` says that the cache is not empty."""
        super().__init__(spec, options)
        self.sizes = sizes
        ids, self.cache, kwargs = with_static_cache(self.model, **sizes, started=started, owned=True)
        self.cache_tensors = list(tensors_of(self.cache))  # kept alive, because they are known by their ids
        self.started = started if caches.has_states(self.cache) else None
        self.growth = growth_of(self.model, self.cache, sizes["capacity"])
        self.axis_names = dynamic_axes.mark_dynamic_axes(ids, self.cache, self.growth)
        self.cache_factors = self._cache_factors()
        self.cache_ids = self.cache_factors.keys()

        self.model.register_forward_pre_hook(dynamic_axes.capacity_hook(self.growth), with_kwargs=True)
        self._trace(self.model, ids, **kwargs)

    def _cache_factors(self) -> dict[int, list[int | str]]:
        """Describe each cache tensor by numbers and axis names whose product is its bytes in all layers of its kind."""
        copies = list(self.layers.copies.values())
        factors = {}
        for index, layer in enumerate(self.cache.layers):
            count = copies[index] if index < len(copies) else 1
            for tensor in tensors_of(layer):
                shape = [self.axis_names[id(tensor)].get(dim, size) for dim, size in enumerate(tensor.shape)]
                factors[id(tensor)] = [count, tensor.itemsize, *shape]
        return factors

    def _fixed_sizes(self, specialized_axes: set[str]) -> list[str]:
        """Return the sizes that are constants in the graph."""
        fixed = {name for name in ("batch", "capacity") if self.sizes[name] == 1}  # Dynamo makes no symbol of 1
        if not self.growth.regular:
            fixed.add("capacity")
        fixed |= {dynamic_axes.split_axis_name(name)[0] for name in specialized_axes}
        return sorted(fixed)

    def _unread_states(self, terms: ExprBuilder) -> ResidentTensor:
        """Count the states that the GPU holds, although the step never reads them."""
        unread = [factors for key, factors in self.cache_factors.items() if key not in self.input_ids]
        states = []
        if self.cache_inputs:  # otherwise the model ignores the cache altogether
            for factors in unread:
                sizes = [dynamic_axes.axis_term(terms, x) if isinstance(x, str) else terms.number(x) for x in factors]
                states.append(terms.step("Mul", *sizes))
        return ResidentTensor("kv_cache", "unread", terms.sum(states))

    def finish(self, requested: Options) -> CostTrace:
        program, report, options = self._run_remaining_passes(requested)
        symbol_names, _, specialized_axes = symbol_facts(self.fake_inputs, self.input_axes)
        builder = CostGraphBuilder(program)
        builder.symbols |= {
            symbol: dynamic_axes.axis_term(builder.terms, name) for symbol, name in symbol_names.items()
        }
        full_length_inputs = {index for index in self.cache_inputs if "capacity" in self.input_axes[index]}
        graph, whole_cache, table = self._cost_graph(builder, report, options, full_length_inputs)
        fixed = self._fixed_sizes(specialized_axes)
        unread = self._unread_states(builder.terms)
        return CostTrace(
            graph=graph._replace(resident=[*graph.resident, unread]),
            guard=dynamic_axes.write_guard(self.sizes, fixed, self.growth, symbol_names, self.dynamo_guards),
            fixed=fixed,
            started=self.started,
            whole_cache=whole_cache,
            limit=position_limit(self.model.config),
            omitted=omitted_part_notes(self.model),
            quant_understood=self.quant_understood,
            layer_table=table._replace(resident=[*table.resident, PlacedTensor(unread, ())]),
        )
