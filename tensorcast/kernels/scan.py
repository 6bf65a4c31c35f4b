"""Launches the gated delta rule and Mamba 2's scan, which share their kernels.

Mamba 2's scan is the delta rule without the correction by what the state already holds. Its c, b and x are the queries,
keys and values, and its time step takes the place of beta.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tensorcast.config.engine_defaults import PREFILL_CHUNK
from tensorcast.config.kernel_choice import choose_scan
from tensorcast.kernels import launch_settings
from tensorcast.kernels.gpu import gpu_of
from tensorcast.kernels.integers import cdiv
from tensorcast.kernels.launch import allocate, contiguous, last_contiguous, launch
from tensorcast.kernels.registry import builtin_kernel
from tensorcast.kernels.sequences import SequenceGroup, batch_of, step_of
from tensorcast.kernels.triton.scan_chunks import FACTORS, chunk_matrices_kernel, chunk_scan_kernel
from tensorcast.kernels.triton.scan_step import scan_step_kernel
from tensorcast.ops.recurrent import Decay
from tensorcast.ops.recurrent_delta import DeltaRuleArgs, PagedDeltaRuleArgs, gated_delta_rule, paged_gated_delta_rule
from tensorcast.ops.recurrent_ssd import PagedSSDArgs, SSDArgs, paged_ssd_scan, ssd_scan

DeltaArgs = DeltaRuleArgs[Tensor] | PagedDeltaRuleArgs[Tensor]
MambaArgs = SSDArgs[Tensor] | PagedSSDArgs[Tensor]


class Scan(NamedTuple):
    """The inputs of either scan, with the batch and the tokens in one axis."""

    q: Tensor  # [tokens, key heads, K]
    k: Tensor
    v: Tensor  # [tokens, heads, V]
    decay: Decay[Tensor]
    scale: float = 1.0
    normalize: bool = False
    beta: Tensor | None = None
    beta_sigmoid: bool = False
    beta_scale: float = 1.0
    skip: Tensor | None = None
    dt_min: float | None = None
    dt_max: float | None = None
    clamped: Tensor | None = None

    @property
    def sizes(self) -> dict[str, int]:
        heads = self.v.shape[1]
        return {"HEADS": heads, "GROUP": heads // self.k.shape[1], "K": self.k.shape[2]}

    @property
    def flags(self) -> dict[str, bool]:
        return {
            "NORMALIZE": self.normalize,
            "SOFTPLUS": self.decay.softplus,
            "A_IS_LOG": self.decay.a_is_log,
            "BETA_SIGMOID": self.beta_sigmoid,
        }

    def gates(self) -> tuple[object, ...]:
        """Return the skip connection's weights, and then the kernel's arguments that make its `Gates`."""
        dt = self.decay.dt.flatten(0, 1)
        vectors = contiguous(self.decay.a), contiguous(self.decay.dt_bias)
        strides = *dt.stride(), *((0, 0) if self.beta is None else self.beta.stride())
        limits = (None if limit is None else float(limit) for limit in (self.dt_min, self.dt_max))
        tensors = contiguous(self.skip), dt, *vectors, self.beta, contiguous(self.clamped)
        return *tensors, *strides, float(self.beta_scale), *limits


class States(NamedTuple):
    """Views [slots, heads, V, K], with any strides. In an engine step they are one tensor."""

    initial: Tensor | None
    final: Tensor

    @property
    def strides(self) -> tuple[int, ...]:
        return *((0, 0, 0, 0) if self.initial is None else self.initial.stride()), *self.final.stride()


def _heads(x: Tensor) -> Tensor:
    return last_contiguous(x.flatten(0, 1))


def _head_strides(*operands: Tensor) -> list[int]:
    return [stride for x in operands for stride in x.stride()[:2]]


def _delta_rule_inputs(args: DeltaArgs) -> Scan:
    inputs = args.inputs
    return Scan(
        _heads(inputs.q),
        _heads(inputs.k),
        _heads(inputs.v),
        args.decay,
        scale=float(inputs.scale),
        normalize=inputs.normalize_qk,
        beta=inputs.beta.flatten(0, 1),
        beta_sigmoid=inputs.beta_sigmoid,
        beta_scale=inputs.beta_scale,
    )


def _mamba_inputs(args: MambaArgs, clamped: Tensor | None = None) -> Scan:
    inputs = args.inputs
    q, k, v = _heads(inputs.c), _heads(inputs.b), _heads(inputs.x)
    return Scan(q, k, v, args.decay, skip=inputs.skip, dt_min=inputs.dt_min, dt_max=inputs.dt_max, clamped=clamped)


def _grid(group: SequenceGroup, programs: int, wanted: int) -> tuple[int]:
    """Return the grid for sequences that each have this many programs.

    Where the device counts the sequences, most of those that there could be are absent. The grid then has only about
    `wanted` programs, which take the sequences in turn, because programs that find nothing still wait for an SM.
    """
    sequences = min(group.sequences, cdiv(wanted, programs)) if group.is_counted_on_device else group.sequences
    return (sequences * programs,)


def _step(scan: Scan, states: States, out: Tensor, group: SequenceGroup) -> None:
    gpu = gpu_of(out)
    _, heads, value_size = scan.v.shape
    sequences = 1 if group.kind == "prefills" else group.sequences
    setting = launch_settings.scan_step(
        sequences * heads, scan.k.shape[2], value_size, states.final.stride(3) == 1, gpu
    )
    wanted = gpu.architecture.limits.scan_step_programs_per_sm * gpu.sms
    launch(
        scan_step_kernel,
        _grid(group, heads * cdiv(value_size, setting.block_v), wanted),
        scan.q,
        scan.k,
        scan.v,
        out,
        *states,
        *scan.gates(),
        *group.arguments,
        *_head_strides(scan.q, scan.k, scan.v),
        *states.strides,
        scan.scale,
        V=value_size,
        BLOCK_V=setting.block_v,
        num_warps=setting.warps,
        num_stages=1,
        **scan.sizes,
        **scan.flags,
        **group.constants,
    )


def _chunks(scan: Scan, states: States, out: Tensor, group: SequenceGroup) -> None:
    gpu = gpu_of(out)
    _, heads, value_size = scan.v.shape
    # A step usually has one long prefill. The short ones share its settings, and so compile no other kernel.
    sequences, length = (1, PREFILL_CHUNK) if group.kind == "prefills" else (group.sequences, group.tokens)
    setting = launch_settings.chunk_scan(sequences * heads, scan.k.shape[2], value_size, length, gpu)
    chunks = group.chunks(setting.chunk)
    scores = allocate(out, (chunks, heads, setting.chunk, setting.chunk))
    inverses = None if scan.beta is None else allocate(out, scores.shape)
    factors = allocate(out, (chunks, heads, FACTORS.value, setting.chunk), torch.float32)

    tiles = sequences * heads * cdiv(group.tokens, setting.chunk)
    matrices = launch_settings.chunk_matrices(setting.chunk, tiles, scan.sizes["GROUP"], gpu)
    launch(
        chunk_matrices_kernel,
        (chunks * heads // matrices.heads,),
        scan.q,
        scan.k,
        scores,
        inverses,
        factors,
        *scan.gates(),
        *group.arguments,
        *_head_strides(scan.q, scan.k),
        scan.scale,
        CHUNK=setting.chunk,
        BLOCK_H=matrices.heads,
        num_warps=matrices.warps,
        **scan.sizes,
        **scan.flags,
        **group.constants,
    )
    wanted = gpu.architecture.limits.chunk_scan_programs_per_sm * gpu.sms
    launch(
        chunk_scan_kernel,
        _grid(group, heads * cdiv(value_size, setting.block_v), wanted),
        scan.q,
        scan.k,
        scan.v,
        out,
        *states,
        scores,
        inverses,
        factors,
        *group.arguments,
        *_head_strides(scan.q, scan.k, scan.v),
        *states.strides,
        V=value_size,
        CHUNK=setting.chunk,
        BLOCK_V=setting.block_v,
        STAGES=setting.stages,
        num_warps=setting.warps,
        **scan.sizes,
        **group.constants,
    )


def _run(scan: Scan, states: States, like: Tensor, groups: Sequence[SequenceGroup]) -> Tensor:
    out = allocate(like, like.shape)
    is_16_bit = scan.q.dtype == scan.k.dtype == scan.v.dtype != torch.float32
    for group in groups:
        is_chunked = choose_scan(group.tokens, is_16_bit, group.kind == "prefills") == "chunks"
        (_chunks if is_chunked and group.kind != "runs" else _step)(scan, states, out, group)
    return out


@builtin_kernel(gated_delta_rule, "scan")
def delta_rule(args: DeltaRuleArgs[Tensor]) -> tuple[Tensor, Tensor]:
    v = args.inputs.v
    batch, _, heads, value_size = v.shape
    final = allocate(v, (batch, heads, args.inputs.k.shape[-1], value_size), torch.float32)
    states = States(None if args.initial is None else args.initial.mT, final.mT)
    return _run(_delta_rule_inputs(args), states, v, batch_of(v)), final


@builtin_kernel(paged_gated_delta_rule, "scan")
def paged_delta_rule(args: PagedDeltaRuleArgs[Tensor]) -> Tensor:
    v = args.inputs.v
    state = args.state.mT
    return _run(_delta_rule_inputs(args), States(state, state), v, step_of(v, args.sequences, len(state)))


@builtin_kernel(ssd_scan, "scan")
def mamba(args: SSDArgs[Tensor]) -> tuple[Tensor, Tensor]:
    x = args.inputs.x
    batch, _, heads, head_size = x.shape
    final = allocate(x, (batch, heads, head_size, args.inputs.b.shape[-1]), torch.float32)
    return _run(_mamba_inputs(args), States(args.initial, final), x, batch_of(x)), final


@builtin_kernel(paged_ssd_scan, "scan")
def paged_mamba(args: PagedSSDArgs[Tensor]) -> Tensor:
    x = args.inputs.x
    state = args.state
    return _run(_mamba_inputs(args, args.clamped), States(state, state), x, step_of(x, args.sequences, len(state)))
