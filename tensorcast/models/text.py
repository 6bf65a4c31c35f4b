"""From a prompt to text, over transformers' generation loop."""

import os
from typing import Any

import torch

from tensorcast.checkpoints.load import load
from tensorcast.errors import TensorcastError
from tensorcast.models.configs import load_tokenizer
from tensorcast.ops.collectives import join_group


def working_type(device: torch.device) -> torch.dtype | None:
    """The checkpoint's own on a GPU. Most CPUs are faster in fp32."""
    return None if device.type == "cuda" else torch.float32


def own_device() -> torch.device:
    """This rank's GPU, or the CPU where there are too few GPUs for the ranks."""
    if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cuda", torch.cuda.current_device())


def generate_text(
    name: str, prompt: str, batch: int, max_new_tokens: int, chat: bool, options: dict[str, Any]
) -> tuple[list[str], list[list[int]]]:
    """Each sequence's new text, and its new token ids."""
    device = own_device()
    if options["parallel"].world_size > 1:
        join_group(options["parallel"].world_size, [torch.empty(0, device=device)])
    model, tokenizer = load(name, dtype=working_type(device), device=device, **options), load_tokenizer(name)
    chat = chat and bool(tokenizer.chat_template)
    if chat:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
        )
    ids = tokenizer([prompt] * batch, add_special_tokens=not chat, return_tensors="pt").input_ids.to(device)
    length, limit = ids.shape[1], getattr(model.config, "max_position_embeddings", None)
    if length == 0:
        raise TensorcastError("the prompt has no tokens")
    if limit and length + max_new_tokens > limit:
        raise TensorcastError(
            f"{length} prompt tokens and {max_new_tokens} new ones exceed the model's {limit} positions"
        )
    new = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, do_sample=False)[
        :, length:
    ]
    return tokenizer.batch_decode(new, skip_special_tokens=True), new.tolist()
