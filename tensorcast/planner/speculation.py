"""Estimates what speculative decoding adds to a step: drafting the tokens, and verifying them."""

import dataclasses

from tensorcast.config.options import Options, QuantConfig
from tensorcast.config.parallel import ParallelConfig
from tensorcast.config.speculative import Speculative
from tensorcast.cost.model.kernels import ATTENTION_EFFICIENCY
from tensorcast.cost.model.memory import Memory
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.planner.engine_steps import steps_of
from tensorcast.planner.steps import Scenario, Step, Steps, StepTime, total_time
from tensorcast.utils.errors import TensorcastError

LAYER_FIELDS = "num_hidden_layers", "n_layer", "num_layers"
MTP_FIELDS = "num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules"
DFLASH_LAYERS = 5  # assumed where no draft model is given


def _num_layers(spec: ModelSpec) -> int:
    layers = spec.text_field(*LAYER_FIELDS)
    if not isinstance(layers, int):
        raise TensorcastError("to estimate speculation, the config must give num_hidden_layers")
    return min(layers, spec.layers or layers)


class Speculation:
    """The drafter of one layout. The layers of "mtp" and "dflash" are taken to cost as much as the model's own."""

    def __init__(self, spec: ModelSpec, options: Options, scenario: Scenario, target: Steps) -> None:
        assert scenario.speculative is not None and options.hardware is not None
        self.config: Speculative = scenario.speculative
        self.target = target
        self.gpu = options.hardware
        self.stages = options.parallel.pipeline_parallel_size
        self.draft: Steps | None = None
        self.layer_share = 0.0  # the drafter's layers, as a share of the model's
        self.notes = [f"With speculation, a request gains {scenario.tokens_per_step:.2f} tokens in a step."]
        method = self.config.method
        if method == "draft":
            self.draft = self._draft_steps(options, scenario)
        elif method == "dflash":
            given = self.config.model is not None and ModelSpec.find(self.config.model, None, None)
            layers = _num_layers(given) if given else DFLASH_LAYERS
            self.layer_share = layers / _num_layers(spec)
            self.notes.append(f"The drafter is estimated as {layers} of the model's own layers.")
        elif method == "mtp":
            self.layer_share = 1 / _num_layers(spec)
            if not spec.text_field(*MTP_FIELDS):
                self.notes.append("The config declares no MTP layer, so this needs a separate head of one layer.")

    def _draft_steps(self, options: Options, scenario: Scenario) -> Steps:
        """Return the steps of a draft model, in its own precision and split like the model's attention."""
        layout = ParallelConfig(tensor_parallel_size=options.parallel.tensor_parallel_size)
        draft_options = dataclasses.replace(options, parallel=layout, quant=QuantConfig(kv_cache=options.kv_cache))
        return steps_of(ModelSpec.find(self.config.model, None, None), draft_options, scenario)

    def _verifying(self, step: Step) -> StepTime:
        """Time what the draft tokens add to the model's step. A request's tokens share the reads of its cache."""
        wide = step._replace(decodes=step.decodes * (self.config.tokens + 1))
        plain, verified = (total_time(self.target.stage_times(sizes)) for sizes in (step, wide))
        runs = self.target.step_cost(Step(wide.decodes, wide.context)).runs
        flops = sum(event.flops * count for event, count in runs if event.category == "attention")
        attention = max(plain.attention, flops / (self.gpu.bf16 * ATTENTION_EFFICIENCY))
        return total_time([verified._replace(attention=attention, host=plain.host), plain.scaled(-1)])

    def _own_layers(self, step: Step) -> StepTime:
        """Time one pass through the drafter's layers and the model's output head."""
        cost = self.target.step_cost(step)
        last_events = (event for call in reversed(cost.calls) for event in reversed(cost.blocks[call.block].events))
        head_s = next((event.latency_s for event in last_events if event.category == "linear"), 0.0)
        head_share = head_s / cost.seconds
        whole = total_time(self.target.stage_times(step))._replace(host=0.0)
        return whole.scaled(head_share + (1 - head_share) * self.layer_share)

    def _drafting(self, step: Step) -> StepTime:
        """Time the drafter's passes. The first also takes the step's prompt tokens, to fill its own cache."""
        decodes = Step(step.decodes, step.context)
        later_passes = self.config.tokens - 1 if step.decodes else 0
        if self.config.method == "ngram":
            return StepTime()  # the host looks the tokens up
        if self.config.method == "dflash":
            return self._own_layers(step._replace(decodes=step.decodes * (self.config.tokens + 1)))

        def one_pass(sizes: Step) -> StepTime:
            return (
                total_time(self.draft.stage_times(sizes))._replace(host=0.0) if self.draft else self._own_layers(sizes)
            )

        later = [one_pass(decodes).scaled(later_passes)] if later_passes else []
        return total_time([one_pass(step), *later])

    def added_time(self, step: Step) -> StepTime:
        """Return what speculation adds to a step, through all pipeline stages."""
        verifying = self._verifying(step) if step.decodes else StepTime()
        return total_time([verifying, self._drafting(step)])

    def with_drafter(self, memory: Memory, batch: int, counted: bool) -> Memory:
        """Add the drafter's weights and KV cache to a rank's memory."""
        if self.draft:
            draft = self.draft.memory(batch, counted)
            weights, cache = draft.weights, draft.kv_cache
        else:
            share = self.layer_share * self.stages
            weights, cache = round(memory.weights * share), round(memory.kv_cache * share)
        sizes = memory.weights + weights, memory.kv_cache + cache, memory.activations
        return Memory.on(memory.capacity, *sizes, memory.reserve, counted)
