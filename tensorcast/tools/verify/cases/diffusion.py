"""Test inputs for the ops of diffusion transformers."""

from collections.abc import Iterator

from torch import Tensor

from tensorcast.config.formats import parse_format
from tensorcast.ops import concat, modulation
from tensorcast.ops.concat import ActivationQuantizeArgs, HeadSteps, JointHeadsArgs
from tensorcast.ops.modulation import GatedAddArgs, ModulatedNormArgs
from tensorcast.ops.norm import Norm
from tensorcast.ops.quantize import Quantizer
from tensorcast.tools.verify.cases.rows import QUANTIZATIONS
from tensorcast.tools.verify.cases.source import Source, cases_for


@cases_for(modulation.gated_add)
def _gated_add(draw: Source) -> Iterator[GatedAddArgs[Tensor]]:
    yield GatedAddArgs(draw(2, 19, 320), draw(2, 24, 320)[:, 5:], draw(2, 1, 960)[..., 320:640])
    yield GatedAddArgs(draw(5, 70), draw(5, 140)[:, ::2], draw(70).float())
    yield GatedAddArgs(draw(2, 3, 5, 64), draw(2, 3, 5, 64), draw(2, 3, 1, 64))
    yield GatedAddArgs(draw(2, 0, 64), draw(2, 0, 64), draw(2, 1, 64))


@cases_for(modulation.modulated_norm)
def _modulated_norm(draw: Source) -> Iterator[ModulatedNormArgs[Tensor]]:
    none: Quantizer[Tensor] = Quantizer("")
    plain: Norm[Tensor] = Norm(None, None, "layer", 1e-6)
    gate, scale, shift = draw(2, 1, 3 * 384).chunk(3, -1)
    sliced = draw(2, 24, 384)[:, 5:] + 1
    gated = ModulatedNormArgs(sliced, draw(2, 19, 384), gate, plain, scale, 1.0, shift, none)
    yield gated
    yield gated.replace(branch=None, gate=None, norm=draw.norm(384, "layer"))
    yield gated.replace(gate=gate.float(), scale=draw(2, 19, 384).float(), shift=None, norm=draw.norm(384, "gemma"))
    yield gated.replace(scale=None, shift=None)
    yield ModulatedNormArgs(draw(3, 70), draw(3, 70), None, draw.norm(70, "llama"), draw(70), 0.0, draw(3, 70), none)
    for quantization in QUANTIZATIONS[::3]:
        yield gated.replace(quantizer=quantization.quantizer(draw))


def _head_steps(draw: Source, norm: Norm[Tensor], *table: int) -> HeadSteps[Tensor]:
    """Draw other weights for a norm, and RoPE tables in fp32 if they have a shape."""
    weight, bias = (None if vector is None else draw(*vector.shape) for vector in (norm.weight, norm.bias))
    if not table:
        return HeadSteps(weight, bias)
    angles = draw(*table).float()
    return HeadSteps(weight, bias, angles.cos(), angles.sin())


@cases_for(concat.joint_heads)
def _joint_heads(draw: Source) -> Iterator[JointHeadsArgs[Tensor]]:
    cases = (128, 128, "llama", True), (72, 48, "layer", False), (64, 64, "gemma", False), (40, 24, "none", True)
    for size, rotary, style, interleaved in cases:
        norm = draw.norm(size, style)
        text = draw(2, 5, 9, size)[:, :, 3:6]
        image = draw(2, 3, 11, size).transpose(1, 2)
        settings = norm.kind, norm.eps, norm.offset, norm.round_first, interleaved
        rotated = _head_steps(draw, norm, 1, 11, 1, rotary)
        yield JointHeadsArgs(text, _head_steps(draw, norm), image, rotated, *settings)
        yield JointHeadsArgs(text, _head_steps(draw, norm, 2, 5, 3, rotary), None, HeadSteps(), *settings)


@cases_for(concat.activation_quantize)
def _activation_quantize(draw: Source) -> Iterator[ActivationQuantizeArgs[Tensor]]:
    symmetric = [quantization for quantization in QUANTIZATIONS if not parse_format(quantization.format).zeros]
    for index, quantization in enumerate(symmetric):
        quantizer = quantization.quantizer(draw)
        if index % 3 == 2:
            yield ActivationQuantizeArgs(draw(19, 400)[:, :320], "silu", None, "none", quantizer)
        else:
            yield ActivationQuantizeArgs(draw(2, 9, 384), "none", draw(2, 9, 700), "gelu_tanh", quantizer)
