"""Tiny models with random norm weights and non-zero biases, and ways to run them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from tensorcast.config.parallel import ParallelConfig
from tensorcast.ops.quantize import quantize_rows

ROOT = Path(__file__).parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLOSE = {"rtol": 2e-4, "atol": 2e-4}  # fp32 through a few layers, summed in another order
SIZES = {
    "vocab_size": 101, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 512, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": None,
}  # fmt: skip
ALTERNATING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {},
    "qwen3": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 4},
    "phi3": {},
    "gemma2": ALTERNATING | {"attn_implementation": "eager", "attn_logit_softcapping": 2.0},
    "gemma3_text": ALTERNATING,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
GROUPED = EXPERTS | {"n_routed_experts": 8, "first_k_dense_replace": 0, "n_group": 4, "topk_group": 2}
LATENT = {"kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 24, "head_dim": 8}
MIXTURES = {
    "qwen3_moe": EXPERTS | {"num_experts": 8, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 8},
    "deepseek_v3": GROUPED | LATENT | {"q_lora_rank": 48, "num_key_value_heads": 4},
    "glm4_moe": GROUPED | {"attention_bias": True, "use_qk_norm": True},
    "gpt_oss": ALTERNATING | {"num_local_experts": 8, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
    "llama4_text": {"num_local_experts": 8, "intermediate_size_mlp": 96, "attention_chunk_size": 8},
    "qwen3_5_moe_text": EXPERTS | {
        "num_experts": 8, "shared_expert_intermediate_size": 32, "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    },
}  # fmt: skip


def randomize(model):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim < 2:
                parameter.uniform_(0.3, 1.2)
            elif parameter.numel():
                parameter.normal_(0, (parameter.shape[-1] if "experts." in name else parameter[0].numel()) ** -0.5)
        for module in model.modules():
            if getattr(module, "e_score_correction_bias", None) is not None:
                module.e_score_correction_bias.normal_(0, 0.2)
            if hasattr(module, "limit"):
                module.limit = 0.75  # so that gates are clamped
    return model.eval()


def tiny_config(family="llama", **changes):
    return transformers.AutoConfig.for_model(family, **(SIZES | (FAMILIES | MIXTURES).get(family, {}) | changes))


def tiny_model(family="llama", **changes):
    return randomize(transformers.AutoModelForCausalLM.from_config(tiny_config(family, **changes)))


def varied_model():
    """A tiny model that does not repeat one token, as those with large biases do."""
    model = tiny_model("qwen3", num_hidden_layers=1, tie_word_embeddings=False)
    model.get_input_embeddings().weight.data.normal_()
    return model


def layout(world, attention, o_proj=None, mlp=None, head=None, **more):
    parts = {
        "o_proj_tensor_parallel_size": o_proj,
        "mlp_tensor_parallel_size": mlp,
        "lmhead_tensor_parallel_size": head,
    }
    return ParallelConfig(world_size=world, tensor_parallel_size=attention, **parts, **more)


def padded_batch(device="cpu"):
    """Three prompts of 7, 4 and 1 tokens, padded on the left."""
    mask = (torch.arange(7) >= torch.tensor([[0], [3], [6]])).long()
    return (torch.randint(2, 101, (3, 7)) * mask).to(device), mask.to(device)


def greedy(model, ids, mask=None, tokens=6, **settings):
    mask = torch.ones_like(ids) if mask is None else mask
    return model.generate(ids, attention_mask=mask, max_new_tokens=tokens, do_sample=False, **settings)


def random_prompts(*lengths):
    return [torch.randint(2, 101, (length,)).tolist() for length in lengths]


def each_alone(model, prompts, tokens):
    """The new tokens that transformers' own loop gives for each prompt."""
    return [greedy(model, torch.tensor([x], device=model.device), tokens=tokens)[0, len(x) :].tolist() for x in prompts]


def through_fp8(x):
    codes, scales = quantize_rows(x, "fp8 1x0")
    return (codes.float() * scales).to(x.dtype)


def round_weights(model):
    """In place, what weight-only FP8 does to every linear but the head."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and name != "lm_head":
            module.weight.data = through_fp8(module.weight.data)
    return model


def round_together(model, fused, rounding):
    """In place, round every linear but the head. If `fused`, q, k and v are one matrix, and so are gate and up."""
    matrices = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and name != "lm_head":
            key = re.sub(r"[qkv]_proj$|(gate|up)_proj$", "", name) if fused else name
            matrices.setdefault(key, []).append(module.weight)
    for weights in matrices.values():
        parts = rounding(torch.cat([weight.data for weight in weights])).split([len(weight) for weight in weights])
        for weight, part in zip(weights, parts, strict=True):
            weight.data = part.clone()


def run_python(*args, ranks=None, check=True, **env):
    """In a fresh process that sees no GPU."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} | env
    command = [sys.executable, *(launcher if ranks else []), *args]
    done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=ROOT, timeout=900)
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-9000:]
    return done


def slow_except(values, *quick):
    """Return a test's parameters, of which `make test` runs only the quick ones."""
    assert set(quick) <= set(values)
    return [value if value in quick else pytest.param(value, marks=pytest.mark.slow) for value in values]
