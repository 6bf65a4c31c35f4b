"""Refusals that need to see a whole model, which one graph of `torch.compile` does not."""

from collections.abc import Sequence

from torch import nn

from tensorcast.errors import TensorcastError
from tensorcast.options import Options, QuantConfig, glob_matches
from tensorcast.report import Report


def check_globs(model: nn.Module, options: Options) -> None:
    names = [name for name, module in model.named_modules(remove_duplicate=False) if module._parameters]
    for glob in options.quant.globs if options.quant else ():
        if not any(glob_matches(glob, name) for name in names):
            examples = ", ".join(dict.fromkeys(filter(None, (*names[1:3], *names[-1:])))) or "no named modules"
            raise TensorcastError(f"the QuantConfig's glob {glob!r} matches no module; the model has {examples}")


def check_effect(reports: Sequence[Report], options: Options) -> None:
    weights = options.quant and options.quant != QuantConfig(kv_cache=options.kv_cache)
    for stage, asked in {"quantize": weights, "shard": options.ranks > 1}.items():
        if asked and stage not in options.disable and not any(report.applied.get(stage) for report in reports):
            reasons = dict.fromkeys(skip.reason for report in reports for skip in report.skipped if skip.stage == stage)
            raise TensorcastError(
                f"there is nothing to {stage}: {'; '.join(reasons) or 'the model has no linear layer'}"
            )
