"""From a prompt to text, over transformers' generation loop."""

import os
from typing import Any

import torch

from tensorcast.errors import TensorcastError
from tensorcast.models.configs import load_pretrained
from tensorcast.models.prepared import prepare
from tensorcast.ops.collectives import join_group


def _device() -> torch.device:
    """This rank's GPU, or the CPU where there are too few GPUs for the ranks."""
    if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cuda", torch.cuda.current_device())


def generate_text(
    name: str, prompt: str, batch: int, max_new_tokens: int, chat: bool, options: dict[str, Any]
) -> tuple[list[str], list[list[int]]]:
    """Each sequence's new text, and its new token ids."""
    device = _device()
    if options["parallel"].world_size > 1:
        join_group(options["parallel"].world_size, [torch.empty(0, device=device)])
    model, tokenizer = load_pretrained(name, "auto" if device.type == "cuda" else torch.float32)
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
    model = prepare(model.to(device), **options)
    new = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, do_sample=False)[
        :, length:
    ]
    return tokenizer.batch_decode(new, skip_special_tokens=True), new.tolist()
