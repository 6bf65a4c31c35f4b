"""A torch.compile backend for inference that runs a graph on Triton kernels, or prices it for any GPU.

The names here, `tensorcast.testing` and `torch.ops.tensorcast` are the public interface. Each name is imported on
first use, because torch takes seconds to load.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tensorcast.backend import get_backend, register_pass, reports, unregister_pass
    from tensorcast.checkpoints.load import load
    from tensorcast.checkpoints.save import save
    from tensorcast.cost.hardware import Hardware
    from tensorcast.cost.results import Estimate, Runtime
    from tensorcast.errors import Interrupted, TensorcastError
    from tensorcast.estimates import estimate
    from tensorcast.generation.generate import generate
    from tensorcast.models.prepared import prepare, refresh
    from tensorcast.named import estimate_step
    from tensorcast.options import QuantConfig
    from tensorcast.parallel import ParallelConfig
    from tensorcast.planning.plans import Plan, Plans
    from tensorcast.planning.question import plan
    from tensorcast.planning.search import NoPlan
    from tensorcast.planning.serving import ServingEstimate, estimate_serving
    from tensorcast.report import Report

__version__ = "0.2.0"
__all__ = [
    "Estimate",
    "Hardware",
    "Interrupted",
    "NoPlan",
    "ParallelConfig",
    "Plan",
    "Plans",
    "QuantConfig",
    "Report",
    "Runtime",
    "ServingEstimate",
    "TensorcastError",
    "estimate",
    "estimate_serving",
    "estimate_step",
    "generate",
    "get_backend",
    "load",
    "plan",
    "prepare",
    "refresh",
    "register_pass",
    "reports",
    "save",
    "unregister_pass",
]
_HOMES = {
    "backend": ("get_backend", "register_pass", "reports", "unregister_pass"),
    "checkpoints.load": ("load",),
    "checkpoints.save": ("save",),
    "cost.hardware": ("Hardware",),
    "cost.results": ("Estimate", "Runtime"),
    "errors": ("Interrupted", "TensorcastError"),
    "estimates": ("estimate",),
    "generation.generate": ("generate",),
    "models.prepared": ("prepare", "refresh"),
    "named": ("estimate_step",),
    "options": ("QuantConfig",),
    "parallel": ("ParallelConfig",),
    "planning.plans": ("Plan", "Plans"),
    "planning.question": ("plan",),
    "planning.search": ("NoPlan",),
    "planning.serving": ("ServingEstimate", "estimate_serving"),
    "report": ("Report",),
}


def __getattr__(name: str) -> Any:
    if name in ("ops", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
