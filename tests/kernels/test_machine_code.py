"""Ways in which a right kernel has compiled to slow code, at the sizes of a long prompt."""

import pytest
import torch

pytest.importorskip("triton")

from tensorcast import ops
from tensorcast.kernels import KERNELS
from tensorcast.kernels.launch import TARGETS, compiling_for
from tensorcast.ops.norm import Norm

TOKENS = 2048


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def compiled(op, name, *args, capability=90):
    with compiling_for(TARGETS[capability]) as binaries:
        next(kernel for kernel in KERNELS[op] if kernel.name == name).run(*args)
    return binaries[-1]


def masked_attention(dtype, capability=90):
    q, k, mask = empty(1, 32, TOKENS, 128), empty(1, 8, TOKENS, 128), empty(1, 1, TOKENS, TOKENS).to(dtype)
    args = q, k, k, mask, None, 0.1, False, 0.0, None, None, None
    return compiled(ops.attention.attention, "flash", *args, capability=capability)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16])
def test_masked_attention_does_not_wait_after_each_product(dtype):
    code = masked_attention(dtype).asm["sass"]
    assert 0 < code.count("WARPGROUP.DEPBAR") < code.count("HGMMA") / 2


@pytest.mark.parametrize(("capability", "product"), [(80, "mma.sync"), (100, "tcgen05.mma")])
def test_masked_attention_takes_the_tensor_cores_of_other_gpus(capability, product):
    binary = masked_attention(torch.bool, capability)
    assert binary.name == "attention_kernel" and product in binary.asm["ptx"]


def test_norm_and_rope_stay_in_registers():
    q, k, table, weight = empty(1, 32, TOKENS, 128), empty(1, 8, TOKENS, 128), empty(1, 1, TOKENS, 128), empty(128)
    binary = compiled(ops.rope.qk_rope, "rope", q, k, table, table, 128, False, weight, weight, "rms", 1e-6, 0.0, True)
    assert binary.metadata.shared == 0


def test_a_gate_is_rounded_outside_the_unit_of_exp2():
    weights, absent = [empty(4096, 1024), empty(4096, 1024)], [[None, None]] * 4
    args = empty(TOKENS, 1024), None, weights, *absent, "", "", *Norm(), "silu", True, None, torch.bfloat16
    binary = compiled(ops.linear.fused_linear, "dense", *args)
    assert binary.name == "dense_kernel"
    assert "MUFU.EX2" in binary.asm["sass"]
    assert "F2F.BF16" not in binary.asm["sass"]
