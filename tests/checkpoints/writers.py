"""Checkpoints as other libraries write them. A writer takes a linear, and gives its tensors and its values."""

import importlib.util
import json
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn

from tests.helpers import tiny_model

WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_hidden_layers": 1}


def library(name):
    """Skips a test if the library is not installed, and fails it if the library is there but cannot be imported."""
    if (folder := str(Path(sys.prefix) / "writers")) not in sys.path:
        sys.path.append(folder)
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        pytest.skip("make installs tests/checkpoints/writers.txt")
    if not name.startswith("auto_round") or importlib.util.find_spec("datasets"):
        return importlib.import_module(name)
    sys.modules["datasets"] = mock.MagicMock()  # AutoRound imports it for calibration, which its packers never do
    try:
        return importlib.import_module(name)
    finally:
        del sys.modules["datasets"]


def _write(folder, tensors, config, declared, file):
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    config = config.to_dict() | {"dtype": "float32"}
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": declared} if file == "config.json" else config)
    )
    if file != "config.json":
        (folder / file).write_text(json.dumps(declared))


def write_checkpoint(folder, writer, declared, file="config.json"):
    """Gives the model with the weights that the writer's own library dequantizes to."""
    model = tiny_model(**WIDE)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name, module in model.model.named_modules(prefix="model"):
        if isinstance(module, nn.Linear):
            del tensors[f"{name}.weight"]
            stored, module.weight.data = writer(module)
            tensors |= {f"{name}.{key}": value.contiguous().clone() for key, value in stored.items()}
    _write(folder, tensors, model.config, declared, file)
    return model


def write_mixture(folder, family, writer, declared, file="config.json"):
    """Quantizes each expert's linears, under the names that transformers saves them by."""
    model = tiny_model(family, hidden_size=128, intermediate_size=96, moe_intermediate_size=96, num_hidden_layers=1)
    model.save_pretrained(folder)
    tensors = {name: x.clone() for name, x in safetensors.torch.load_file(folder / "model.safetensors").items()}
    rounded = dict(tensors)
    for name in [name for name in tensors if ".experts." in name]:
        linear = nn.Linear(*tensors[name].shape[::-1], bias=False)
        linear.weight.data = tensors.pop(name)
        torch.manual_seed(int(name.split(".")[-3]))  # an expert's gate and up share their act-order
        stored, rounded[name] = writer(linear)
        tensors |= {name.removesuffix("weight") + key: value.contiguous().clone() for key, value in stored.items()}
    safetensors.torch.save_file({name: x.contiguous() for name, x in rounded.items()}, folder / "model.safetensors")
    model = type(model).from_pretrained(folder)
    model.load_state_dict({name: x.clone() for name, x in model.state_dict().items()}, assign=True)
    _write(folder, tensors, model.config, declared, file)
    return model


def _grid(linear, bits, group):
    """Scales that fp16 holds exactly, and zero points that differ."""
    groups = linear.weight.unflatten(1, (-1, group))
    scales = (groups.abs().amax(-1) / 2 ** (bits - 1)).half().float()
    return scales, torch.randint(2 ** (bits - 1) - 1, 2 ** (bits - 1) + 2, scales.shape).float()


def gptq(bits, act_order=False, packer="qlinear_torch_zp"):
    def write(linear):
        rows, width = linear.weight.shape
        layer = library(f"auto_round_extension.torch.{packer}").QuantLinear(bits, 32, width, rows, False)
        layer.device = "cpu"  # its exporter sets this
        layer.pack(linear, *_grid(linear, bits, 32), device="cpu")
        layer.bias, layer.scales = None, layer.scales.float()
        shared = torch.Generator().manual_seed(torch.initial_seed())
        groups = (torch.randperm(width, generator=shared) if act_order else torch.arange(width)).int() // 32
        if act_order:
            layer.g_idx = groups.repeat(-(-rows // width))  # its forward takes K outputs for each copy
        weight = layer(torch.eye(width)).float().t()
        return {
            "qweight": layer.qweight,
            "qzeros": layer.qzeros,
            "scales": layer.scales.half(),
            "g_idx": groups,
        }, weight

    return write


def awq(linear):
    module, (scales, zeros) = library("auto_round.export.export_to_awq.utils"), _grid(linear, 4, 32)
    layer = module.WQLinear_GEMM.from_linear(
        linear, 4, 32, scales=scales.t().contiguous(), zeros=zeros.t().contiguous(), device="cpu"
    )
    weight = module.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32).t()
    return {"qweight": layer.qweight, "qzeros": layer.qzeros, "scales": layer.scales}, weight


def modelopt_nvfp4(linear):
    tensor, scale, outer = library("modelopt.torch.quantization.qtensor").NVFP4QTensor.quantize(linear.weight.data, 16)
    weight = tensor.dequantize(scale=scale, double_scale=outer, block_sizes={-1: 16})
    return {
        "weight": tensor._quantized_data,
        "weight_scale": scale,
        "weight_scale_2": outer,
        "input_scale": torch.tensor(0.004),
    }, weight


def modelopt_fp8(linear):
    tensor, scale = library("modelopt.torch.quantization.qtensor").FP8QTensor.quantize(linear.weight.data)
    return {
        "weight": tensor._quantized_data,
        "weight_scale": scale,
        "input_scale": torch.tensor(0.02),
    }, tensor.dequantize(scale=scale)


def torchao_mxfp4(linear):
    tensor = library("torchao.prototype.mx_formats.mx_tensor").MXTensor.to_mx(
        linear.weight.data, torch.float4_e2m1fn_x2, 32
    )
    stored = {
        "weight_packed": tensor.qdata.view(torch.uint8),
        "weight_scale": tensor.scale.view(torch.uint8).view(len(tensor), -1),
    }
    return stored, tensor.dequantize(torch.float32)


def transformers_fp8(linear):
    module = library("transformers.integrations.finegrained_fp8")
    owner = types.SimpleNamespace(
        quantization_config=types.SimpleNamespace(weight_block_size=[64, 64], scale_fmt="float")
    )
    made = module.Fp8Quantize(owner).convert({"a.weight": [linear.weight.data]})
    codes, scales = made["a.weight"], made["a.weight_scale_inv"]
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * torch.kron(scales, torch.ones(64, 64))


def write_compressed(folder, weights, activations=None):
    """Through compressed-tensors' own life cycle. Gives the model, which that library fake-quantizes."""
    from compressed_tensors import ModelCompressor, quantization

    from tests.references import parameters

    model = tiny_model(**WIDE)
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups={"g": group}, ignore=["lm_head"])
    )
    for index, module in enumerate(model.modules()):
        if scheme := getattr(module, "quantization_scheme", None):
            values = dict(
                zip(
                    ("weight_scale", "weight_zero_point", "weight_global_scale"),
                    parameters(module.weight, scheme.weights),
                    strict=True,
                )
            )
            values |= {
                "input_scale": torch.tensor(0.02 + index / 1000),
                "input_global_scale": torch.tensor(300.0),
                "input_zero_point": torch.tensor(
                    0 if scheme.input_activations is None or scheme.input_activations.symmetric else 3
                ),
            }
            for name, value in values.items():
                if (target := getattr(module, name, None)) is not None:
                    target.data = value.to(target.dtype).reshape(target.shape)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return model
