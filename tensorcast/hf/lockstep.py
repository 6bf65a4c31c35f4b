"""Keeps ranks in lockstep under transformers' `generate`.

Where data-parallel ranks share a layer, every rank must join its collectives in every step. A rank with no tokens runs
a dummy step. The ranks that pass the same inputs must also sample the same tokens.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tensorcast.config.parallel import ParallelConfig
from tensorcast.distributed.groups import gather_in_dp_rank
from tensorcast.distributed.step_sync import step_until_all_finish

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.utils import ModelOutput

_generating: ContextVar[object] = ContextVar("generating", default=None)  # the model of the enclosing block


def seed_alike(device: torch.device, parallel: ParallelConfig) -> None:
    """Give the ranks of a DP rank the same random state, from that of their first, unless they have it already."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    digest = hashlib.sha256(generator.get_state().numpy().tobytes()).digest()
    first, *others = gather_in_dp_rank([int.from_bytes(digest[:7])], parallel)
    if any(other != first for other in others):
        generator.manual_seed(*first)


def empty_ids(model: "PreTrainedModel", args: Sequence[object], kwargs: Mapping[str, object]) -> Tensor | None:
    """Return a call's token ids if they are empty, because transformers' models cannot run on those."""
    ids = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
    takes_ids = getattr(model, "main_input_name", None) == "input_ids"
    return ids if takes_ids and isinstance(ids, Tensor) and ids.numel() == 0 else None


def _dummy_step(model: "PreTrainedModel", generating: bool = False) -> "ModelOutput":
    """Run one token without a cache. While `generating`, run only the decoder, as the steps of `generate` do."""
    ids = torch.zeros((1, 1), dtype=torch.long, device=model.device)
    if not getattr(model.config, "is_encoder_decoder", False):
        return model.forward(ids, use_cache=False)
    if not generating:
        return model.forward(ids, decoder_input_ids=ids, use_cache=False)
    encoded = ids.new_zeros((1, 1, model.config.hidden_size), dtype=model.dtype)
    return model.forward(encoder_outputs=(encoded,), decoder_input_ids=ids, use_cache=False)


def step_without_tokens(model: "PreTrainedModel", ids: Tensor) -> "ModelOutput":
    """Run a dummy step for a call without tokens, and return empty outputs."""
    outputs = _dummy_step(model)
    tensors = {name: x for name, x in outputs.items() if isinstance(x, Tensor) and x.shape[:2] == (1, 1)}
    return type(outputs)(**{name: x.new_empty((*ids.shape, *x.shape[2:])) for name, x in tensors.items()})


def generate(model: "PreTrainedModel", *args: object, **kwargs: object) -> object:
    """Run transformers' `generate`, which may have no prompt, and wait until every data-parallel rank has finished."""
    ids = empty_ids(model, args, kwargs)
    with one_generation(model):
        return ids if ids is not None and len(ids) == 0 else type(model).generate(model, *args, **kwargs)


@contextlib.contextmanager
def one_generation(model: "PreTrainedModel") -> Iterator[None]:
    """Run dummy steps at the end of the block until all data-parallel ranks have finished.

    Only the outermost of nested blocks does so. Ranks may thus call `generate` different numbers of times inside it.
    """
    if _generating.get() is model or not hasattr(model, "_tensorcast"):
        yield
        return
    token = _generating.set(model)
    try:
        yield
    finally:
        _generating.reset(token)
    parallel = model._tensorcast.options.parallel
    if parallel.dp_ranks_share_layers:
        step_until_all_finish(lambda: _dummy_step(model, generating=True), parallel.stage_size)
