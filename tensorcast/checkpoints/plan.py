"""The QuantConfig that a checkpoint or its config stands for, under what the user asks for besides."""

import dataclasses
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from tensorcast.checkpoints.experts import Blocks, Linears, stored_parts
from tensorcast.checkpoints.readers import Layer, is_quantized
from tensorcast.checkpoints.schemes import (
    Config,
    config_group,
    declared_scheme,
    is_left_out,
    method_of,
    quantizes_cache,
)
from tensorcast.checkpoints.section import read_section
from tensorcast.checkpoints.stacks import ExpertStack, stacks_of
from tensorcast.checkpoints.tensors import Tensors
from tensorcast.errors import TensorcastError
from tensorcast.formats import MXFP4, SCHEMES, Format, Scheme
from tensorcast.models.checks import head_name
from tensorcast.options import QuantConfig

Stored = Layer | Linears | Blocks


def linears_of(model: nn.Module) -> Iterator[tuple[str, tuple[int, int]]]:
    """Each linear's name and its [N, K]."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | Conv1D):
            rows, width = module.weight.shape
            yield name, (rows, width) if isinstance(module, nn.Linear) else (width, rows)


def _check_unquantized(tensors: Tensors, declared: Config, module: str) -> None:
    """Scales beside floats mean codes that were cast, except in compressed-tensors, which may keep the originals."""
    scaled = any(f"{module}.{name}" in tensors for name in ("weight_scale", "weight_scale_inv"))
    if scaled and method_of(declared) != "compressed-tensors":
        kind = tensors.entry(f"{module}.weight").dtype
        raise tensors.problem(f"{module}.weight", f"has scales, but is {kind} and not quantized codes")


def _matrices_of(model: nn.Module) -> dict[str, Any]:
    """Linears, and the modules that multiply by a weight as one does, such as routers."""
    others = {
        name: tuple(module.weight.shape)  # type: ignore[arg-type]
        for name, module in model.named_modules()
        if getattr(module._parameters.get("weight"), "ndim", 0) == 2 and not isinstance(module, nn.Embedding)
    }
    return others | dict(linears_of(model))


def _stored_name(tensors: Tensors, module: str) -> str:
    """A quantized linear's name before transformers' renaming, which its config may go by."""
    names = (f"{module}.{name}" for name in ("qweight", "weight_packed", "weight"))
    return next(tensors.entry(name).key for name in names if name in tensors).rpartition(".")[0]


def find_layers(
    model: nn.Module, stacks: Sequence[ExpertStack], tensors: Tensors, declared: Config | None, origin: object
) -> dict[str, Stored]:
    """The tensors say which linears and stacks are quantized, and the config says how."""

    def layer_of(name: str, shape: tuple[int, int]) -> Layer | None:
        found = declared_scheme(declared, name, origin) if declared else None
        if is_quantized(tensors, name):
            found = found or (declared_scheme(declared, _stored_name(tensors, name), origin) if declared else None)
            if declared is None or found is None:
                raise TensorcastError(f"{tensors.label} holds quantized weights for {name}, but {origin} declares none")
            return Layer(tensors, declared, name, shape, found)
        if declared and found and not is_left_out(declared, name, False):
            _check_unquantized(tensors, declared, name)
        return None

    layers: dict[str, Any] = {name: layer_of(name, shape) for name, shape in _matrices_of(model).items()}
    for stack in stacks:
        parts, (_, height, width) = stored_parts(stack, tensors) or [], stack.shape
        found: Any = [[layer_of(name, (height // len(names), width)) for name in names] for names in parts]
        plain = [name for pair in zip(parts, found, strict=True) for name, x in zip(*pair, strict=True) if x is None]
        if f"{stack.name}_blocks" in tensors:
            layers[stack.name] = Blocks(stack, tensors)
        elif plain and any(map(any, found)):
            raise tensors.problem(f"{plain[0]}.weight", "is not quantized, though other experts of its layer are")
        elif parts and not plain:
            layers[stack.name] = Linears(stack, found)
    if declared and not any(layers.values()):
        warnings.warn(f"{origin} declares quantization, but every stored linear is unquantized", stacklevel=3)
    return {name: layer for name, layer in layers.items() if layer}


def _is_saved_as(exact: Scheme, declared: Scheme, width: int) -> bool:
    """Another tool that quantizes a saved model again copies our section, which then describes other tensors."""

    def alike(own: Format, other: Format) -> bool:
        groups = own.group, math.gcd(own.group, width) if own.group else 0
        return (own.element, own.rows, own.zeros) == (other.element, other.rows, other.zeros) and other.group in groups

    unsaid = exact.activations.element == "nvfp4" and not declared.activations.element
    return (
        alike(exact.weights, declared.weights)
        and (unsaid or alike(exact.activations, declared.activations))
        and (exact.static is None) == (declared.static is None)
    )


def _stored_scheme(layer: Stored, own: Config) -> Scheme:
    if isinstance(layer, Blocks):
        return Scheme(MXFP4)
    if isinstance(layer, Linears):
        with layer.layers[0][0].tensors.kept_open():
            return layer.merged([_stored_scheme(part, own) for parts in layer.layers for part in parts])
    scheme, group = layer.scheme(), config_group(layer.config, layer.module)
    exact = own.get("schemes", {}).get(group[0]) if group else None
    return exact if exact and _is_saved_as(exact, scheme, layer.shape[1]) else scheme


def stored_schemes(layers: dict[str, Stored], own: Config) -> dict[str, Scheme]:
    """Siblings whose static scales are equal get one number, so that their input is quantized once."""
    schemes, seen = {}, dict[str, list[Any]]()
    for name, layer in layers.items():
        scheme = _stored_scheme(layer, own)
        if scheme.static is not None and isinstance(layer, Layer):
            values = [x.item() for x in layer.input_scales().values()]
            known = seen.setdefault(name.rpartition(".")[0], [])
            known += [] if values in known else [values]
            scheme = scheme._replace(static=known.index(values))
        schemes[name] = scheme
    return schemes


def combine(schemes: dict[str, Scheme], own: Config, asked: QuantConfig | None) -> QuantConfig:
    """A user may add a head policy or a KV cache type, or change the activations by naming a like scheme."""
    asked = asked or QuantConfig()
    if asked != QuantConfig(asked.scheme, head=asked.head, kv_cache=asked.kv_cache):
        raise TensorcastError(
            "a quantized checkpoint keeps its codes; a QuantConfig may set only head and kv_cache for it"
        )
    if wanted := SCHEMES.get(asked.scheme):
        if not any(scheme.weights.element == wanted.weights.element for scheme in schemes.values()):
            names = ", ".join(dict.fromkeys(scheme.name for scheme in schemes.values()))
            raise TensorcastError(
                f"this checkpoint is {names}, and is never quantized again; leave out quant, or pass 'none'"
            )
        schemes = {name: _with_activations(scheme, wanted) for name, scheme in schemes.items()}
    head = asked.head or own.get("head")
    return QuantConfig(modules=schemes, head=head, kv_cache=asked.kv_cache or own.get("kv_cache"))


def _with_activations(scheme: Scheme, wanted: Scheme) -> Scheme:
    same_weights = scheme.weights.element == wanted.weights.element and not scheme.head
    changes = same_weights and scheme.activations.element != wanted.activations.element
    return scheme._replace(activations=wanted.activations, static=None) if changes else scheme


def declared_quant(model: Any, origin: object, asked: QuantConfig | None) -> QuantConfig:
    """For an estimate, which has the config alone."""
    declared, own = model.config.quantization_config, read_section(model.config, origin)
    stored = {name: name for name, _ in linears_of(model)} | {s.name: s.parts()[0][0] for s in stacks_of(model)}
    found = {name: declared_scheme(declared, key, origin) for name, key in stored.items()}
    head = head_name(model)
    schemes = {n: x.scheme for n, x in found.items() if x and not is_left_out(declared, stored[n], n == head)}
    config = combine(schemes, own, asked)
    return dataclasses.replace(config, kv_cache=config.kv_cache or ("fp8" if quantizes_cache(declared) else None))
