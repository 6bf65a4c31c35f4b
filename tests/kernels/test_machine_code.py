"""Guards against the ways in which a correct kernel has compiled to slow code, at the sizes of a long prompt."""

import pytest
import torch

pytest.importorskip("triton")

from tensorcast import ops
from tensorcast.kernels.gpu import example_gpu
from tensorcast.kernels.launch import compiling_for
from tensorcast.ops.attention import AttentionArgs
from tensorcast.ops.rope import QKRopeArgs
from tests.kernels.common import kernel_named, plain_linear

TOKENS = 2048


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def last_binary(op, name, args, capability=90):
    with compiling_for(example_gpu(capability)) as binaries:
        kernel_named(op, name).run(*args)
    return binaries[-1]


def masked_attention(mask_dtype, capability=90):
    q = empty(1, 32, TOKENS, 128)
    k = empty(1, 8, TOKENS, 128)
    mask = torch.empty(1, 1, TOKENS, TOKENS, dtype=mask_dtype)
    spans = torch.empty(1, 1, TOKENS, 3, dtype=torch.int32)
    args = AttentionArgs(q, k, k, mask, spans, scale=0.1, causal=False)
    return last_binary(ops.attention.attention, "flash", args.flat(), capability)


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.bfloat16])
def test_masked_attention_does_not_wait_after_each_mma(mask_dtype):
    code = masked_attention(mask_dtype).asm["sass"]
    assert 0 < code.count("WARPGROUP.DEPBAR") < code.count("HGMMA") / 2


@pytest.mark.parametrize(("capability", "instruction"), [(80, "mma.sync"), (100, "tcgen05.mma")])
def test_masked_attention_uses_the_tensor_cores_of_other_gpus(capability, instruction):
    binary = masked_attention(torch.bool, capability)
    assert binary.name == "attention_kernel" and instruction in binary.asm["ptx"]


def test_norm_and_rope_stay_in_registers():
    q = empty(1, 32, TOKENS, 128)
    k = empty(1, 8, TOKENS, 128)
    table = empty(1, 1, TOKENS, 128)
    weight = empty(128)
    args = QKRopeArgs(q, k, table, table, 128, False, weight, weight, "rms", eps=1e-6, offset=0.0, round_first=True)
    assert last_binary(ops.rope.qk_rope, "rope", args.flat()).metadata.shared == 0


def test_a_transposed_weight_is_read_in_vectors_and_stays_in_registers():
    args = plain_linear(empty(1, 6400), [empty(6400, 1600).T])
    binary = last_binary(ops.linear.fused_linear, "gemv", args)
    assert binary.name == "gemv_transposed_kernel"
    assert binary.metadata.shared <= 1024 and "LDG.E.EF.128" in binary.asm["sass"]


def test_a_gate_is_rounded_outside_the_special_function_unit():
    args = plain_linear(empty(TOKENS, 1024), [empty(4096, 1024), empty(4096, 1024)], activation="silu", gated=True)
    binary = last_binary(ops.linear.fused_linear, "dense", args)
    assert binary.name == "gemm_tma_kernel"
    assert "MUFU.EX2" in binary.asm["sass"]
    assert "F2F.BF16" not in binary.asm["sass"]
