"""Lays a prepared model out as the tensors of a checkpoint."""

from collections.abc import Iterator

from torch import Tensor
from transformers import PreTrainedModel

from tensorcast.checkpoints.cache_scales import cache_scale_tensors
from tensorcast.checkpoints.compressed import stored_tensors
from tensorcast.checkpoints.records import Record, base_stacks, matrices_of, plain_head_name, records_of
from tensorcast.checkpoints.saved_adapter import adapter_of
from tensorcast.checkpoints.stacks import ExpertStack
from tensorcast.checkpoints.unwrapping import base_state
from tensorcast.hf.loading import in_saved_layout, methods_that_unfuse
from tensorcast.hf.stored_names import StoredNames
from tensorcast.utils.errors import TensorcastError
from tensorcast.weights.quantized import REMAINDER_FIELDS

NamedTensors = Iterator[tuple[str, Tensor]]


def linears_in(stack: ExpertStack) -> list[str]:
    return [name for names in stack.linears() for name in names]


class Layout:
    """What a checkpoint holds of a model, and under which names. Modules go by their names without adapters."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.names = StoredNames(model)
        self.head = plain_head_name(model)
        self.adapter = adapter_of(model)
        self.stacks = base_stacks(model)
        self.records = records_of(model, self.stacks)
        self.quantized_stacks = [stack for stack in self.stacks if linears_in(stack)[0] in self.records]
        self.plain_stacks = [stack for stack in self.stacks if stack not in self.quantized_stacks]
        self.split_stacks = [stack for stack in self.plain_stacks if self._is_split(stack)]

    def is_unfused(self, stack: ExpertStack) -> bool:
        """Tell whether transformers builds a real linear for each of these experts as it loads the checkpoint."""
        module = self.model.get_submodule(self.stacks[stack].rpartition(".")[0])
        return bool(self.records) and "compressed-tensors" in methods_that_unfuse(module)

    def is_merged(self, stack: ExpertStack) -> bool:
        """Tell whether transformers stacks these experts from their linears as it loads them."""
        return stack.mergeable and self.names.is_converted_on_loading(f"{linears_in(stack)[0]}.weight")

    def _is_split(self, stack: ExpertStack) -> bool:
        """Tell whether unquantized experts are stored as linears.

        transformers unpacks every expert's linear in one format, and only FP8 lets an unquantized one through.
        """
        qdtypes = {self.records[linears_in(other)[0]].scheme.weights.qdtype for other in self.quantized_stacks}
        return self.is_unfused(stack) or (self.is_merged(stack) and qdtypes <= {"fp8"})

    def plain_matrices(self) -> list[str]:
        """List the linears and routers that other tools must read unquantized."""
        return [name for name in matrices_of(self.model) if name not in self.records or self.records[name].is_private]

    def stored_name(self, module: str) -> str:
        return self.names.linear(module) if module in self.records else self.names.module(module)

    def unties_head(self) -> bool:
        """Tell whether the config ties a head that is stored with values of its own: quantized, or an adapter's."""
        configs = self.model.config, self.model.config.get_text_config()
        state = base_state(self.model)
        head = state.pop(f"{self.head}.weight", None)
        if head is None or not any(getattr(part, "tie_word_embeddings", False) for part in configs):
            return False
        return self.head in self.records or not any(tensor is head for tensor in state.values())

    def _state(self) -> dict[str, Tensor]:
        """Return the model's tensors without its adapters'. Weights that stay tied are stored once, not as the head."""
        state = {}
        seen = set()
        keeps_ties = not self.unties_head()
        for name, tensor in sorted(base_state(self.model).items(), key=lambda item: item[0] == f"{self.head}.weight"):
            if name.removesuffix(".weight") in self.records or not keeps_ties:
                state[name] = tensor
            elif id(tensor) not in seen:
                seen.add(id(tensor))
                state[name] = tensor
        return state

    def _quantized_tensors(self, module: str, record: Record) -> NamedTensors:
        prefix = self.stored_name(module)
        for key, tensor in stored_tensors(record, module).items():
            yield f"{prefix}.{key}", tensor

    def _linear(self, module: str, like: Tensor) -> NamedTensors:
        record = self.records[module]
        if record.is_private:
            values = record.weight.dequantize(record.scheme.weights, record.width)
            yield f"{self.stored_name(module)}.weight", values.to(like.dtype)
        else:
            yield from self._quantized_tensors(module, record)

    def _plain_experts(self, stack: ExpertStack, weight: Tensor) -> NamedTensors:
        for expert, names in zip(stack.as_rows(weight), stack.linears(), strict=True):
            for rows, name in zip(expert.chunk(len(names)), names, strict=True):
                yield self.names.tensor(f"{name}.weight"), rows

    def _is_converted(self, name: str) -> bool:
        """Tell whether a tensor takes the layout of `save_pretrained`, where that differs from the model's.

        Beside quantized weights it keeps the model's if it can, because neither `load` nor transformers converts it.
        """
        is_quantized = self.model._tensorcast.options.quant is not None
        return self.names.is_converted_on_saving(name) and (
            not is_quantized or self.names.is_converted_on_loading(name)
        )

    def tensors(self) -> NamedTensors:
        """Yield what the model's safetensors files hold."""
        quantized = {stack.name: stack for stack in self.quantized_stacks}
        split = {stack.name: stack for stack in self.split_stacks}
        converted = {}
        for name, tensor in self._state().items():
            module, _, key = name.rpartition(".")
            if name in quantized:
                for linear in linears_in(quantized[name]):
                    yield from self._linear(linear, tensor)
            elif module in self.records and key == "weight":
                yield from self._linear(module, tensor)
            elif tensor.is_meta:
                raise TensorcastError(f"compressed-tensors has no form for the quantized {name}; exclude it")
            elif module in self.records and key == "bias":
                yield f"{self.stored_name(module)}.bias", tensor
            elif name in split:
                yield from self._plain_experts(split[name], tensor)
            elif self._is_converted(name):
                converted[name] = tensor.detach()
            else:
                yield self.names.tensor(name), tensor
        if converted:
            yield from in_saved_layout(self.model, converted).items()
        for name, scale in cache_scale_tensors(self.model):
            yield self.names.tensor(name), scale

    def private_tensors(self) -> NamedTensors:
        """Yield the quantized tensors that only `load` reads."""
        for module, record in self.records.items():
            if record.is_private:
                yield from self._quantized_tensors(module, record)
            if record.scheme.head == "residual":
                for field in REMAINDER_FIELDS:
                    yield f"{self.stored_name(module)}.{field}", getattr(record.weight, field)
