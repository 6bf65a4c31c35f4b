"""A torch.compile backend for inference that runs a graph on Triton kernels, or estimates its cost on any GPU.

The names here, `tensorcast.testing` and `torch.ops.tensorcast` are the public interface. Each name is imported on
first use, because torch takes seconds to load.
"""

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensorcast.config.kernel_hook import set_kernel_runner
from tensorcast.utils.version import __version__ as __version__

if TYPE_CHECKING:
    from tensorcast.calibration.api import calibrate_model
    from tensorcast.checkpoints.load import load
    from tensorcast.checkpoints.save import save
    from tensorcast.compiler.backend import get_backend, reports
    from tensorcast.compiler.pipeline import register_rewrite
    from tensorcast.compiler.user_passes import Pass, register_pass, unregister_pass
    from tensorcast.config.hardware import Hardware
    from tensorcast.config.options import QuantConfig
    from tensorcast.config.parallel import ParallelConfig
    from tensorcast.config.pool import Pool
    from tensorcast.config.sampling import SamplingParams
    from tensorcast.config.speculative import Speculative
    from tensorcast.cost.model.estimate import Estimate
    from tensorcast.cost.model.runtime import Runtime
    from tensorcast.engine.engine import Engine
    from tensorcast.engine.generate import generate, score
    from tensorcast.estimator import estimate_step
    from tensorcast.estimator.estimate import estimate
    from tensorcast.graph.report import Report
    from tensorcast.hf.prepared import prepare, refresh
    from tensorcast.ops.registry import (
        Cost,
        register_cost,
        register_kernel,
        register_sharding,
        register_test_inputs,
        register_traits,
    )
    from tensorcast.planner.api import plan
    from tensorcast.planner.plans import Plan, Plans
    from tensorcast.planner.search import NoPlan
    from tensorcast.planner.serving import ServingEstimate, estimate_serving
    from tensorcast.planner.simulation.api import simulate
    from tensorcast.planner.simulation.results import Simulation
    from tensorcast.search.api import search_quant
    from tensorcast.utils.errors import Interrupted, TensorcastError
    from tensorcast.utils.extensions import Registration

__all__ = [
    "Cost",
    "Engine",
    "Estimate",
    "Hardware",
    "Interrupted",
    "NoPlan",
    "ParallelConfig",
    "Pass",
    "Plan",
    "Plans",
    "Pool",
    "QuantConfig",
    "Registration",
    "Report",
    "Runtime",
    "SamplingParams",
    "ServingEstimate",
    "Simulation",
    "Speculative",
    "TensorcastError",
    "calibrate_model",
    "estimate",
    "estimate_serving",
    "estimate_step",
    "generate",
    "get_backend",
    "load",
    "plan",
    "prepare",
    "refresh",
    "register_cost",
    "register_kernel",
    "register_pass",
    "register_rewrite",
    "register_sharding",
    "register_test_inputs",
    "register_traits",
    "reports",
    "save",
    "score",
    "search_quant",
    "simulate",
    "unregister_pass",
]
_HOMES = {
    "calibration.api": ("calibrate_model",),
    "checkpoints.load": ("load",),
    "checkpoints.save": ("save",),
    "compiler.backend": ("get_backend", "reports"),
    "compiler.pipeline": ("register_rewrite",),
    "compiler.user_passes": ("Pass", "register_pass", "unregister_pass"),
    "config.hardware": ("Hardware",),
    "config.options": ("QuantConfig",),
    "config.parallel": ("ParallelConfig",),
    "config.pool": ("Pool",),
    "config.sampling": ("SamplingParams",),
    "config.speculative": ("Speculative",),
    "cost.model.estimate": ("Estimate",),
    "cost.model.runtime": ("Runtime",),
    "engine.engine": ("Engine",),
    "engine.generate": ("generate", "score"),
    "estimator": ("estimate_step",),
    "estimator.estimate": ("estimate",),
    "graph.report": ("Report",),
    "hf.prepared": ("prepare", "refresh"),
    "ops.registry": (
        "Cost",
        "register_cost",
        "register_kernel",
        "register_sharding",
        "register_test_inputs",
        "register_traits",
    ),
    "planner.api": ("plan",),
    "planner.plans": ("Plan", "Plans"),
    "planner.search": ("NoPlan",),
    "planner.serving": ("ServingEstimate", "estimate_serving"),
    "planner.simulation.api": ("simulate",),
    "planner.simulation.results": ("Simulation",),
    "search.api": ("search_quant",),
    "utils.errors": ("Interrupted", "TensorcastError"),
    "utils.extensions": ("Registration",),
}


def __getattr__(name: str) -> object:
    if name in ("ops", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def _run_kernel(op: object, args: Sequence[object]) -> object:
    """Run an op that is called outside any graph on its kernel. `ops` lies below `kernels`, and cannot import it."""
    return importlib.import_module(f"{__name__}.kernels").run(op, args)


set_kernel_runner(_run_kernel)
