"""Finds the forward hooks that a user has registered. Dynamo's guards do not notice when they change."""

from typing import NamedTuple

from torch import nn
from torch.nn.modules import module as torch_module


class Hook(NamedTuple):
    module: str | None  # "" is the model itself, and None stands for a global hook, which runs for every module
    handle_id: int


def user_hooks(model: nn.Module) -> list[Hook]:
    """Return the forward hooks and pre-hooks that run in a call of `model`.

    Those with which transformers records hidden states are left out, because they do nothing unless asked to.
    """
    global_hooks = (*torch_module._global_forward_pre_hooks, *torch_module._global_forward_hooks)
    hooks = [Hook(None, handle_id) for handle_id in global_hooks]
    for name, module in model.named_modules():
        for handle_id, function in (*module._forward_pre_hooks.items(), *module._forward_hooks.items()):
            if getattr(function, "__module__", None) != "transformers.utils.output_capturing":
                hooks.append(Hook(name, handle_id))
    return hooks
