"""The calls that `benchmarks.tune` times, at the shapes of real models."""

import copy
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from tensorcast.config.engine_defaults import BLOCK_SIZE, MAX_BATCH, MAX_PREFILLS
from tensorcast.kernels.integers import cdiv
from tensorcast.kernels.registry import FORMATS
from tensorcast.ops.arguments import OpArgs
from tensorcast.ops.attention import AttentionArgs, LatentAttentionArgs, LatentProjection, mask_spans
from tensorcast.ops.codes import FP8
from tensorcast.ops.linear import FusedLinearArgs, Linear
from tensorcast.ops.moe import ExpertWeights, Gate, MoEArgs
from tensorcast.ops.norm import EmbedSumNormArgs, Norm, NormActivationArgs
from tensorcast.ops.paged import PagedAttentionArgs, PagedLatentAttentionArgs, Pages
from tensorcast.tools.bench import recurrent_calls
from tensorcast.tools.bench.recurrent_calls import Heads, Step, moved_bytes
from tensorcast.tools.bench.samples import draw
from tensorcast.tools.verify.cases.source import quantized_input
from tensorcast.weights.quantized import QuantizedWeight, quantize_weight


class TimedCall(NamedTuple):
    args: tuple[object, ...]
    moved_bytes: int

    @classmethod
    def of(cls, args: OpArgs, moved_bytes: int) -> "TimedCall":
        return cls(args.flat(), moved_bytes)


class Layer(NamedTuple):
    widths: tuple[int, ...]
    k: int
    norm: bool = False
    gated: bool = False
    residual: bool = False


LAYERS = {  # of Qwen3
    "8B qkv": Layer((4096, 1024, 1024), 4096, norm=True),
    "8B o": Layer((4096,), 4096, residual=True),
    "8B gate+up": Layer((12288, 12288), 4096, norm=True, gated=True),
    "8B down": Layer((4096,), 12288, residual=True),
    "8B plain": Layer((24576,), 4096),
    "0.6B qkv": Layer((2048, 1024, 1024), 1024, norm=True),
    "0.6B o": Layer((1024,), 2048, residual=True),
    "0.6B gate+up": Layer((3072, 3072), 1024, norm=True, gated=True),
    "0.6B down": Layer((1024,), 3072, residual=True),
    "0.6B head": Layer((151936,), 1024, norm=True),
}


def _rms_norm(width: int) -> Norm[Tensor]:
    return Norm(draw(width), None, "rms", 1e-6, round_first=True)


def _weight(scheme: str, *shape: int) -> QuantizedWeight:
    weight = draw(*shape) * shape[-1] ** -0.5
    return quantize_weight(weight, FORMATS[scheme]) if FORMATS[scheme].weights.qdtype else QuantizedWeight(weight, None)


@functools.lru_cache(maxsize=2)
def _layer_weights(name: str, scheme: str) -> list[QuantizedWeight]:
    return [_weight(scheme, width, LAYERS[name].k) for width in LAYERS[name].widths]


def linear_call(name: str, tokens: int, scheme: str) -> TimedCall:
    layer = LAYERS[name]
    records = copy.deepcopy(_layer_weights(name, scheme))
    x, x_scale = quantized_input(draw(tokens, layer.k), FORMATS[scheme])
    formats = {"format": str(FORMATS[scheme].weights), "x_format": str(FORMATS[scheme].inputs)}
    linears = [Linear(x, x_scale, r.qweight, r.scales, r.zeros, r.global_scale, **formats) for r in records]
    args = FusedLinearArgs.from_linears(linears, torch.bfloat16)
    if layer.norm and x_scale is None:
        args = args.replace(norm=_rms_norm(layer.k))
    if layer.gated:
        args = args.replace(activation="silu", gated=True)
    if layer.residual:
        args = args.replace(residual=draw(tokens, layer.widths[0]))
    return TimedCall.of(args, sum(part.nbytes for record in records for part in record if part is not None))


def attention_call(batch: int, heads: int, tokens: int, context: int) -> TimedCall:
    keys = 2048 * cdiv(context, 2048)
    q = draw(batch, heads, tokens, 128)
    k = draw(batch, 8, keys, 128)
    v = draw(batch, 8, keys, 128)
    mask = torch.ones(tokens, keys, dtype=torch.bool, device=q.device).tril(context - tokens)[None, None]
    args = AttentionArgs(q, k, v, mask, mask_spans(mask), 128**-0.5, causal=False)
    return TimedCall.of(args, q.nbytes + 2 * k.nbytes * context // keys)


def latent_call(batch: int, heads: int, context: int) -> TimedCall:
    """Return a decode step of DeepSeek-V3's attention."""
    keys = context + 128
    q, q_rope = draw(batch, heads, 1, 192).split(128, -1)
    mask = (torch.arange(keys, device=q.device) < context)[None, None, None]
    args = LatentAttentionArgs(
        q=q,
        latent=draw(batch, 1, keys, 512),
        k_rope=draw(batch, 1, keys, 64),
        mask=mask,
        spans=mask_spans(mask),
        scale=192**-0.5,
        causal=False,
        q_rope=q_rope,
        latent_scales=None,
        rope_scales=None,
        projection=LatentProjection(draw(heads * 256, 512) * 512**-0.5),
    )
    return TimedCall.of(args, batch * context * 576 * 2)


class AttentionHeads(NamedTuple):
    heads: int
    kv_heads: int = 0  # 0 for DeepSeek-V3's latent attention
    fp8_cache: bool = False
    size: int = 128


PAGED_MODELS = {
    "Llama-8B": AttentionHeads(32, 8),
    "Qwen3-32B fp8": AttentionHeads(64, 8, fp8_cache=True),
    "Qwen3-0.6B": AttentionHeads(16, 8),
    "Gemma-4 sliding": AttentionHeads(16, 8, size=256),
    "Gemma-4 global": AttentionHeads(16, 2, size=512),
    "gpt-oss": AttentionHeads(64, 8, size=64),
    "DeepSeek": AttentionHeads(128),
    "DeepSeek tp8": AttentionHeads(16),
}


def _pages(decodes: int, prefill_tokens: int, context: int, device: torch.device) -> tuple[Pages[Tensor], int]:
    """Lay a step out as the engine does, on shuffled blocks. Return it with the number of slots in its cache.

    Each decode has `context` tokens in the cache. So has the one prefill, if there are no decodes beside it.
    """
    spans = [range(context, context + 1)] * decodes
    if prefill_tokens:
        start = 0 if decodes else context
        spans.append(range(start, start + prefill_tokens))
    counts = [cdiv(span.stop, BLOCK_SIZE) for span in spans]
    block_tables = torch.zeros((MAX_BATCH, max(counts)), dtype=torch.int32)
    for row, blocks in enumerate(torch.randperm(sum(counts)).split(counts)):
        block_tables[row, : len(blocks)] = blocks
    req_indices = torch.tensor([row for row, span in enumerate(spans) for _ in span])
    positions = torch.tensor([position for span in spans for position in span])
    prefill_ends = [len(positions)] * MAX_PREFILLS if prefill_tokens else []
    query_start_loc = torch.tensor([0, decodes, *prefill_ends])
    indices = block_tables, req_indices, torch.zeros_like(positions), positions, query_start_loc
    return Pages._make([*(index.to(device) for index in indices), BLOCK_SIZE]), sum(counts) * BLOCK_SIZE


def _kv_cache(heads: AttentionHeads, slots: int) -> tuple[Tensor, Tensor | None]:
    values = draw(1, heads.kv_heads, slots, heads.size)
    if not heads.fp8_cache:
        return values, None
    return values.to(FP8), draw(1, heads.kv_heads, slots, 1).float().sigmoid() + 0.5


def paged_call(model: str, decodes: int, prefill_tokens: int, context: int) -> TimedCall:
    heads = PAGED_MODELS[model]
    q = draw(1, decodes + prefill_tokens, heads.heads, heads.size).transpose(1, 2)
    pages, slots = _pages(decodes, prefill_tokens, context, q.device)
    k, k_scales = _kv_cache(heads, slots)
    v, v_scales = _kv_cache(heads, slots)
    args = PagedAttentionArgs(q, k, v, pages, heads.size**-0.5, k_scales=k_scales, v_scales=v_scales)
    return TimedCall.of(args, 2 * q.nbytes + k.nbytes + v.nbytes)


def paged_latent_call(model: str, decodes: int, prefill_tokens: int, context: int) -> TimedCall:
    heads = PAGED_MODELS[model].heads
    q, q_rope = draw(1, decodes + prefill_tokens, heads, 192).transpose(1, 2).split(128, -1)
    pages, slots = _pages(decodes, prefill_tokens, context, q.device)
    projection = LatentProjection(draw(heads * 256, 512) * 512**-0.5)
    latent = draw(1, 1, slots, 512)
    k_rope = draw(1, 1, slots, 64)
    args = PagedLatentAttentionArgs(q, latent, k_rope, pages, 192**-0.5, q_rope, None, None, projection)
    return TimedCall.of(args, 2 * q.nbytes + latent.nbytes + k_rope.nbytes + projection.weight.nbytes)


DELTA_RULE_MODELS = {"Qwen3.5-27B": Heads(48, 16, 128, 128), "Qwen3.5-35B": Heads(32, 16, 128, 128)}
SSD_MODELS = {"Nemotron-3-Nano": Heads(64, 8, 128, 64)}


def delta_rule_call(model: str, *step: int) -> TimedCall:
    args = recurrent_calls.delta_rule_call(draw, Step(*step), DELTA_RULE_MODELS[model])
    return TimedCall.of(args, moved_bytes(args))


def ssd_call(model: str, *step: int) -> TimedCall:
    args = recurrent_calls.ssd_call(draw, Step(*step), SSD_MODELS[model])
    return TimedCall.of(args, moved_bytes(args))


def conv_call(model: str, *step: int) -> TimedCall:
    args = recurrent_calls.conv_call(draw, Step(*step), DELTA_RULE_MODELS[model].channels, 4)
    return TimedCall.of(args, moved_bytes(args))


def rows_call(rows: int, width: int) -> TimedCall:
    return TimedCall.of(NormActivationArgs(draw(rows, width), _rms_norm(width), "gelu"), 4 * rows * width)


class Mixture(NamedTuple):
    experts: int
    top: int
    hidden: int
    intermediate: int


MIXTURES = {
    "Qwen3-30B": Mixture(128, 8, 2048, 768),
    "Gemma-4": Mixture(128, 8, 2816, 704),
    "gpt-oss-20b": Mixture(32, 4, 2880, 2880),
}


@functools.lru_cache(maxsize=4)
def _experts(scheme: str, experts: int, rows: int, k: int) -> ExpertWeights[Tensor]:
    record = _weight(scheme, experts, rows, k)
    formats = {"format": str(FORMATS[scheme].weights), "x_format": str(FORMATS[scheme].inputs)}
    return ExpertWeights(record.qweight, record.scales, record.zeros, record.global_scale, **formats)


def moe_call(model: str, tokens: int, scheme: str) -> TimedCall:
    experts, top, hidden, intermediate = MIXTURES[model]
    up = _experts(scheme, experts, 2 * intermediate, hidden)
    down = _experts(scheme, experts, hidden, intermediate)
    weights, ids = draw(tokens, experts).float().softmax(-1).topk(top)
    all_bytes = sum(part.nbytes for part in (*up.tensors, *down.tensors) if part is not None)
    args = MoEArgs(draw(tokens, hidden), ids, weights, up, down, Gate("silu"))
    return TimedCall.of(args, all_bytes * len(ids.unique()) // experts)


def embedding_call(tokens: int) -> TimedCall:
    table = draw(1280, 6144)
    ids = torch.randint(16, (tokens, 80), device=table.device)
    starts = torch.arange(80, device=table.device) * 16
    return TimedCall.of(EmbedSumNormArgs(table, ids, starts, Norm()), (1280 + tokens) * 6144 * 2)


def masked_call(tokens: int, count: int) -> TimedCall:
    x = draw(16, tokens, 7168)
    return TimedCall((x, torch.full((16,), count, device=x.device), 128, False), 16 * count * 7168 * 3)
