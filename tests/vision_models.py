"""Tiny vision-language models, and prompts for them as their processors would make them."""

import copy

import torch
import transformers

from tests.helpers import SIZES, randomize

IMAGE, START, END = 100, 99, 98  # token ids
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
QWEN_TOWER = {
    "depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 2, "out_hidden_size": 64,
    "num_position_embeddings": 16,
}  # fmt: skip
QWEN_IDS = {"image_token_id": IMAGE, "video_token_id": 97, "vision_start_token_id": START, "vision_end_token_id": END}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
FOUR_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2, 2]}
CONFIGS = {
    "qwen3_vl": QWEN_IDS | {
        "text_config": SIZES | {"rope_parameters": MROPE, "num_hidden_layers": 5},
        "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]},
    },
    "qwen3_5": QWEN_IDS | {
        "text_config": SIZES | {
            "rope_parameters": MROPE | {"partial_rotary_factor": 1.0}, "linear_key_head_dim": 16,
            "layer_types": ["linear_attention", "full_attention"], "linear_value_head_dim": 16,
            "linear_num_key_heads": 2, "linear_num_value_heads": 4,
        },
        "vision_config": QWEN_TOWER,
    },
    "gemma3": {
        "image_token_index": IMAGE, "mm_tokens_per_image": 4,
        "text_config": SIZES | SLIDING | {"vocab_size": IMAGE},  # the image token lies past it
        "vision_config": TOWER | {"image_size": 8},
    },
    "gemma4": {
        "image_token_id": IMAGE,
        "text_config": SIZES | SLIDING | {
            "use_bidirectional_attention": "vision", "global_head_dim": 32, "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": 101,
        },
        "vision_config": TOWER | {
            "num_key_value_heads": 2, "head_dim": 16, "pooling_kernel_size": 2, "position_embedding_size": 16,
        },
    },
    "llava": {
        "image_token_index": IMAGE, "text_config": SIZES | {"model_type": "llama"},
        "vision_config": TOWER | {"model_type": "clip_vision_model", "image_size": 4}, "vision_feature_layer": -1,
    },
    "paligemma": {
        "image_token_index": IMAGE, "projection_dim": 64, "text_config": SIZES | {"model_type": "gemma"},
        "vision_config": TOWER | {"model_type": "siglip_vision_model", "image_size": 4, "vision_use_head": False},
    },
    "ovis2": {
        "image_token_id": IMAGE, "visual_indicator_token_ids": [START, END], "vocab_size": 101, "hidden_size": 64,
        "text_config": SIZES,
        "vision_config": TOWER | {"image_size": 4, "vocab_size": 16, "num_visual_indicator_tokens": 2},
    },
    "gemma4_unified": {
        "image_token_id": IMAGE, "text_config": SIZES | SLIDING | {"global_head_dim": 32},
        "vision_config": {
            "patch_size": 2, "pooling_kernel_size": 1, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 8,
        },
    },
    "hunyuan_vl": {
        "image_token_id": IMAGE, "text_config": SIZES | {"rope_parameters": FOUR_AXES},
        "vision_config": TOWER | {"text_hidden_size": 64, "max_image_size": 16},
    },
    "fuyu": {"image_token_id": IMAGE, "hidden_size": 64, "patch_size": 2, "text_config": SIZES},
    "lfm2_vl": {
        "image_token_id": IMAGE, "projector_hidden_size": 32, "vision_config": TOWER | {"num_patches": 16},
        "text_config": SIZES | {"layer_types": ["conv", "full_attention"]},
    },
}  # fmt: skip
TOKEN_TYPES = {"gemma3": "token_type_ids"} | dict.fromkeys(
    ("qwen3_vl", "qwen3_5", "gemma4", "gemma4_unified", "hunyuan_vl"), "mm_token_type_ids"
)


def vision_model(family):
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(CONFIGS[family]), tie_word_embeddings=False)
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.1)  # large ones would hide the pixels
    model.generation_config.eos_token_id = None
    return model


def _image(family, rows, columns):
    """Return the number of an image's tokens and its tensors. A family of fixed size ignores `rows` and `columns`."""
    if family.startswith("qwen"):
        grid = torch.tensor([[1, 2 * rows, 2 * columns]])
        return rows * columns, {"pixel_values": torch.randn(4 * rows * columns, 24), "image_grid_thw": grid}
    if family == "gemma4":
        positions = torch.full((1, 48, 2), -1)
        used = torch.cartesian_prod(torch.arange(2 * rows), torch.arange(2 * columns)).flip(-1)
        positions[0, : len(used)] = used
        return rows * columns, {"pixel_values": torch.rand(1, 48, 12), "image_position_ids": positions}
    if family == "gemma4_unified":
        positions = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))[None]
        return rows * columns, {"pixel_values": torch.rand(1, rows * columns, 12), "image_position_ids": positions}
    if family == "hunyuan_vl":  # it has a token after each row, and one at each end
        grid = torch.tensor([[1, 2 * rows, 2 * columns]])
        return rows * (columns + 1) + 2, {"pixel_values": torch.randn(4 * rows * columns, 12), "image_grid_thw": grid}
    if family == "fuyu":
        return rows * columns, {"pixel_values": torch.randn(1, rows * columns, 12)}
    if family == "lfm2_vl":
        pixels, sizes = torch.randn(1, 4 * rows * columns, 12), torch.tensor([[2 * rows, 2 * columns]])
        mask = torch.ones(pixels.shape[:2], dtype=torch.int32)
        return rows * columns, {"pixel_values": pixels, "spatial_shapes": sizes, "pixel_attention_mask": mask}
    side = CONFIGS[family]["vision_config"]["image_size"]
    return 4, {"pixel_values": torch.randn(1, 3, side, side)}


def image_prompt(family, *parts):
    """Return a processor's output. A part is a number of random text tokens, or an image's rows and columns."""
    ids, images = [], []
    for part in parts:
        if isinstance(part, int):
            ids += torch.randint(2, 90, (part,)).tolist()
        else:
            count, tensors = _image(family, *part)
            ids += [START, *[IMAGE] * count, END]
            images.append(tensors)
    input_ids = torch.tensor([ids])
    prompt = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
    if family == "paligemma":
        prompt["token_type_ids"] = torch.zeros_like(input_ids)
    elif family in TOKEN_TYPES:
        prompt[TOKEN_TYPES[family]] = (input_ids == IMAGE).long()
    return prompt | {name: torch.cat([tensors[name] for tensors in images]) for name in (images[0] if images else ())}


@torch.no_grad()
def reference(model, prompt, tokens):
    """Return the new tokens of transformers' own loop, and the log probability of each."""
    inputs = {name: value.to(model.device) for name, value in prompt.items()}
    settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**inputs, max_new_tokens=tokens, **settings)
    logprobs = torch.cat(output.logits).log_softmax(-1).amax(-1)
    return output.sequences[0, -tokens:].tolist(), logprobs.tolist()
