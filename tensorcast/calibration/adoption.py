"""Puts the results of a calibration into the model. This is the only step that changes it."""

import torch
from torch import Tensor

from tensorcast.calibration.values import Calibration, record_to
from tensorcast.hf.compiled_forward import Prepared
from tensorcast.weights.transforms import PARTS


def _smooth(result: Calibration, pending: list[tuple[str, Tensor]], ready: dict[str, Tensor]) -> None:
    """Smooth the pending parameters, even if an interrupt arrives: with only some of them done, the model is wrong.

    `ready` keeps the new values of the one in hand, so that it is not scaled twice.
    """
    try:
        while pending:
            name, parameter = pending[-1]
            with torch.inference_mode(parameter.is_inference()), torch.no_grad():
                if name not in ready:
                    ready.clear()
                    ready[name] = result.smoothed(name, parameter)
                parameter.copy_(ready[name])
            pending.pop()
    except KeyboardInterrupt:
        _smooth(result, pending, ready)
        raise


def adopt(prepared: Prepared, result: Calibration) -> None:
    """Smooth the model's weights, and give its store their codes."""
    parameters = dict(prepared.model.named_parameters())
    _smooth(result, [(name, parameters[name]) for name in result.factors], {})
    for name, parameter in parameters.items():
        if name in result.parts:
            records = {x.transform: record_to(result.records[x.name], parameter.device) for x in result.parts[name]}
            prepared.store.give(parameter, {PARTS: records})
        elif name in result.records:
            record = record_to(result.records[name], parameter.device)
            prepared.store.give_record(parameter, result.schemes[name], record)
    prepared.cache_scales = result.cache_scales
