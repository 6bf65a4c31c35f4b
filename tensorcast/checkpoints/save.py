"""`save`: writes a prepared model as a compressed-tensors checkpoint, which appears whole or not at all."""

import copy
import json
import os
import warnings
from pathlib import Path

import safetensors
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from tensorcast.checkpoints import folders, ownership
from tensorcast.checkpoints.cache_scales import kv_cache_scheme
from tensorcast.checkpoints.declaration import declare
from tensorcast.checkpoints.input_scales import scaled_modules
from tensorcast.checkpoints.layout import Layout
from tensorcast.checkpoints.misreads import check_global_scales
from tensorcast.checkpoints.records import head_policy
from tensorcast.checkpoints.saved_adapter import check_no_prompts, write_adapter
from tensorcast.checkpoints.schemes import Config
from tensorcast.checkpoints.section import Section
from tensorcast.checkpoints.sources import check_not_source
from tensorcast.checkpoints.tensors import EXTRA
from tensorcast.config.formats import Scheme
from tensorcast.hf.configs import takes_images
from tensorcast.hf.hub import CONFIG, HubError, source_of, split_revision
from tensorcast.hf.loading import commit_of
from tensorcast.hf.prepared import example_inputs_of
from tensorcast.hf.processor import copy_processor
from tensorcast.hf.tokenizer import has_tokenizer, load_tokenizer
from tensorcast.utils.errors import TensorcastError, first_line
from tensorcast.utils.files import check_writable
from tensorcast.utils.staging import copy_permissions, staging_folder
from tensorcast.weights.adapters import base_model


def _check_model(model: PreTrainedModel) -> None:
    prepared = getattr(model, "_tensorcast", None)
    if prepared is None or not isinstance(model, PreTrainedModel):
        raise TensorcastError("save takes a transformers model from tensorcast.load or tensorcast.prepare")
    if prepared.options.shards:
        raise TensorcastError("a rank holds only its part of the weights; save a model that is not sharded")
    if getattr(model, "hf_quantizer", None) is not None:
        raise TensorcastError("transformers holds this model's weights in a format of its own; use tensorcast.load")
    scaled = scaled_modules(model)
    if scaled:
        raise TensorcastError(
            f"compressed-tensors has no place for the input scales of {scaled[0]}; "
            "load the checkpoint with quant='none', which folds them into the weights"
        )


def _quantize_by_a_call(model: PreTrainedModel) -> None:
    """Call a model that is not one graph, if it has not run yet, because it is quantized only as it runs."""
    prepared = model._tensorcast
    if not prepared.options.quant or prepared.whole or prepared.backend.reports:
        return
    inputs = example_inputs_of(model)
    if inputs is None or getattr(model.config, "is_encoder_decoder", False):
        raise TensorcastError("this model is quantized at its first call; call it before saving it")
    model(*inputs)


def check_target(folder: str | os.PathLike[str]) -> Path:
    """Return a folder's real path, or raise if no model can be saved to it."""
    if not isinstance(folder, str | os.PathLike):
        raise TensorcastError(f"save takes a folder's path, not {folder!r}")
    target = Path(os.path.realpath(os.path.expanduser(folder)))
    if target.is_file() or Path.cwd().is_relative_to(target):
        raise TensorcastError(f"{target} is a file or holds the working directory; name a folder for the model alone")
    if os.path.ismount(target):
        raise TensorcastError(f"{target} is a mount point, which cannot be replaced; name a folder inside it")
    check_writable(target, target.parent, folder=True)
    folders.restore(target)
    ownership.check_replaceable(target)
    return target


def _config(layout: Layout) -> Config:
    model = layout.model
    config = json.loads(model.config.to_json_string())
    config |= {"architectures": [type(model).__name__], "dtype": str(model.dtype).removeprefix("torch.")}
    unties_head = layout.unties_head()
    if unties_head and getattr(model.config, "is_encoder_decoder", False):
        raise TensorcastError(f"an encoder-decoder cannot be saved with its tied {layout.head} changed; leave out head")
    for part in config, config.get("text_config") or {}:
        part.pop("quantization_config", None)
        if unties_head:
            part["tie_word_embeddings"] = False
    schemes: dict[str, Scheme] = {}
    if layout.records or layout.adapter or kv_cache_scheme(model):
        config["quantization_config"], schemes = declare(layout)
    policy = None if layout.head in layout.records else head_policy(model)
    prepared = model._tensorcast
    config["tensorcast"] = Section(schemes, policy, prepared.options.kv_cache, prepared.calibration_text).to_json()
    return config


def _write_tokenizer(model: PreTrainedModel, folder: Path) -> PreTrainedTokenizerBase | None:
    """Write and return the tokenizer of the model's source. A model that was built in memory has none."""
    source = source_of(model)
    commit = commit_of(model.config)
    if commit and source and not os.path.exists(source) and not split_revision(source)[1]:
        source = f"{source}@{commit}"
    try:
        if not source or not has_tokenizer(source):
            return None
        tokenizer = load_tokenizer(source)
    except Exception as error:  # the tokenizers library raises nothing narrower
        if isinstance(error, HubError) and split_revision(source)[1]:
            raise
        warnings.warn(f"the model is saved without the tokenizer of {source}: {first_line(error)[:240]}", stacklevel=4)
        return None
    tokenizer.save_pretrained(folder)
    if takes_images(model.config):
        copy_processor(source, folder)
    return tokenizer


def _end_tokens(holder: object) -> list[int]:
    named = getattr(holder, "eos_token_id", None)
    if named is None:
        return []
    return list(named) if isinstance(named, list | tuple) else [named]


def _generation_config(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> GenerationConfig:
    """Return the model's generation config, with any end token that no other saved file names.

    `load` keeps only the language model of a multimodal checkpoint, whose outer config may have named one.
    """
    config = copy.deepcopy(model.generation_config)
    named = [*_end_tokens(config), *_end_tokens(model.config), *_end_tokens(tokenizer)]
    unnamed = [token for token in getattr(model, "_tensorcast_end_tokens", ()) if token not in named]
    if unnamed:
        config.eos_token_id = _end_tokens(config) + unnamed
    return config


def _write(layout: Layout, config: Config, new: Path, target: Path) -> None:
    """Fill the empty folder `new`, and put it in `target`'s place."""
    model = layout.model
    tokenizer = _write_tokenizer(model, new)
    if layout.adapter:
        write_adapter(layout.adapter, new, target)
    written = ownership.digests_of(new, folders.files_in(new))
    config["tensorcast"]["files"] = written
    (new / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    if model.can_generate():
        (new / ownership.GENERATION_CONFIG).write_text(_generation_config(model, tokenizer).to_json_string())
    folders.write_tensors(new, layout.tensors())
    private = {name: folders.host_copy(tensor) for name, tensor in layout.private_tensors()}
    if private:
        folders.write_safetensors(new / EXTRA, private)
    dropped = ownership.files_to_drop(target, new, written)
    ownership.inherit_permissions(target, new)
    folders.replace_folder(target, new, dropped)


def save(model: PreTrainedModel, folder: str | os.PathLike[str]) -> None:
    """Write a model from `load` or `prepare`, exactly as it is quantized, for `load`, transformers or vLLM to open."""
    check_no_prompts(model)
    model = base_model(model)
    _check_model(model)
    try:
        target = check_target(folder)
        check_not_source(model, target)
        _quantize_by_a_call(model)
        layout = Layout(model)
        check_global_scales(layout)
        config = _config(layout)
        target.parent.mkdir(parents=True, exist_ok=True)
        with staging_folder(target.parent) as staging:
            new = staging / "model"
            new.mkdir()
            if target.exists():
                copy_permissions(target, new)  # first, because new files inherit a folder's group and default rights
            _write(layout, config, new, target)
    except (OSError, safetensors.SafetensorError) as error:
        raise TensorcastError(f"cannot save to {folder}: {first_line(error)}") from error
