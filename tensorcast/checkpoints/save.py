"""`save`: a prepared model as a compressed-tensors checkpoint, which appears whole or not at all."""

import itertools
import json
import os
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor

from tensorcast.checkpoints.compressed import config_group_for, layout_of, stored_tensors
from tensorcast.checkpoints.folders import replacing, write_tensors
from tensorcast.checkpoints.plan import linears_of
from tensorcast.checkpoints.section import write_section
from tensorcast.checkpoints.stacks import ExpertStack, stacks_of
from tensorcast.checkpoints.tensors import EXTRA, has_tokenizer
from tensorcast.errors import TensorcastError, first_line
from tensorcast.formats import Scheme
from tensorcast.models.checks import head_name
from tensorcast.models.prepared import example_inputs_of, packed_weight
from tensorcast.weights.packed import REMAINDER_FIELDS, Packed, rows_of

Records = dict[str, tuple[Scheme, Packed, int]]  # by linear, with the width of its input


def _expert_records(stack: ExpertStack, scheme: Scheme, record: Packed) -> Records:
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


def _records(model: Any) -> Records:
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


def _config(model: Any, records: Records) -> dict[str, Any]:
    config, quant = json.loads(model.config.to_json_string()), model._tensorcast.options.quant
    config |= {"architectures": [type(model).__name__], "dtype": str(model.dtype).removeprefix("torch.")}
    kinds: dict[tuple[Scheme, str], list[str]] = {}
    experts = {name for stack in stacks_of(model) for names in stack.parts() for name in names}
    # transformers unpacks all experts by the first group
    for name, (scheme, _, width) in sorted(records.items(), key=lambda item: item[0] not in experts):
        plain = scheme._replace(static=None if scheme.static is None else 0)
        kinds.setdefault((plain, json.dumps(config_group_for(scheme, width, name))), []).append(name)
    groups = {f"group_{index}": kind for index, kind in enumerate(kinds)}
    if groups:
        layouts = {layout_of(scheme) for scheme, _ in kinds}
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
    head = head_name(model)
    if head in records:
        config["tie_word_embeddings"] = False
    policy = quant._scheme_of(head, "head") if quant and head and head not in records else None
    schemes = {key: scheme for key, (scheme, _) in groups.items()}
    own = write_section(schemes, policy if isinstance(policy, Scheme) else None, quant and quant.kv_cache)
    return config | {"tensorcast": own}


def _tensors(model: Any, records: Records) -> Iterator[tuple[str, Tensor]]:
    seen, experts = set(), {stack.name: list(itertools.chain(*stack.parts())) for stack in stacks_of(model)}
    for name, tensor in model.state_dict(keep_vars=True).items():
        modules = [module for module in experts.get(name, [name.removesuffix(".weight")]) if module in records]
        for module in modules:
            scheme, record, width = records[module]
            stored = stored_tensors(record, scheme, width, module)
            yield from ((f"{module}.{key}", value) for key, value in stored.items())
        if not modules and id(tensor) not in seen:
            seen.add(id(tensor))
            yield name, tensor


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
        for field in REMAINDER_FIELDS
    }
    try:
        with replacing(target, model.name_or_path) as new:
            write_tensors(new, _tensors(model, records))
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
