"""Lists the layouts to try for each GPU and precision, and traces those that the engine has."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from tensorcast.config.hardware import Hardware
from tensorcast.config.options import cost_options, overrides_declared
from tensorcast.config.parallel import ParallelConfig
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.planner.designs import Candidate
from tensorcast.planner.launch import why_missing
from tensorcast.planner.layouts import all_layouts, pipeline_layouts, usual_layouts
from tensorcast.planner.precision import Precision, Quant, precision_of
from tensorcast.planner.question import Question
from tensorcast.planner.serving_model import ServingModel
from tensorcast.utils.errors import TensorcastError

MAX_REPLICA_GPUS = 64  # when only a request rate is given
LARGEST_TRIED_BATCH = 4096
MAX_LAYOUTS = 1024

Layouts = Sequence[ParallelConfig] | Literal["all"] | None  # None stands for the usual layouts


@dataclass
class Candidates:
    """Makes the candidates of one question. Each is traced once, even if both pools ask for it."""

    question: Question
    spec: ModelSpec
    errors: list[str] = dataclasses.field(default_factory=list)  # of the layouts that were left out
    _made: dict[tuple[str, str, ParallelConfig], Candidate | None] = dataclasses.field(default_factory=dict)

    def _serving_model(self, gpu: Hardware, quant: Quant, layout: ParallelConfig) -> ServingModel:
        options = cost_options({"hardware": gpu, "quant": quant, "parallel": layout, "engine": self.question.engine})
        spec = self.spec._replace(unquantized=overrides_declared(quant))
        return ServingModel(spec, options, self.question.scenario)

    def _why_missing(self, layout: ParallelConfig, precision: Precision) -> str | None:
        return why_missing(self.question.engine, layout, self.spec, precision, self.question.scenario)

    def _generated(self, unsharded: ServingModel, precision: Precision, every: bool) -> Iterator[ParallelConfig]:
        question = self.question
        gpus = question.gpus or MAX_REPLICA_GPUS
        counts = [gpus]
        if question.request_rate or question.disaggregate:  # a replica's size then need not divide the GPUs
            counts.append(2 ** (gpus.bit_length() - 1))
        has_experts = precision.experts is not None
        for count in dict.fromkeys(counts):
            if every:
                yield from all_layouts(count, has_experts)
                continue
            sizes = count, unsharded.gpu, unsharded.memory(1).weights, has_experts
            yield from usual_layouts(*sizes)
            yield from pipeline_layouts(*sizes, lambda layout: self._why_missing(layout, precision) is None)

    def layouts(self, gpu: Hardware, quant: Quant, wanted: Layouts) -> list[ParallelConfig]:
        """List the distinct layouts of one replica. Those that the engine lacks are left out before any pass runs."""
        unsharded = self._serving_model(gpu, quant, ParallelConfig())
        precision = precision_of(unsharded, quant)
        is_pinned = wanted is not None and wanted != "all"
        listed: Iterable[ParallelConfig]
        if wanted is None or wanted == "all":
            listed = self._generated(unsharded, precision, every=wanted == "all")
        else:
            listed = (dataclasses.replace(layout, world_size=layout.replica_size) for layout in wanted)
        distinct: dict[ParallelConfig, None] = {}
        missing = []
        for layout in listed:
            cause = self._why_missing(layout, precision)
            if cause:
                missing.append(cause)
            else:
                distinct[layout] = None
            if len(distinct) > MAX_LAYOUTS:
                raise TensorcastError(f"that is more than {MAX_LAYOUTS} layouts; leave out layouts, or list some")
        if is_pinned or not distinct:
            self.errors += missing if is_pinned else missing[:1]
        return list(distinct)

    def make(self, gpu: Hardware, quant: Quant, layout: ParallelConfig) -> Candidate | None:
        """Trace a layout. If the model cannot be sharded that way, keep the error and return None."""
        key = gpu.name, repr(quant), layout
        if key not in self._made:
            try:
                self._made[key] = self._traced(gpu, quant, layout)
            except TensorcastError as error:
                self._made[key] = None
                self.errors.append(str(error))
        return self._made[key]

    def _traced(self, gpu: Hardware, quant: Quant, layout: ParallelConfig) -> Candidate:
        model = self._serving_model(gpu, quant, layout)
        in_memory = model.largest_batch(gpu.memory * self.question.memory_fraction)
        max_batch = min(in_memory, model.batch_limit or LARGEST_TRIED_BATCH)
        price = self.question.prices.get(gpu.name, 1)
        return Candidate(model, quant, precision_of(model, quant), price, max_batch, self.question.random_arrivals)
