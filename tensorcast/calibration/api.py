"""`calibrate_model`: quantizes a model to fit some samples, and prepares it."""

import dataclasses
import os
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tensorcast.calibration.adoption import adopt
from tensorcast.calibration.calibrator import Calibrator
from tensorcast.calibration.hooked import HookedCalibrator
from tensorcast.calibration.journal import Journal, calibration_key
from tensorcast.calibration.samples import Batch, read_samples, takes_token_ids
from tensorcast.calibration.tracing import NotOneGraph, Trace, on_model_device, rows_at, trace_batches
from tensorcast.calibration.values import Calibration, Weights
from tensorcast.config.calibration import DEFAULT_METHOD, METHODS, Method
from tensorcast.config.formats import KV_CACHES
from tensorcast.config.options import Options, QuantConfig
from tensorcast.graph.nodes import aten, is_op, op_name
from tensorcast.hf.compiled_forward import Prepared
from tensorcast.hf.prepared import (
    Model,
    check_options,
    example_inputs_of,
    finish_interrupted,
    new_prepared,
    plan_and_install,
)
from tensorcast.utils.errors import TensorcastError, first_line, require_choice
from tensorcast.utils.files import check_writable
from tensorcast.utils.text_fingerprint import TextFingerprint
from tensorcast.weights.adapters import base_model

MIN_ROWS = 128
NOTHING = "there is nothing to calibrate: no linear of this model has a scheme"
Folder = str | os.PathLike[str] | None
Device = torch.device | str | int | None


class _Job(NamedTuple):
    """The checked arguments of one calibration."""

    prepared: Prepared  # not installed yet
    batches: list[Batch]
    method: Method
    device: torch.device
    resume_dir: Folder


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


def _check_amount(model: nn.Module, rows: Sequence[int]) -> None:
    """Raise if the samples are too few. `rows` has the number of inputs that reach each linear."""
    needed = tokens_needed(model)
    given = max(rows, default=needed)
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


def _journal(job: _Job, tensors: Iterable[Tensor], code: object) -> Journal:
    """Open the journal of a job whose results depend on these tensors of the model, and on `code`."""
    samples = [tensor for batch in job.batches for tensor in batch.tensors]
    key = calibration_key((job.prepared.options.quant, job.method, code), [*tensors, *samples])
    return Journal(job.prepared.model, key, job.resume_dir)


def _calibrate_graph(job: _Job, traces: Sequence[Trace]) -> tuple[Calibration, Journal]:
    model = job.prepared.model
    kv_cache = job.prepared.options.kv_cache
    first = traces[0]
    if not first.sites:
        raise TensorcastError(NOTHING)
    _check_amount(model, [rows_at(traces, index) for index, site in enumerate(first.sites) if site.matrices])
    ops = [[op_name(node.target) for node in trace.module.graph.nodes if node.args] for trace in dict.fromkeys(traces)]
    journal = _journal(job, first.tensors.values(), (ops, getattr(model, "config", None)))
    weights = Weights(dict(model.named_parameters()), job.device, _widens(job.device, traces))
    calibrator = Calibrator(traces, job.batches, weights, journal)
    if job.method.smooths:
        calibrator.smooth(job.method)
    calibrator.round(job.method, KV_CACHES[kv_cache] if kv_cache else None)
    return weights.result, journal


def _calibrate_by_hooks(job: _Job, cause: str) -> tuple[Calibration, Journal]:
    model = job.prepared.model
    calibrator = HookedCalibrator(job.prepared, job.batches, job.method)
    if not calibrator.linears:
        raise TensorcastError(f"{cause}, so only its nn.Linear modules could be calibrated, and none has a scheme")
    _check_amount(model, [seen.rows for seen in calibrator.ranges.values()])
    warnings.warn(
        f"{cause}, so it runs whole on its own device, nothing is smoothed, and only nn.Linear modules are calibrated",
        stacklevel=4,
    )
    journal = _journal(job, [*model.parameters(), *model.buffers()], repr(model))
    return calibrator.run(journal), journal


def _calibrate(job: _Job) -> tuple[Calibration, Journal]:
    with torch.inference_mode(False), torch.no_grad():
        try:
            traces = trace_batches(job.prepared.model, job.batches, job.prepared.options.quant)
        except NotOneGraph as error:
            cause = str(error)
        else:
            return _calibrate_graph(job, traces)
        return _calibrate_by_hooks(job, cause)


def _job(
    model: nn.Module, samples: object, settings: Options, method: Method, device: Device, resume_dir: Folder
) -> _Job:
    if not isinstance(resume_dir, str | os.PathLike | None):
        raise TensorcastError(f"resume_dir must be a folder's path, not {resume_dir!r}")
    check_writable(resume_dir, folder=True)
    prepared = new_prepared(model, settings)
    return _Job(prepared, read_samples(model, samples), method, _device(model, device), resume_dir)


def _checked_options(model: object, options: dict[str, object]) -> Options:
    if not isinstance(model, nn.Module):
        raise TensorcastError(
            f"calibration takes a torch.nn.Module, not a {type(model).__name__}; tensorcast.load(name) gives one"
        )
    settings = check_options(options)
    if settings.quant is None:
        raise TensorcastError("calibration needs a scheme, such as quant='w4a16'")
    if settings.shards:
        raise TensorcastError("calibration runs in one process; save its result, and load that with `parallel`")
    if next(model.parameters(), None) is None:
        raise TensorcastError(NOTHING)
    return dataclasses.replace(settings, quant=settings.quant.with_static_global_scales())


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
    settings = _checked_options(model, {"quant": quant})
    result, journal = _calibrate(_job(base_model(model), samples, settings, steps, device, resume_dir))
    journal.close()
    return result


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
    settings = _checked_options(model, options | {"quant": quant})
    base = base_model(model)
    if finish_interrupted(base, settings):
        return model
    job = _job(base, samples, settings, steps, device, resume_dir)
    result, journal = _calibrate(job)
    prepared = job.prepared
    args, kwargs = (example_inputs_of(base), {}) if takes_token_ids(base) else on_model_device(base, job.batches[0])
    prepared.transforms = prepared.find_transforms(args or (), kwargs)  # while the model is still as it was
    adopt(prepared, result)
    journal.close()
    if all(batch.is_text for batch in job.batches):
        prepared.calibration_text = TextFingerprint.of(row for batch in job.batches for row in batch.args[0].tolist())
    plan_and_install(prepared, args or (), kwargs)
    return model
