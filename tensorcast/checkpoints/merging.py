"""Loads a 16-bit checkpoint whole through transformers, for the tensors that only it can merge or split."""

import warnings

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from tensorcast.checkpoints.accounting import Accounting
from tensorcast.checkpoints.readers import FLOAT_TYPES
from tensorcast.checkpoints.tensors import Tensors
from tensorcast.utils.errors import TensorcastError, first_line


def load_whole(empty: PreTrainedModel, whole: PreTrainedConfig, tensors: Tensors, cause: str) -> PreTrainedModel:
    """Return the model that `from_pretrained` gives, on the CPU. `empty` is its language model, without weights."""
    warnings.warn(f"{cause}, so transformers loads it whole first", stacklevel=3)
    kind = type(empty)
    if empty.config is not whole:
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(whole), kind)
    config = whole if kind.config_class is type(whole) else empty.config
    for name, entry in tensors.entries.items():
        if name.endswith(".weight") and entry.dtype not in FLOAT_TYPES:
            raise tensors.problem(name, f"is {entry.dtype}, but the config declares no quantization")
    state = {entry.key: tensors.read_as_stored(name) for name, entry in tensors.entries.items()}
    try:
        model, problems = kind.from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=empty.config.dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except Exception as error:
        raise TensorcastError(f"transformers cannot load {tensors.label}: {first_line(error)[:240]}") from error
    if problems["missing_keys"]:  # transformers fills these with random values
        raise TensorcastError(f"{tensors.label} lacks the tensor {min(problems['missing_keys'])}")
    if problems["mismatched_keys"]:
        key, found, wanted = min(problems["mismatched_keys"])
        raise TensorcastError(
            f"{tensors.label} gives {key} the shape {list(found)}, where the config implies {list(wanted)}"
        )
    accounting = Accounting(model, whole, tensors, quantized=False)
    accounting.check(problems["unexpected_keys"])
    accounting.check_files()
    for name, parameter in model.named_parameters():
        if parameter.dtype == torch.float16 and parameter.isinf().any():
            raise TensorcastError(f"{name} in {tensors.label} holds values beyond float16's range; load it as bfloat16")
    return model.eval()
