"""`save`: a prepared model as a compressed-tensors checkpoint, which appears whole or not at all."""

import contextlib
import itertools
import json
import math
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor

from tensorcast.checkpoints.bits import pack_bits
from tensorcast.checkpoints.plan import FORMAT_VERSION, linears_of
from tensorcast.checkpoints.stacks import ExpertStack, stacks_of
from tensorcast.checkpoints.tensors import EXTRA, INDEX, WEIGHTS, has_tokenizer
from tensorcast.errors import TensorcastError, first_line
from tensorcast.formats import ELEMENTS, Format, Scheme
from tensorcast.models.checks import head_name
from tensorcast.models.fields import SIDE_FILES
from tensorcast.models.prepared import example_inputs_of, packed_weight
from tensorcast.ops.codes import unpack_nibbles
from tensorcast.weights.packed import Packed, rows_of

SHARD_BYTES = 2 * 2**30
OLD_WEIGHTS = re.compile(  # and the files that describe their quantization
    "|".join([r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?", EXTRA, *SIDE_FILES]), re.IGNORECASE
)


def _dividing(format: Format, width: int, module: str) -> Format:
    """compressed-tensors has no short last group. Narrower groups with repeated scales hold the same values."""
    if format.rows > 1 or not format.group or width % format.group == 0:
        return format
    if "fp4" in format.element:
        raise TensorcastError(
            f"compressed-tensors needs {format.group} to divide {module}'s {width} inputs; exclude it"
        )
    return format._replace(group=math.gcd(format.group, width))


def _arguments(format: Format, dynamic: Any, by_row: str) -> dict[str, Any]:
    strategy = "tensor" if not format.rows else "block" if format.rows > 1 else "group" if format.group else by_row
    scale_type = {"mxfp4": "torch.uint8", "nvfp4": "torch.float8_e4m3fn"}.get(format.element)
    return {
        "num_bits": ELEMENTS[format.element],
        "type": "int" if format.element.startswith("int") else "float",
        "symmetric": not format.zeros,
        "strategy": "tensor_group" if format.element == "nvfp4" else strategy,
        "group_size": format.group if strategy == "group" else None,
        "block_structure": [format.rows, format.group] if strategy == "block" else None,
        "dynamic": dynamic,
        "scale_dtype": scale_type,
    }


def _layout(scheme: Scheme) -> str:
    element = scheme.weights.element
    if element.startswith("int"):
        return "int-quantized" if element == "int8" and scheme.activations.element else "pack-quantized"
    return "float-quantized" if element == "fp8" else f"{element}-pack-quantized"


def _group(scheme: Scheme, width: int, module: str) -> dict[str, Any]:
    """NVFP4 inputs need a calibrated scale there, so without one, other tools get the weights alone."""
    inputs, static = scheme.activations, scheme.static is not None
    described = inputs.element and (static or inputs.element != "nvfp4")
    dynamic = "local" if inputs.element == "nvfp4" else not static
    return {
        "weights": _arguments(_dividing(scheme.weights, width, module), False, "channel"),
        "input_activations": _arguments(_dividing(inputs, width, module), dynamic, "token") if described else None,
        "format": _layout(scheme),
    }


def _stored(record: Packed, scheme: Scheme, width: int, module: str) -> dict[str, Tensor]:
    format, layout = scheme.weights, _layout(scheme)
    narrow, bits = _dividing(format, width, module), ELEMENTS[format.element]

    def tiles(table: Tensor) -> Tensor:
        if narrow != format:
            return table[:, torch.arange(0, width, narrow.group) // format.group]
        return table if format.rows else table[0]

    out = {"weight_scale": tiles(record.scales)}
    if layout == "pack-quantized":
        values = unpack_nibbles(record.codes, width) if format.nibbles else record.codes.view(torch.uint8) ^ 128
        out |= {"weight_packed": pack_bits(values, bits), "weight_shape": torch.tensor(values.shape)}
    elif format.nibbles:
        out["weight_packed"] = pack_bits(unpack_nibbles(record.codes, width), 4, torch.uint8)
    else:
        out["weight"] = record.codes
    if format.zeros:
        zeros, packs = tiles(record.zeros), layout == "pack-quantized" and format.rows == 1
        out["weight_zero_point"] = (
            pack_bits(zeros.t().view(torch.uint8) + (1 << bits - 1), bits).t() if packs else zeros
        )
    if record.outer is not None:
        out["weight_global_scale"] = record.outer[0].reciprocal()
    if record.input_scale is not None:
        inverse = scheme.activations.element == "nvfp4"
        out |= (
            {"input_global_scale": record.input_scale.reciprocal()} if inverse else {"input_scale": record.input_scale}
        )
    if record.input_zero is not None:
        out["input_zero_point"] = record.input_zero.to(torch.int8)
    return out


def _expert_records(stack: ExpertStack, scheme: Scheme, record: Packed) -> dict[str, tuple[Scheme, Packed, int]]:
    """A linear for each expert, or one each for its gate and up rows."""
    parts, unit = stack.parts(), max(scheme.weights.rows, 1)
    height = stack.shape[1] // len(parts[0])
    if scheme.ordered or (height % unit and height < stack.shape[1]):
        raise TensorcastError(
            f"compressed-tensors cannot hold {stack.name}: it has act-order, or tiles across its halves"
        )
    return {
        name: (scheme, rows_of(record.expert(e), slice(i * height, (i + 1) * height), unit), stack.shape[2])
        for e, names in enumerate(parts)
        for i, name in enumerate(names)
    }


def _records(model: Any) -> dict[str, tuple[Scheme, Packed, int]]:
    """A head whose original is still there is saved as that, and quantized again by `load`, unless it is calibrated."""
    found = {}
    for name, (_, width) in linears_of(model):
        module = model.get_submodule(name)
        kept_head = module is model.get_output_embeddings() and not module.weight.is_meta
        pair = packed_weight(model, name)
        if pair is None or (kept_head and pair[0].static is None):
            continue
        if pair[0].ordered:
            raise TensorcastError(f"compressed-tensors has no act-order, which {name} uses; keep its GPTQ checkpoint")
        if not isinstance(module, torch.nn.Linear):
            raise TensorcastError(
                f"compressed-tensors holds quantized weights of torch.nn.Linear only, which {name} is not"
            )
        found[name] = *pair, width
    for stack in stacks_of(model):
        if pair := packed_weight(model, stack.name):
            found |= _expert_records(stack, *pair)
    return found


def _warn_of_misread_experts(model: Any) -> None:
    """transformers raises no error for these, and its model then has other weights."""
    packed = [(stack, packed_weight(model, stack.name)) for stack in stacks_of(model)]
    formats = {pair[0].weights for _, pair in packed if pair}
    problems = {
        "has no rule to stack this model's experts": any(pair and not stack.mergeable for stack, pair in packed),
        "drops the outer scales of NVFP4 experts": any(format.element == "nvfp4" for format in formats),
        "drops the zero points of experts": any(format.zeros for format in formats),
        "unpacks all experts in one format": len(formats) > 1,
    }
    if found := [problem for problem, applies in problems.items() if applies]:
        warnings.warn(f"open this checkpoint with tensorcast.load: transformers {' and '.join(found)}", stacklevel=3)


def _config(model: Any, records: dict[str, tuple[Scheme, Packed, int]]) -> dict[str, Any]:
    config, quant = json.loads(model.config.to_json_string()), model._tensorcast.options.quant
    config |= {"architectures": [type(model).__name__], "dtype": str(model.dtype).removeprefix("torch.")}
    kinds: dict[tuple[Scheme, str], list[str]] = {}
    experts = {name for stack in stacks_of(model) for names in stack.parts() for name in names}
    # transformers unpacks all experts by the first group
    for name, (scheme, _, width) in sorted(records.items(), key=lambda item: item[0] not in experts):
        plain = scheme._replace(static=None if scheme.static is None else 0)
        kinds.setdefault((plain, json.dumps(_group(scheme, width, name))), []).append(name)
    groups = {f"group_{index}": kind for index, kind in enumerate(kinds)}
    if groups:
        layouts = {_layout(scheme) for scheme, _ in kinds}
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
            "ignore": [name for name, _ in linears_of(model) if name not in records],
            "config_groups": {
                key: {"targets": kinds[kind] if len(kinds) > 1 else ["Linear"], **json.loads(kind[1])}
                for key, kind in groups.items()
            },
        }
    own: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "schemes": {key: kind[0].as_arguments() for key, kind in groups.items()},
    }
    head = head_name(model)
    if head in records:
        config["tie_word_embeddings"] = False
    policy = quant._scheme_of(head, "head") if quant and head and head not in records else None
    own |= {"head": policy.as_arguments() if isinstance(policy, Scheme) else None, "kv_cache": quant and quant.kv_cache}
    return config | {"tensorcast": own}


def _tensors(model: Any, records: dict[str, tuple[Scheme, Packed, int]]) -> Iterator[tuple[str, Tensor]]:
    seen, experts = set(), {stack.name: list(itertools.chain(*stack.parts())) for stack in stacks_of(model)}
    for name, tensor in model.state_dict(keep_vars=True).items():
        modules = [module for module in experts.get(name, [name.removesuffix(".weight")]) if module in records]
        for module in modules:
            scheme, record, width = records[module]
            yield from ((f"{module}.{key}", value) for key, value in _stored(record, scheme, width, module).items())
        if not modules and id(tensor) not in seen:
            seen.add(id(tensor))
            yield name, tensor


def _write_tensors(folder: Path, tensors: Iterator[tuple[str, Tensor]]) -> None:
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    start = total = 0

    def flush() -> None:
        safetensors.torch.save_file(held, folder / f"shard{len(shards)}", {"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and total - start + tensor.nbytes > SHARD_BYTES:
            flush()
            start = total
        held[name] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        total += tensor.nbytes
    flush()
    names = (
        [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))] if shards[1:] else [WEIGHTS]
    )
    for number, name in enumerate(names):
        (folder / f"shard{number}").rename(folder / name)
    if shards[1:]:
        where = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": where}, indent=2))


@contextlib.contextmanager
def _replacing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, which then takes `folder`'s place. Its other files stay, and its old weights go."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
    new, old = work / "new", work / "old"
    try:
        new.mkdir()
        yield new
        if folder.exists():
            for path in folder.iterdir():
                if not OLD_WEIGHTS.fullmatch(path.name) and not (new / path.name).exists():
                    _carry_over(path, new / path.name)
            folder.rename(old)
        new.rename(folder)
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
        shutil.rmtree(work, ignore_errors=True)


def _carry_over(source: Any, target: Any) -> None:
    if os.path.isdir(source) and not os.path.islink(source):
        shutil.copytree(source, target, symlinks=True, copy_function=_carry_over)
        return
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def _write_tokenizer(model: Any, folder: Path) -> None:
    """A model that was built here, or came without a tokenizer, has none to copy."""
    source = model.name_or_path
    try:
        if not source or not has_tokenizer(source):
            return
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises nothing narrower
        warnings.warn(f"the model is saved without the tokenizer of {source}: {first_line(error)[:240]}", stacklevel=3)
    else:
        tokenizer.save_pretrained(folder)


def save(model: Any, folder: str | os.PathLike[str]) -> None:
    """Write a model from `load` or `prepare`, with its codes as they are, for `load`, transformers or vLLM to open."""
    if not isinstance(folder, str | os.PathLike):
        raise TensorcastError(f"save takes a folder's path, not {folder!r}")
    prepared, target = getattr(model, "_tensorcast", None), Path(folder).expanduser().resolve()
    if prepared is None or not isinstance(model, transformers.PreTrainedModel):
        raise TensorcastError("save takes a transformers model from tensorcast.load or tensorcast.prepare")
    if prepared.options.shards:
        raise TensorcastError("a rank holds only its part of the weights; save a model that is not sharded")
    if prepared.options.quant and not prepared.whole and not prepared.backend.reports:
        raise TensorcastError("this model is quantized at its first call; call it before saving it")
    if target.is_file() or Path.cwd().is_relative_to(target):
        raise TensorcastError(f"{target} is a file or holds the working directory; name a folder for the model alone")
    quant, head = prepared.options.quant, model.get_output_embeddings()
    if quant and quant.needs_calibration and head and not head.weight.is_meta and not prepared.backend.reports:
        model(*example_inputs_of(model) or ())  # a head that keeps its original is packed at the first call
    records = _records(model)
    config = _config(model, records)
    _warn_of_misread_experts(model)
    extra = {
        f"{n}.{field}": getattr(r, field).cpu()
        for n, (s, r, _) in records.items()
        if s.head == "residual"
        for field in Packed._fields[-2:]
    }
    try:
        with _replacing(target) as new:
            _write_tensors(new, _tensors(model, records))
            if extra:
                safetensors.torch.save_file(extra, new / EXTRA)
            (new / "config.json").write_text(json.dumps(config, indent=2) + "\n")
            for path in new.iterdir():  # safetensors makes files that only their owner can read
                shutil.copymode(new / "config.json", path)
            if model.can_generate():
                (new / "generation_config.json").write_text(model.generation_config.to_json_string())
            _write_tokenizer(model, new)
    except (OSError, safetensors.SafetensorError) as error:
        raise TensorcastError(f"cannot save to {target}: {first_line(error)}") from error
