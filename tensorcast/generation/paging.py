"""Runs an unmodified transformers model on one row of many sequences' tokens, over a paged cache."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from transformers import Cache

from tensorcast import _torch
from tensorcast.errors import first_line
from tensorcast.generation.custom_code import custom_traced_file
from tensorcast.generation.layers import kinds_of
from tensorcast.generation.pageable import Unpageable, check_graph
from tensorcast.generation.sampling import send
from tensorcast.generation.scheduler import SCRATCH
from tensorcast.generation.steps import Step
from tensorcast.models.caches import cache_keyword, one_token
from tensorcast.models.prepared import Prepared
from tensorcast.ops.paged import paged_mask
from tensorcast.weights.owned import OwnedCache, hollow

EXTRA_OUTPUTS = "output_attentions", "output_hidden_states", "output_router_logits"  # a config may turn them on


@dataclass
class Pool:
    """The cache of all layers. A layer's keys and values are stand-ins, behind which a rank holds its own part."""

    layers: list[list[Tensor]]
    blocks: list[int]  # for each reach, besides the scratch block


@dataclass
class Seating:
    tables: list[Tensor]  # for each reach, [seats, blocks of the longest text]
    last: Tensor  # each seat's newest token


class _PagedCache(Cache):
    def __init__(self, pools: list[list[Tensor]], slots: list[Tensor], positions: Tensor) -> None:
        self.layers: list[Any] = []
        self.pools, self.slots, self.positions = pools, slots, positions

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        key_pool, value_pool = self.pools[layer_idx]
        key_pool.index_copy_(2, self.slots[layer_idx], keys)
        value_pool.index_copy_(2, self.slots[layer_idx], values)
        return key_pool, value_pool

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """What a model must add to 0, 1, 2... to find its tokens' positions."""
        return self.positions - torch.arange(len(self.positions), device=self.positions.device)


class PagedModel:
    """Holds the compiled step, and between calls the last pool, whose addresses the CUDA graphs know."""

    def __init__(self, prepared: Prepared, block: int) -> None:
        model: Any = prepared.model
        self.prepared, self.block, self.device, self.dtype = prepared, block, model.device, model.dtype
        kinds, reaches = kinds_of(model)
        self.kinds, self.reaches = list(reaches), list(reaches.values())
        self.reach_of = [self.kinds.index(kind) for kind in kinds]  # by layer
        configs = model.config, model.config.get_text_config()
        self.mask_type = self.dtype if configs[-1]._attn_implementation == "eager" else torch.bool
        self.unwanted = {name: False for name in EXTRA_OUTPUTS if any(getattr(part, name, False) for part in configs)}
        self.cache_keyword = cache_keyword(model)
        self.picks_logits = "logits_to_keep" in inspect.signature(prepared.__wrapped__).parameters
        self.pool: Pool | None = None
        self.seating: Seating | None = None
        self.block_bytes: list[int] = []  # for each reach, on this rank; known after a first step
        self.compiled = _torch.compile_afresh(self._forward, self._backend, fullgraph=True)
        self._reach_by_input: dict[int, int] = {}

    def new_pool(self, blocks: Sequence[int]) -> Pool:
        """Its memory is taken by the first step that uses it."""
        like, layers = torch.empty(0, dtype=self.dtype, device=self.device), []
        for pair, reach in zip(one_token(self.prepared.model), self.reach_of, strict=True):
            shapes = [(1, x.shape[1], (blocks[reach] + 1) * self.block, x.shape[3]) for x in pair]
            layers.append([OwnedCache().attach(hollow(shape, like, torch.nan)) for shape in shapes])
            for stand_in in layers[-1]:
                _torch.make_dynamic(stand_in, [2])
        return Pool(layers, list(blocks))

    def new_seating(self, seats: int, width: int) -> Seating:
        """No size is 1, for which Dynamo would compile anew."""
        with torch.inference_mode(False):
            shape = max(seats, 2), max(width, 2)
            tables = [torch.full(shape, SCRATCH, dtype=torch.int32, device=self.device) for _ in self.reaches]
            last = torch.zeros(shape[0], dtype=torch.long, device=self.device)
        for tensor in (*tables, last):
            _torch.make_dynamic(tensor, range(tensor.ndim))
        return Seating(tables, last)

    def bytes_of(self, pool: Pool) -> list[int]:
        """For each reach."""
        found = [0] * len(self.reaches)
        for pair, reach in zip(pool.layers, self.reach_of, strict=True):
            found[reach] += sum(x.nbytes for owned in map(OwnedCache.of, pair) if owned for x in owned.buffers)
        return found

    def _forward(
        self, forward: Callable[..., Any], pools: list[list[Tensor]], tables: list[Tensor], last: Tensor, rows: Tensor,
        starts: Tensor, picks: Tensor,
    ) -> Tensor:  # fmt: skip
        ids, positions, seats, real = rows[0], rows[1], rows[2], rows[3]
        masks, slots = {}, []
        for number, (kind, reach, table) in enumerate(zip(self.kinds, self.reaches, tables, strict=True)):
            blocks, size = rows[4 + number], pools[self.reach_of.index(number)][0].shape[2]
            table.index_put_((seats, positions // self.block), blocks.int())
            slots.append(torch.where(real > 0, blocks, SCRATCH) * self.block + positions % self.block)
            pages = table, seats, reach.first(positions), positions, starts, self.block
            masks[kind] = paged_mask(*pages, size, self.mask_type)
        alone = rows.shape[1] == 1
        logits = forward(
            input_ids=torch.where(ids < 0, last[seats], ids)[None],
            position_ids=positions[None],
            attention_mask=masks if len(masks) > 1 else masks[self.kinds[0]],
            use_cache=True,
            return_dict=True,
            **self.unwanted,
            **{self.cache_keyword: _PagedCache(pools, [slots[reach] for reach in self.reach_of], positions)},
            **({"logits_to_keep": picks} if self.picks_logits and not alone else {}),
        ).logits[0]
        return logits if self.picks_logits or alone else logits[picks]

    def _backend(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        custom_file = custom_traced_file(module)
        if custom_file:
            raise Unpageable(f"it runs code from {custom_file}, which is not transformers' own", alone=True)
        compiled, reports = self.prepared.backend(module, inputs), self.prepared.backend.reports
        try:
            check_graph(reports[-1], [self._reach_by_input.get(id(x)) for x in inputs])
        except Unpageable:
            reports.pop()  # it never runs
            raise
        return compiled

    def __call__(self, step: Step, pool: Pool, seating: Seating) -> Tensor:
        """The logits of the step's picks."""
        sent = [send(values, torch.long, self.device) for values in (step.rows, step.starts, step.picks)]
        for tensor in sent if len(step.rows[0]) > 1 else ():
            _torch.make_dynamic(tensor, [tensor.ndim - 1])
        by_layer = zip(pool.layers, self.reach_of, strict=True)
        self._reach_by_input = {id(x): reach for pair, reach in by_layer for x in pair}
        self._reach_by_input |= {id(table): reach for reach, table in enumerate(seating.tables)}
        arguments = self.prepared.__wrapped__, pool.layers, seating.tables, seating.last, *sent
        try:
            return self.prepared.run(self.compiled, arguments, {})
        except _torch.Untraceable as error:
            raised = re.search("raised exception (.{1,200})", str(error))
            refusal = raised and f"its code does not take several sequences in one row (it raises {raised[1]})"
            raise Unpageable(refusal or f"a step is not one graph ({first_line(error)})") from error
