"""Tiny models with recurrent layers, whose states decay slowly enough for a wrong state to change their tokens."""

import transformers

from tests.helpers import EXPERTS, SIZES, randomize

DELTA = {
    "linear_key_head_dim": 16, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "layer_types": ["linear_attention", "full_attention"],
}  # fmt: skip
SHARED_EXPERT = EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 32}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 8, "mamba_chunk_size": 8}
CONV = {"layer_types": ["conv", "full_attention"]}
HYBRIDS = {
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | SHARED_EXPERT,
    "qwen3_next": DELTA | SHARED_EXPERT,
    "olmo_hybrid": DELTA,
    "nemotron_h": EXPERTS | {
        "hybrid_override_pattern": "M*E-", "num_hidden_layers": 4, "mamba_num_heads": 8, "mamba_head_dim": 16,
        "n_groups": 2, "ssm_state_size": 8, "chunk_size": 8, "n_routed_experts": 8,
        "moe_shared_expert_intermediate_size": 48,
    },
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"], "num_local_experts": 4},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128},
    "zamba2": {
        "layers_block_type": ["mamba", "hybrid"], "n_mamba_heads": 8, "mamba_d_state": 8, "chunk_size": 8,
        "num_key_value_heads": 4, "head_dim": 32,
    },
    "lfm2": CONV,
    "lfm2_moe": CONV | EXPERTS | {"num_experts": 8, "num_dense_layers": 1},
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 8},
}  # fmt: skip


def hybrid_config(family="qwen3_5_text", **changes):
    return transformers.AutoConfig.for_model(family, **(SIZES | HYBRIDS[family] | changes))


def hybrid_model(family="qwen3_5_text", **changes):
    config = hybrid_config(family, tie_word_embeddings=family == "zamba2", **changes)
    model = randomize(transformers.AutoModelForCausalLM.from_config(config))
    model.get_input_embeddings().weight.data.normal_()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.uniform_(-4, 0)
    return model
