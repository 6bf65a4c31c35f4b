"""Diffusion transformers from diffusers with random weights, at their real widths and cut in depth, or tiny."""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffusers
import torch
from torch import Tensor, nn

Inputs = dict[str, Any]


class Size(NamedTuple):
    heads: int
    head_size: int
    side: int  # of the grid of image tokens
    text: int  # tokens
    text_width: int
    batch: int = 1
    frames: int = 1

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    @property
    def image(self) -> int:
        return self.frames * self.side**2

    @property
    def attention(self) -> dict[str, int]:
        return {"num_attention_heads": self.heads, "attention_head_dim": self.head_size}

    @property
    def rope_axes(self) -> tuple[int, int, int]:
        """Return how many of a head's channels turn with the frame, the row and the column."""
        return self.head_size // 8, self.head_size * 7 // 16, self.head_size * 7 // 16

    def conditions(self) -> Inputs:
        text = torch.randn(self.batch, self.text, self.text_width)
        return {"encoder_hidden_states": text, "timestep": torch.linspace(0.25, 0.75, self.batch)}

    def text_mask(self) -> Tensor:
        return (torch.arange(self.text) < self.text * 3 // 4).repeat(self.batch, 1)


def _flux(size: Size) -> tuple[nn.Module, Inputs]:
    model = diffusers.FluxTransformer2DModel(
        num_layers=2,
        num_single_layers=4,
        joint_attention_dim=size.text_width,
        axes_dims_rope=size.rope_axes,
        **size.attention,
    )
    side = torch.arange(size.side)
    return model, {
        "hidden_states": torch.randn(size.batch, size.image, 64),
        "pooled_projections": torch.randn(size.batch, 768),
        "img_ids": torch.cartesian_prod(side[:1], side, side).float(),
        "txt_ids": torch.zeros(size.text, 3),
    }


def _wan(size: Size) -> tuple[nn.Module, Inputs]:
    model = diffusers.WanTransformer3DModel(
        num_layers=4, text_dim=size.text_width, ffn_dim=size.width * 35 // 96 * 16, **size.attention
    )
    return model, {"hidden_states": torch.randn(size.batch, 16, size.frames, 2 * size.side, 2 * size.side)}


def _qwen_image(size: Size) -> tuple[nn.Module, Inputs]:
    model = diffusers.QwenImageTransformer2DModel(
        num_layers=4, joint_attention_dim=size.text_width, axes_dims_rope=size.rope_axes, **size.attention
    )
    shapes = [[(1, size.side, size.side)]] * size.batch
    return model, {"hidden_states": torch.randn(size.batch, size.image, 64), "img_shapes": shapes}


def _sd3(size: Size) -> tuple[nn.Module, Inputs]:
    model = diffusers.SD3Transformer2DModel(
        num_layers=4,
        sample_size=2 * size.side,
        pos_embed_max_size=size.side,
        joint_attention_dim=size.text_width,
        caption_projection_dim=size.width,
        qk_norm="rms_norm",
        **size.attention,
    )
    latents = torch.randn(size.batch, 16, 2 * size.side, 2 * size.side)
    return model, {"hidden_states": latents, "pooled_projections": torch.randn(size.batch, 2048)}


def _pixart(size: Size) -> tuple[nn.Module, Inputs]:
    model = diffusers.PixArtTransformer2DModel(
        num_layers=4,
        sample_size=2 * size.side,
        cross_attention_dim=size.width,
        caption_channels=size.text_width,
        use_additional_conditions=False,
        **size.attention,
    )
    latents = torch.randn(size.batch, 4, 2 * size.side, 2 * size.side)
    return model, {"hidden_states": latents, "encoder_attention_mask": size.text_mask()}


def _hunyuan_video(size: Size) -> tuple[nn.Module, Inputs]:
    model = diffusers.HunyuanVideoTransformer3DModel(
        num_layers=2,
        num_single_layers=2,
        num_refiner_layers=1,
        text_embed_dim=size.text_width,
        rope_axes_dim=size.rope_axes,
        **size.attention,
    )
    return model, {
        "hidden_states": torch.randn(size.batch, 16, size.frames, 2 * size.side, 2 * size.side),
        "encoder_attention_mask": size.text_mask(),
        "pooled_projections": torch.randn(size.batch, 768),
        "guidance": torch.ones(size.batch),
    }


def _cogvideox(size: Size) -> tuple[nn.Module, Inputs]:
    model = diffusers.CogVideoXTransformer3DModel(
        num_layers=4, text_embed_dim=size.text_width, use_rotary_positional_embeddings=True, **size.attention
    )
    angles = torch.randn(size.image, size.head_size // 2).repeat_interleave(2, -1)
    latents = torch.randn(size.batch, size.frames, 16, 2 * size.side, 2 * size.side)
    return model, {"hidden_states": latents, "image_rotary_emb": (angles.cos(), angles.sin())}


class Family(NamedTuple):
    build: Callable[[Size], tuple[nn.Module, Inputs]]
    size: Size


FAMILIES = {
    "flux": Family(_flux, Size(24, 128, 64, 512, 4096)),
    "wan": Family(_wan, Size(12, 128, 32, 512, 4096, frames=8)),
    "qwen-image": Family(_qwen_image, Size(24, 128, 64, 256, 3584)),
    "sd3": Family(_sd3, Size(38, 64, 64, 333, 4096, batch=2)),
    "pixart": Family(_pixart, Size(16, 72, 64, 300, 4096, batch=2)),
    "hunyuan-video": Family(_hunyuan_video, Size(24, 128, 32, 256, 4096, frames=4)),
    "cogvideox": Family(_cogvideox, Size(48, 64, 32, 226, 4096, frames=4)),
}
TINY = Size(heads=2, head_size=32, side=3, text=5, text_width=48, batch=2)
KEPT_IN_FP32 = ("img_ids", "txt_ids")  # positions, which 16 bits would round


def build(name: str, tiny: bool = False) -> tuple[nn.Module, Inputs]:
    """Return a family's fp32 model and the arguments of one step, on the default device. Norms get random weights."""
    torch.manual_seed(0)
    family = FAMILIES[name]
    size = TINY if tiny else family.size
    model, inputs = family.build(size)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval().requires_grad_(False), inputs | size.conditions() | {"return_dict": False}


def cast(model: nn.Module, inputs: Inputs, dtype: torch.dtype) -> Inputs:
    """Cast a model's weights in place, and return its inputs in that dtype. RoPE's tables stay as they are."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    floats = [name for name, x in inputs.items() if isinstance(x, Tensor) and x.is_floating_point()]
    return inputs | {name: inputs[name].to(dtype) for name in floats if name not in KEPT_IN_FP32}
