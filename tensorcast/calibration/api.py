"""`calibrate_model`: quantizes a model to fit some samples, and prepares it."""

import dataclasses
import os
import warnings
from collections.abc import Sequence

import torch
from torch import nn

from tensorcast.calibration.calibrator import Calibrator
from tensorcast.calibration.journal import Journal, calibration_key
from tensorcast.calibration.samples import Batch, read_samples, takes_token_ids
from tensorcast.calibration.tracing import Trace, on_model_device, rows_at, trace_batches
from tensorcast.calibration.values import Calibration, Weights, record_to
from tensorcast.config.calibration import DEFAULT_METHOD, METHODS, Method
from tensorcast.config.formats import KV_CACHES
from tensorcast.config.options import QuantConfig
from tensorcast.graph.nodes import aten, is_op
from tensorcast.hf.compiled_forward import Prepared
from tensorcast.hf.prepared import Model, check_options, new_prepared, plan_and_install
from tensorcast.utils.errors import TensorcastError, first_line, require_choice
from tensorcast.utils.files import check_writable
from tensorcast.weights.adapters import base_model

MIN_ROWS = 128
Folder = str | os.PathLike[str] | None
Device = torch.device | str | int | None


def _method(name: str | None, smooth: bool | None) -> Method:
    name = DEFAULT_METHOD if name is None else name
    require_choice("calibration method", name, METHODS)
    if not isinstance(smooth, bool | None):
        raise TensorcastError(f"smooth must be True, False or None, not {smooth!r}")
    return METHODS[name] if smooth is None else dataclasses.replace(METHODS[name], smooths=smooth)


def _device(model: nn.Module, device: Device) -> torch.device:
    """Return the device to compute on: by default the model's GPU, or else any GPU."""
    if device is None:
        own = next(model.parameters()).device
        device = "cuda" if own.type == "cpu" and torch.cuda.is_available() else own
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise TensorcastError(f"cannot use the device {device!r}: {first_line(error)}") from error


def tokens_needed(model: nn.Module) -> int:
    """Return the fewest tokens, or rows of input, that a model is calibrated on. It may be on the meta device."""
    widths = [module.in_features for module in model.modules() if isinstance(module, nn.Linear)]
    return max(MIN_ROWS, max(widths, default=0) // 2)


def _check_amount(model: nn.Module, traces: Sequence[Trace]) -> None:
    """Raise if there is nothing to calibrate, or too little to calibrate it on."""
    sites = traces[0].sites
    if not sites:
        raise TensorcastError("there is nothing to calibrate: the QuantConfig gives no linear of this model a scheme")
    needed = tokens_needed(model)
    given = max((rows_at(traces, index) for index, site in enumerate(sites) if site.matrices), default=needed)
    if given < needed:
        unit = "tokens" if any(isinstance(module, nn.Embedding) for module in model.modules()) else "rows of input"
        raise TensorcastError(
            f"calibrating this model needs at least {needed:,} {unit}, and the samples have {given:,}; "
            f"{32 * needed:,} or more give better results"
        )


def _widens(device: torch.device, traces: Sequence[Trace]) -> bool:
    """Tell whether to compute a 16-bit model in fp32, in which most CPUs are many times faster."""
    reads_bits = any(is_op(node, aten.view.dtype) for trace in set(traces) for node in trace.module.graph.nodes)
    return device.type == "cpu" and not reads_bits


def _calibrate(
    model: nn.Module, batches: Sequence[Batch], quant: QuantConfig, method: Method, device: Device, resume_dir: Folder
) -> tuple[Calibration, Journal]:
    if not isinstance(resume_dir, str | os.PathLike | None):
        raise TensorcastError(f"resume_dir must be a folder's path, not {resume_dir!r}")
    check_writable(resume_dir, folder=True)
    device = _device(model, device)
    traces = trace_batches(model, batches, quant)
    _check_amount(model, traces)
    if traces[0].uncalibrated:
        names = ", ".join(traces[0].uncalibrated[:3])
        warnings.warn(f"weights that are used in several parts are rounded to nearest: {names}", stacklevel=3)
    graphs = [str(trace.module.graph) for trace in dict.fromkeys(traces)]
    tensors = [*traces[0].tensors.values(), *(tensor for batch in batches for tensor in batch.tensors)]
    journal = Journal(model, calibration_key((quant, method, graphs), tensors), resume_dir)
    weights = Weights(dict(model.named_parameters()), device, _widens(device, traces))
    calibrator = Calibrator(traces, batches, weights, journal)
    with torch.inference_mode(False), torch.no_grad():
        if method.smooths:
            calibrator.smooth()
        calibrator.round(method, KV_CACHES[quant.kv_cache] if quant.kv_cache else None)
    return weights.result, journal


def _checked_prepared(model: nn.Module, quant: str | QuantConfig, options: dict[str, object]) -> Prepared:
    if not isinstance(model, nn.Module):
        raise TensorcastError(
            f"calibration takes a torch.nn.Module, not a {type(model).__name__}; tensorcast.load(name) gives one"
        )
    settings = check_options(options | {"quant": quant})
    if settings.quant is None:
        raise TensorcastError("calibration needs a scheme, such as quant='w4a16'")
    if next(model.parameters(), None) is None:
        raise TensorcastError("there is nothing to calibrate: the model has no parameters")
    return new_prepared(
        base_model(model), dataclasses.replace(settings, quant=settings.quant.with_static_global_scales())
    )


def calibrate_weights(
    model: nn.Module,
    samples: object,
    quant: str | QuantConfig = "w4a16",
    method: str | None = DEFAULT_METHOD,
    *,
    smooth: bool | None = None,
    device: Device = None,
    resume_dir: Folder = None,
    independent: bool = False,
) -> Calibration:
    """Calibrate as `calibrate_model` does, but return the results and leave the model's weights as they are.

    With `independent`, nothing is smoothed and each linear is fitted to the original model's inputs. Any one record
    can then replace its weight.
    """
    steps = _method(method, smooth)
    if independent:
        steps = dataclasses.replace(steps, smooths=False, is_sequential=False)
    prepared = _checked_prepared(model, quant, {})
    batches = read_samples(prepared.model, samples)
    result, journal = _calibrate(prepared.model, batches, prepared.options.quant, steps, device, resume_dir)
    journal.close()
    return result


def _adopt(prepared: Prepared, result: Calibration) -> None:
    """Smooth the model's weights, and give the store their codes."""
    for name, parameter in prepared.model.named_parameters():
        if name in result.factors:
            with torch.inference_mode(parameter.is_inference()), torch.no_grad():
                parameter.copy_(result.smoothed(name, parameter))
        if name in result.records:
            prepared.store.give(parameter, record_to(result.records[name], parameter.device)._asdict())
    prepared.cache_scales = result.cache_scales


def calibrate_model(
    model: Model,
    samples: object,
    quant: str | QuantConfig = "w4a16",
    method: str | None = DEFAULT_METHOD,
    *,
    smooth: bool | None = None,
    device: Device = None,
    resume_dir: Folder = None,
    **options: object,
) -> Model:
    """Quantize a model to fit `samples`, and prepare it in place. It takes the backend's options, as `prepare` does.

    `samples` are token ids, or a list of example inputs. `method` is "gptq", "awq", "imatrix" or "rtn", and `smooth`
    overrides whether it smooths. The model stays where it is, and one block at a time is copied to `device`, which by
    default is the GPU if there is one. After an interrupt, the same call resumes. Another process needs `resume_dir`.
    """
    steps = _method(method, smooth)
    prepared = _checked_prepared(model, quant, options)
    base = prepared.model
    batches = read_samples(base, samples)
    result, journal = _calibrate(base, batches, prepared.options.quant, steps, device, resume_dir)
    _adopt(prepared, result)
    journal.close()
    example = on_model_device(base, batches[0])
    is_text = takes_token_ids(base) and not example.kwargs
    if is_text:
        vars(base)["_tensorcast_calibration_ids"] = [ids for batch in batches for ids in batch.args[0]]
    plan_and_install(prepared, *(((), {}) if takes_token_ids(base) else example))
    return model
