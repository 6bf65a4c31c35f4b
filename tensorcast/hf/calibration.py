"""Calibrates static activation scales from the largest input that each linear gets on some examples."""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from tensorcast.config.formats import Scheme
from tensorcast.config.options import QuantConfig
from tensorcast.ops.quantize import static_scale
from tensorcast.weights.roles import head_name
from tensorcast.weights.store import WeightStore


def calibrate(
    model: nn.Module, forward: Callable[..., object], inputs: Sequence[object], config: QuantConfig, store: WeightStore
) -> None:
    """Run `forward` on the inputs, and give the store an input scale for each linear whose scheme is static."""
    amax_by_name: dict[str, Tensor] = {}

    def watch(name: str) -> Callable[..., None]:
        def hook(_: nn.Module, args: tuple[Tensor, ...]) -> None:
            if args and args[0].is_floating_point() and args[0].numel():
                amax = args[0].abs().amax().float().reshape(1)
                amax_by_name[name] = torch.maximum(amax, amax_by_name.get(name, amax))

        return hook

    with contextlib.ExitStack() as hooks, torch.no_grad():
        watched = {name: m for name, m in model.named_modules() if getattr(getattr(m, "weight", None), "ndim", 0) == 2}
        for name, module in watched.items():
            hooks.enter_context(module.register_forward_pre_hook(watch(name)))
        if "" in watched:  # a module's own forward runs none of its hooks
            watch("")(model, tuple(inputs))
        forward(*inputs)
    head = head_name(model)
    for name, amax in amax_by_name.items():
        scheme = config.scheme_of(name, "head" if name == head else None)
        if isinstance(scheme, Scheme) and scheme.static is not None:
            store.give(watched[name].weight, {"input_scale": static_scale(amax, scheme.activations)})
