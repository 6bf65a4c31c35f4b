"""Small checkpoints that a test changes by hand, and a way to run a loaded model without compiling it."""

import json

import safetensors.torch
import torch

import tensorcast as tc
from tests.helpers import tiny_model

IDS = torch.tensor([[5, 9, 2, 77, 30]])
FP8_ROWS = {"num_bits": 8, "type": "float", "strategy": "channel"}


def saved_model(folder, family="llama", **changes):
    model = tiny_model(family, **{"num_hidden_layers": 1} | changes)
    model.save_pretrained(folder)
    return model


def stored_tensors(path):
    return {name: x.clone() for name, x in safetensors.torch.load_file(path).items()}


def put_tensors(folder, changes, file="model.safetensors"):
    """Add or replace tensors. None removes one."""
    tensors = stored_tensors(folder / file) | changes
    safetensors.torch.save_file({name: x.contiguous() for name, x in tensors.items() if x is not None}, folder / file)


def put_fields(folder, file="config.json", **changes):
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))


def compressed(targets=("Linear",), weights=FP8_ROWS, **fields):
    group = {"targets": list(targets), "weights": weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"g": group}} | fields


def store_as_fp8(folder, model, name, stored_name=None):
    """Store a module with a scale for each row, and give the model the values that this stands for."""
    weight = model.get_submodule(name).weight
    scales = weight.abs().amax(1, keepdim=True) / 448
    codes = (weight / scales).to(torch.float8_e4m3fn)
    weight.copy_(codes.float() * scales)
    put_tensors(folder, {f"{stored_name or name}.weight": codes, f"{stored_name or name}.weight_scale": scales})


def dequantized(folder, **options):
    return tc.load(folder, quant="none", device="cpu", **options)


def eager_logits(model):
    with torch.compiler.set_stance("force_eager"):
        return model(IDS).logits


def assert_same_logits(loaded, expected):
    torch.testing.assert_close(eager_logits(loaded), expected(IDS).logits, rtol=1e-5, atol=1e-5)
