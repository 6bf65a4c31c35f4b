"""Tiny checkpoints with draft heads, and the drafts that transformers' own generators make from them."""

import contextlib
import copy
import inspect
import json
from types import SimpleNamespace
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from transformers import conversion_mapping
from transformers.generation.candidate_generator import DFlashTokenCandidateGenerator, MTPCandidateGenerator

from tensorcast.engine.speculation.core import SpeculativeCore
from tests.helpers import SIZES, randomize, tiny_model
from tests.hybrids import hybrid_model

WIDTH = SIZES["hidden_size"]
LAYERS = 2
# What the checkpoints of each layout call the parts around a multi-token prediction layer.
NUMBERED = [f"model.layers.{LAYERS}.{name}" for name in ("enorm", "hnorm", "shared_head.norm", "eh_proj")]
PREFIXED = [f"mtp.{name}" for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")]


def edit_checkpoint(folder, tensors=None, **fields):
    """Change a checkpoint's config, and let `tensors` change the dict of its tensors."""
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))
    if tensors is not None:
        stored = {name: x.clone() for name, x in safetensors.torch.load_file(folder / "model.safetensors").items()}
        tensors(stored)
        safetensors.torch.save_file(stored, folder / "model.safetensors", {"format": "pt"})


def save_with_mtp(folder, family="glm4_moe", **changes):
    """Save a model of two layers, whose third is a multi-token prediction layer in the layout of its family."""
    is_prefixed = family.startswith("qwen")
    if is_prefixed:
        layer_types = ["linear_attention", "full_attention", "full_attention"]
        model = hybrid_model(family, num_hidden_layers=LAYERS + 1, layer_types=layer_types, **changes)
    else:
        model = tiny_model(family, num_hidden_layers=LAYERS + 1, first_k_dense_replace=1, **changes)
        model.get_input_embeddings().weight.data.normal_()
    model.save_pretrained(folder)
    width = model.config.hidden_size

    def add_parts(stored):
        *norms, projection = PREFIXED if is_prefixed else NUMBERED
        stored |= {f"{name}.weight": torch.rand(width) + 0.3 for name in norms}
        stored[f"{projection}.weight"] = torch.randn(width, 2 * width) / width**0.5
        if is_prefixed:
            for name in [name for name in stored if f".layers.{LAYERS}." in name]:
                stored["mtp.layers.0." + name.partition(f".layers.{LAYERS}.")[2]] = stored.pop(name)
        else:
            stored[f"model.layers.{LAYERS}.embed_tokens.weight"] = stored["model.embed_tokens.weight"].clone()
            stored[f"model.layers.{LAYERS}.shared_head.head.weight"] = stored["lm_head.weight"].clone()

    fields = json.loads((folder / "config.json").read_text())
    shortened = {name: value[:LAYERS] for name, value in fields.items() if name.endswith("_types") and value}
    count = {"mtp_num_hidden_layers" if is_prefixed else "num_nextn_predict_layers": 1}
    edit_checkpoint(folder, add_parts, num_hidden_layers=LAYERS, **shortened, **count)
    return folder


def _candidates(generator, token_ids, hidden_states):
    """Return what a generator that has seen nothing yet drafts after a text."""
    ids = torch.tensor([token_ids])
    inputs = {"position_ids": torch.arange(len(token_ids))[None], "attention_mask": torch.ones_like(ids)}
    outputs = SimpleNamespace(hidden_states=hidden_states)
    return generator.get_candidates(ids, inputs, outputs, False, 0)[0][0, len(token_ids) :].tolist()


def mtp_reference(folder):
    """Return transformers' model, and a function from a text and a count to its generator's drafts."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    if hasattr(model.config, "mtp_num_hidden_layers"):
        if "pre_fc_norm" not in inspect.getsource(conversion_mapping):
            pytest.skip("this release of transformers does not read an MTP layer in Qwen's layout")
        model.config.update({"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]})
    else:  # the class lists the layer numbers of released checkpoints
        model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{LAYERS}.*"]
    unused = MTPCandidateGenerator(model, transformers.GenerationConfig(do_sample=False), {})
    results = []
    unused.mtp_model.layers[0].register_forward_hook(lambda _, __, result: results.append(result))

    def drafts_after(text, count):
        hidden_states = model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states[-1]
        drafts = []
        for _ in range(count):  # it drafts one token for each layer, so the layer's result stands in for the model's
            generator = copy.copy(unused)
            generator.mtp_cache = copy.deepcopy(unused.mtp_cache)
            drafts += _candidates(generator, text + drafts, [hidden_states])
            hidden_states = torch.cat([hidden_states, results[-1][:, -1:]], dim=1)
        return drafts

    return model, drafts_after


def dflash_draft(**changes):
    """Return a draft in transformers' own class, for a model of at least three layers."""
    sizes = {name: SIZES[name] for name in SIZES if name != "vocab_size"}
    fields = {"layer_types": ["full_attention"] * 2, "block_size": 6, "mask_token_id": 100, "target_layer_ids": [0, 2]}
    config = transformers.MuseGlimmerAssistantConfig(**sizes | fields | changes)
    draft = randomize(transformers.MuseGlimmerAssistantModel(config))
    for layer in draft.layers:  # so that a draft depends on its context, and not only on the mask token
        layer.self_attn.q_norm.weight.data *= 4
        layer.self_attn.o_proj.weight.data *= 4
    return draft


def save_as_z_lab(draft, folder, **changes):
    """Save a draft with the names and the config of z-lab's checkpoints, which ask for remote code."""
    names = {"encoder.fc.weight": "fc.weight", "encoder.output_norm_enc.weight": "hidden_norm.weight"}
    folder.mkdir(exist_ok=True)
    weights = {names.get(name, name): weight for name, weight in draft.state_dict().items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    own = draft.config.to_dict()
    fields = SIZES | {name: own[name] for name in ("rms_norm_eps", "block_size", "layer_types")}
    fields |= {"model_type": "qwen3", "architectures": ["DFlashDraftModel"], "rope_scaling": None}
    fields |= {"rope_theta": own["rope_parameters"]["rope_theta"], "auto_map": {"AutoModel": "dflash.DFlashDraftModel"}}
    fields["dflash_config"] = {name: own[name] for name in ("mask_token_id", "target_layer_ids")}
    (folder / "config.json").write_text(json.dumps(fields | changes))
    return folder


def dflash_reference(model, draft):
    """Return a function from a text and a count to the drafts of transformers' generator."""
    settings = transformers.GenerationConfig(do_sample=False, max_length=10**6)

    def drafts_after(text, count):
        generator = DFlashTokenCandidateGenerator(draft, model.get_input_embeddings(), model.lm_head, settings)
        hidden_states = model(torch.tensor([text[:-1]]), **generator.model_kwargs_overrides).hidden_states
        return _candidates(generator, text, hidden_states)[:count]

    return drafts_after


@contextlib.contextmanager
def recorded_drafts(replace=None):
    """Yield a list of (text, drafts). The drafter `replace` then overwrites the drafts, so that some are accepted."""
    recorded = []
    propose = SpeculativeCore._propose

    def recording(core, parts, plan):
        result = propose(core, parts, plan)
        texts = core.runner.texts
        for part, count in zip(parts, plan.num_drafts, strict=True):
            text = texts.token_ids[part.req_index, : texts.lengths[part.req_index]].tolist()
            if count:
                recorded.append((text, texts.drafts[part.req_index, :count].tolist()))
        if replace is not None:
            replace.context = core.runner
            req_indices = torch.tensor([part.req_index for part in parts])
            replace.propose(SimpleNamespace(req_indices=req_indices, num_drafts=plan.run_length - 1))
        return result

    with mock.patch.object(SpeculativeCore, "_propose", recording):
        yield recorded
