"""The paged KV cache on the device: how its layers are laid out, and its tensors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from tensorcast.engine.kv_cache_spec import KVCacheSpec
from tensorcast.hf.long_rope import LongRope
from tensorcast.weights.owned import OwnedCache, placeholder_tensor
from tensorcast.weights.transforms import WeightTransform, apply_transforms

SOURCE_PREFIX = "<kv cache>"  # a graph's input "<kv cache>.3.keys" is the keys of layer 3


def source_of(layer: int, name: str) -> str:
    return f"{SOURCE_PREFIX}.{layer}.{name}"


class CacheTensor(NamedTuple):
    """One tensor that a layer keeps, as the model sees it.

    Keys and values are [1, heads, slots, head size]. A recurrent state has its slots along the first axis.
    """

    group: int
    shape: tuple[int, ...]  # with one slot
    slot_axis: int
    dtype: torch.dtype

    def shape_with(self, num_slots: int) -> tuple[int, ...]:
        return *self.shape[: self.slot_axis], num_slots, *self.shape[self.slot_axis + 1 :]


@dataclass(frozen=True)
class KVCacheLayout:
    """What the model expects of its cache, and what the passes have made of it on this rank.

    The attention layers of one type form a KV cache group, which has its own blocks and block table.
    """

    specs: list[KVCacheSpec]  # of each group
    layer_types: list[str]  # of each group
    layers: list[dict[str, CacheTensor]]  # each layer's tensors by name; a layer may have none
    block_size: int
    # How each of those tensors is held, by its source: whole, as this rank's heads, or as codes and scales.
    forms: Mapping[str, Sequence[WeightTransform]] = field(default_factory=dict)
    long_rope: LongRope | None = None  # with it, a key depends on the length of its text

    def tensors(self) -> dict[str, CacheTensor]:
        """Return all layers' tensors by source."""
        return {
            source_of(number, name): tensor
            for number, layer in enumerate(self.layers)
            for name, tensor in layer.items()
        }

    def _shape(self, tensor: CacheTensor, num_blocks: Sequence[int]) -> tuple[int, ...]:
        """Return a tensor's shape with these blocks, and the null block."""
        slots_per_block = self.specs[tensor.group].slots_per_block(self.block_size)
        return tensor.shape_with((num_blocks[tensor.group] + 1) * slots_per_block)

    def _held(self, num_blocks: Sequence[int]) -> Iterator[tuple[str, int, list[Tensor]]]:
        """Yield each source with its group, and with meta tensors like those that hold it."""
        known: dict[object, list[Tensor]] = {}
        for source, tensor in self.tensors().items():
            transforms = tuple(self.forms.get(source, ()))
            if (tensor, transforms) not in known:
                whole = torch.empty(self._shape(tensor, num_blocks), dtype=tensor.dtype, device="meta")
                known[tensor, transforms] = apply_transforms(whole, transforms)
            yield source, tensor.group, known[tensor, transforms]

    def block_bytes(self) -> list[int]:
        """Return the bytes that a block of each group takes on this rank."""
        group_bytes = [0] * len(self.specs)
        for _, group, held in self._held([0] * len(self.specs)):
            group_bytes[group] += sum(tensor.nbytes for tensor in held)
        return group_bytes

    def placeholders(self, num_blocks: Sequence[int], device: torch.device) -> dict[str, Tensor]:
        """Return the tensors that the model sees, by source. They have no memory."""
        placeholders = {}
        for source, tensor in self.tensors().items():
            like = torch.empty(0, dtype=tensor.dtype, device=device)
            placeholders[source] = OwnedCache().attach(
                placeholder_tensor(self._shape(tensor, num_blocks), like, torch.nan)
            )
        return placeholders

    def allocate(self, num_blocks: Sequence[int], device: torch.device) -> dict[str, Tensor]:
        """Return the placeholders with this rank's memory behind them. A CPU commits a page only when it is used."""
        placeholders = self.placeholders(num_blocks, device)
        new_tensor = torch.empty if device.type == "cpu" else torch.zeros
        with torch.inference_mode(False):
            for source, _, held in self._held(num_blocks):
                buffers = [new_tensor(like.shape, dtype=like.dtype, device=device) for like in held]
                OwnedCache(buffers, list(self.forms.get(source, ()))).attach(placeholders[source])
        return placeholders
