"""The floor of a decode step: the weights that it reads, the live KV cache, and the states that it reads and writes.

It is counted from the model and the engine's cache, and not by the cost model, so it does not depend on our passes.
"""

import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from tensorcast.checkpoints.stacks import stacks_of
from tensorcast.engine.kv_cache import KVCacheLayout

BANDWIDTH = 3.05e12  # what the best known kernels reach on an H100
ROUTED_TOKENS = 13  # of each sequence; no model has this many experts, so no other top-k is taken for a router's


def spread_routing(model: PreTrainedModel) -> None:
    """Make a token's experts depend on the token. In a deep random model all tokens would choose the same few."""
    if stacks_of(model):
        model.get_input_embeddings().weight.normal_(0, 100)


class _Routes(TorchFunctionMode):
    """Keeps the indices of each top-k among this many values."""

    def __init__(self, experts: int) -> None:
        super().__init__()
        self.experts = experts
        self.found: list[Tensor] = []

    def __torch_function__(self, func: Callable, _: object, args: Sequence = (), kwargs: dict | None = None) -> object:
        result = func(*args, **kwargs or {})
        if func in (torch.topk, Tensor.topk) and args[0].shape[-1] == self.experts:
            self.found.append(result[1])
        return result


def expert_shares(model: PreTrainedModel, batches: Sequence[int]) -> dict[int, float]:
    """Return the share of a layer's experts that a step of each batch size reads, by routing random tokens in eager."""
    stacks = stacks_of(model)
    if not stacks:
        return dict.fromkeys(batches, 1.0)
    experts = stacks[0].shape[0]
    ids = torch.randint(model.config.vocab_size, (max(batches), ROUTED_TOKENS), device=model.device)
    with _Routes(experts) as routes:
        for row in ids.split(4):  # transformers pads a scan to a whole chunk, which can take gigabytes
            model(row, use_cache=False)
    top_k = max(route.shape[-1] for route in routes.found)  # a grouped router also takes each group's best two
    found = [route.reshape(-1, ROUTED_TOKENS, top_k) for route in routes.found if route.shape[-1] == top_k]
    layers = len(found) // len(ids.split(4))
    steps = [step for layer in range(layers) for step in torch.cat(found[layer::layers]).cpu().unbind(1)]
    return {batch: statistics.mean(len(step[:batch].unique()) for step in steps) / experts for batch in batches}


def weight_bytes(model: PreTrainedModel, expert_share: float) -> float:
    """Return the bytes of the weights that a step reads. An embedding table counts only if it is the head too."""
    head = model.get_output_embeddings().weight
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)} - {id(head)}
    experts = tuple({stack.name.rpartition(".")[0] + "." for stack in stacks_of(model)})
    return sum(
        parameter.nbytes * (expert_share if name.startswith(experts) else 1)
        for name, parameter in model.named_parameters()
        if id(parameter) not in tables
    )


def cache_bytes(layout: KVCacheLayout, context: int) -> float:
    """Return the bytes of the KV cache and the states that one sequence's decode moves."""
    total = 0.0
    for spec, block_bytes in zip(layout.specs, layout.block_bytes(), strict=True):
        if spec.recurrent:
            total += 2 * block_bytes
        else:
            total += (context + 1 - spec.first_position(context)) * block_bytes / layout.block_size
    return total
