"""Reads a model's LongRoPE, which has one set of frequencies for short texts and another for long ones.

transformers chooses by the longest text in a call. The engine chooses for each token, so it computes the tables itself,
by a formula that is first checked against the model's own module.
"""

import inspect
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

LONG_ROPE = "longrope"
SWITCH_FIELD = "original_max_position_embeddings"
SAMPLE_POSITIONS = 0, 1, 2, 7
SAMPLE_TOLERANCE = 1e-5


class UnknownLongRope(Exception):
    """Says how a model's LongRoPE differs from what `LongRope` can describe."""


class Rotation(NamedTuple):
    frequencies: tuple[float, ...]  # one for each column of the tables
    scale: float  # of the cosines and the sines


class LongRope(NamedTuple):
    """A text of more than `switch` tokens is long.

    A long prompt is rotated as long throughout. When a short one grows past the switch, a model that `recomputes` drops
    its cache and starts again as long. In any other model, the earlier keys stay as they are.
    """

    switch: int
    recomputes: bool
    short: Rotation
    long: Rotation

    def tables(self, positions: Tensor, is_long: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosines and the sines [..., columns] in fp32, for positions and flags of one shape."""
        is_long = is_long[..., None]
        short = torch.tensor(self.short.frequencies, dtype=torch.float32, device=positions.device)
        long = torch.tensor(self.long.frequencies, dtype=torch.float32, device=positions.device)
        angles = positions[..., None].float() * torch.where(is_long, long, short)
        cos, sin = angles.cos(), angles.sin()
        return (
            torch.where(is_long, cos * self.long.scale, cos * self.short.scale),
            torch.where(is_long, sin * self.long.scale, sin * self.short.scale),
        )


def long_rope_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if getattr(module, "rope_type", None) == LONG_ROPE]


def _read_rotation(module_class: type[nn.Module], config: PreTrainedConfig, switch: int, length: int) -> Rotation:
    """Find the rotation that a new module applies to a text of this length. It may have a scale of its own."""
    positions = torch.tensor([[*(position for position in SAMPLE_POSITIONS if position < length), length - 1]])
    cos, sin = module_class(config)(torch.zeros(1, dtype=torch.float32), positions)
    scale = float(cos[0, 0, 0])
    for seq_len in switch, switch + 1:
        pairs, _ = ROPE_INIT_FUNCTIONS[LONG_ROPE](config, seq_len=seq_len)
        frequencies = pairs.repeat(cos.shape[-1] // len(pairs))
        angles = positions[..., None].float() * frequencies
        expected = torch.stack([angles.cos(), angles.sin()]) * scale
        if torch.allclose(torch.stack([cos, sin]), expected, rtol=0, atol=SAMPLE_TOLERANCE):
            return Rotation(tuple(frequencies.tolist()), scale)
    raise UnknownLongRope("its tables follow another formula")


def _recomputes(model: PreTrainedModel, switch: int) -> bool:
    """Tell whether a model's `generate` drops its cache at the switch, as it does if its code names the switch."""
    steps = [vars(base).get("prepare_inputs_for_generation") for base in type(model).__mro__]
    names = {name for step in steps if step is not None for name in inspect.unwrap(step).__code__.co_names}
    if SWITCH_FIELD not in names or not hasattr(model.config, SWITCH_FIELD):
        return False
    if getattr(model.config, SWITCH_FIELD) != switch:
        raise UnknownLongRope(f"its config has two values of {SWITCH_FIELD}")
    return True


def find_long_rope(model: PreTrainedModel) -> LongRope:
    """Describe the LongRoPE of a model whose config asks for one, or raise `UnknownLongRope`."""
    config = model.config.get_text_config(decoder=True)
    classes = {type(module) for module in long_rope_modules(model)}
    if len(classes) != 1:
        raise UnknownLongRope("no single kind of module computes it")
    (module_class,) = classes
    try:
        switch = int(config.rope_parameters[SWITCH_FIELD])
        with torch.no_grad(), torch.device("cpu"):
            short, long = (_read_rotation(module_class, config, switch, length) for length in (switch, switch + 1))
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:  # from the model's own code
        raise UnknownLongRope(f"its module cannot be sampled: {error!r}") from error
    return LongRope(switch, _recomputes(model, switch), short, long)
