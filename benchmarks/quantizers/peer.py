"""Quantizes a model with another tool, and records that tool's own logits and divergences.

Usage: PEER_PYTHON benchmarks/quantizers/peer.py FOLDER MODEL TOOL METHOD SCHEME

It runs in the tool's own environment, so it imports nothing from tensorcast. FOLDER is what `texts` wrote. Each tool
keeps its default settings, but for the group size. GPTQModel's METHOD is "ordered" for act-order, or "gptq", and on two
cores it needs GPTQMODEL_CPU_WORKERS=2. The results go to FOLDER/MODEL-TOOL-METHOD-SCHEME.
"""

import contextlib
import functools
import importlib.metadata
import json
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

INT4_GROUP = 64  # the default of 128 divides the width of neither SmolLM2-135M nor 360M
LOGIT_TOKENS = 64
LINEAR_TOKENS = 8


def _original(name: str) -> nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def _rows(ids: Tensor) -> list[dict[str, list[int]]]:
    return [{"input_ids": row, "attention_mask": [1] * len(row)} for row in ids.tolist()]


def run_llmcompressor(name: str, method: str, scheme: str, ids: Tensor, output: Path) -> None:
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier

    group = preset_name_to_scheme(scheme.upper(), ["Linear"])
    if group.weights.type == "int" and group.weights.group_size:
        group.weights.group_size = INT4_GROUP
    settings = {"config_groups": {"group_0": group}, "ignore": ["lm_head"]}
    recipe = [GPTQModifier(**settings)] if method == "gptq" else [AWQModifier(), QuantizationModifier(**settings)]
    model = _original(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    sizes = {"num_calibration_samples": ids.shape[0], "max_seq_length": ids.shape[1]}
    # Its AWQ pins the inputs of each layer, which fails without a GPU and changes no value.
    with mock.patch.object(Tensor, "pin_memory", lambda tensor: tensor):
        oneshot(model=model, processor=tokenizer, dataset=Dataset.from_list(_rows(ids)), recipe=recipe, **sizes)
    model.save_pretrained(output, save_compressed=True)
    tokenizer.save_pretrained(output)


def run_gptqmodel(name: str, method: str, scheme: str, ids: Tensor, output: Path) -> None:
    from gptqmodel import GPTQModel, QuantizeConfig

    config = QuantizeConfig(bits=4, group_size=INT4_GROUP, desc_act=method == "ordered", sym=scheme == "w4a16")
    model = GPTQModel.load(name, config, dtype=torch.float32)
    model.quantize(_rows(ids))
    model.save(str(output))


def run_auto_round(name: str, method: str, scheme: str, ids: Tensor, output: Path) -> None:
    """Export in the format `method`. A few tuning steps are enough, because only its files are compared."""
    from auto_round import AutoRound

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    sizes = {"nsamples": 2, "batch_size": 1, "seqlen": ids.shape[1], "iters": 2, "group_size": INT4_GROUP}
    tuner = AutoRound(
        _original(name), tokenizer, scheme=scheme.upper(), dataset=list(ids[:2, None]), amp=False, **sizes
    )
    tuner.quantize()
    tuner.save_quantized(str(output), format=method)


TOOLS = {"llmcompressor": run_llmcompressor, "gptqmodel": run_gptqmodel, "auto_round": run_auto_round}


def _to_fp32(module: nn.Module, _: object) -> None:
    module.float()


def load_with(tool: str, folder: Path) -> nn.Module:
    """Load a checkpoint as the tool's users do."""
    if tool == "gptqmodel":
        from gptqmodel import BACKEND, GPTQModel

        return GPTQModel.load(str(folder), backend=BACKEND.TORCH, device="cpu").model
    model = _original(str(folder))
    if tool == "llmcompressor":
        # The first call unpacks the weights, those of NVFP4 always to bf16. Our divergences are of fp32 models.
        model.model.register_forward_pre_hook(_to_fp32)
    return model


@torch.no_grad()
def divergence(original: nn.Module, quantized: nn.Module, windows: Tensor) -> float:
    """Return the mean over all positions of KL(original || quantized), in nats."""
    total = 0.0
    for ids in windows[:, None]:
        exact, rounded = (model(ids).logits.float().log_softmax(-1) for model in (original, quantized))
        total += (exact.exp() * (exact - rounded)).sum().item()
    return total / windows.numel()


@torch.no_grad()
def record_call(model: nn.Module, ids: Tensor) -> dict[str, Tensor]:
    """Return a call's logits, and the last inputs and outputs of each linear."""
    recorded = {"ids": ids.clone()}

    def record(name: str, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        recorded[f"{name}.input"] = args[0][0, -LINEAR_TOKENS:].clone()
        recorded[f"{name}.output"] = output[0, -LINEAR_TOKENS:].clone()

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith("_proj"):
                hooks.enter_context(module.register_forward_hook(functools.partial(record, name)))
        recorded["logits"] = model(ids).logits
    return recorded


def main() -> None:
    folder, name, tool, method, scheme = sys.argv[1:]
    texts = load_file(Path(folder) / "ids.safetensors")
    run = Path(folder) / "-".join([Path(name).name, tool, method, scheme])
    if not run.exists():
        TOOLS[tool](name, method, scheme, texts["calibration"], run / "checkpoint")
    result = {"model": name, "tool": tool, "version": importlib.metadata.version(tool), "method": method}
    result["scheme"] = scheme
    ids = texts["far"][:1, :LOGIT_TOKENS]
    quantized = load_with(tool, next(run.rglob("config.json")).parent)
    save_file(record_call(quantized, ids), run / "logits.safetensors")
    if (run / "result.json").exists():
        return
    if tool == "llmcompressor":
        original = _original(name)
        result |= {text: divergence(original, quantized, texts[text]) for text in ("near", "far")}
    (run / "result.json").write_text(json.dumps(result) + "\n")


if __name__ == "__main__":
    main()
