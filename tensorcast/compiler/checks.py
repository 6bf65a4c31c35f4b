"""Raises an error where the options would have no effect, or only a part of the one that was asked for."""

from collections.abc import Callable, Sequence

from torch import nn
from torch.fx import Node

from tensorcast.config.formats import Scheme
from tensorcast.config.options import Options, QuantConfig, enclosing, glob_matches, is_pattern
from tensorcast.graph.aliasing import aliased_input
from tensorcast.graph.nodes import aten, first_input, inputs_of, is_op, is_pointwise, op_name
from tensorcast.graph.report import Report
from tensorcast.utils.errors import TensorcastError
from tensorcast.weights.adapters import base_model


def _matcher(names: Sequence[str]) -> Callable[[str], bool]:
    """Return a function that tells whether a glob matches any of these names."""
    paths = {path for name in names for path in enclosing(name)}

    def matches(glob: str) -> bool:
        if is_pattern(glob):
            return any(glob_matches(glob, name) for name in names)
        return glob in paths

    return matches


def named_by_globs(model: nn.Module | None, options: Options) -> nn.Module | None:
    """Return the model inside a `PeftModel` if the globs use that one's names, and otherwise `model`."""
    inner = base_model(model)
    if model is None or inner is model or not options.quant:
        return model
    matches_outer = _matcher([name for name, _ in model.named_parameters()])
    matches_inner = _matcher([name for name, _ in inner.named_parameters()])
    return inner if any(matches_inner(glob) and not matches_outer(glob) for glob in options.quant.globs) else model


def check_globs(model: nn.Module, options: Options) -> None:
    """Raise if a glob of the QuantConfig matches nothing, or gives a scheme to something that has no matrix."""
    if not (options.quant and options.quant.globs):
        return
    names = []  # of the modules that have parameters, and of the stacks of experts
    matrices = []
    for path, module in model.named_modules(remove_duplicate=False):
        parameters = dict(module.named_parameters(path, recurse=False, remove_duplicate=False))
        if parameters:
            names.append(path)
        names += [name for name, parameter in parameters.items() if parameter.ndim == 3]
        if not isinstance(module, nn.Embedding):
            matrices += [name for name, parameter in parameters.items() if parameter.ndim > 1]
    matches_module = _matcher(names)
    matches_matrix = _matcher(matrices)
    for glob in options.quant.globs:
        if not matches_module(glob):
            examples = ", ".join(dict.fromkeys(filter(None, (*names[1:3], *names[-1:])))) or "no named modules"
            raise TensorcastError(f"the QuantConfig's glob {glob!r} matches no module; the model has {examples}")
    for glob, scheme in options.quant.modules:
        if scheme != "none" and not matches_matrix(glob):
            raise TensorcastError(
                f"the QuantConfig's glob {glob!r} matches no linear or experts; only those are quantized"
            )


def _check_expert_parallelism(reports: Sequence[Report], options: Options) -> None:
    """Raise if experts were to be spread over ranks, and none were."""
    ranks = options.parallel.expert_parallel_size
    if ranks == 1 or "shard" in options.disable:
        return
    if not any(report.applied["shard"]["place_experts"] for report in reports if "shard" in report.applied):
        raise TensorcastError(
            f"expert_parallel_size {ranks} needs a mixture of experts, and this model is dense or its experts are not "
            "recognized; 1 works, with tensor_parallel_size"
        )


def _multiplies_by_experts(node: Node) -> bool:
    """Tell whether a stack, or a view or sum of it, meets a grouped GEMM or is gathered for a batched one."""
    for user in node.users:
        if "grouped_mm" in op_name(user.target):
            return True
        if is_op(user, aten.index, aten.index_select) and any(is_op(reader, aten.bmm) for reader in user.users):
            return True
        is_changed_copy = is_pointwise(user) or (is_op(user, aten.baddbmm) and first_input(user) is node)
        if (aliased_input(user) is node or is_changed_copy) and _multiplies_by_experts(user):
            return True
    return False


def _check_quantized_experts(report: Report, options: Options) -> None:
    """Raise if experts were to be quantized and were not recognized.

    A checkpoint's experts, whose schemes are objects and not names, hold their quantized values in any case.
    """
    if options.quant is None or {"recognize", "moe", "quantize"} & set(options.disable):
        return
    program = report.programs["quantize"]
    stored = {name for name, scheme in options.quant.modules if isinstance(scheme, Scheme)}

    def is_wanted(node: Node) -> bool:
        return isinstance(node.meta.get("scheme"), Scheme) and node.meta["name"] not in stored

    if not any(map(is_wanted, inputs_of(program.top.graph))):
        return
    for node in filter(is_wanted, inputs_of(program.inlined().graph)):
        if _multiplies_by_experts(node):
            causes = [skip.reason for skip in report.skipped if skip.reason.startswith("moe: ")]
            cause = f" ({causes[0]})" if causes else ""
            raise TensorcastError(
                f"the experts {node.meta['name']} cannot be quantized, because they are not recognized{cause}; name "
                "them in QuantConfig's exclude to quantize the rest"
            )


def _is_whole_model(report: Report) -> bool:
    """Tell whether one graph reaches from an embedding to an output head."""
    graph = report.programs["capture"].top.graph
    return any(node.meta.get("part") == "head" for node in graph.nodes) and "aten.embedding" in report.ops("capture")


def check_graph(report: Report, options: Options) -> None:
    """Check what one graph can show after the passes. It may be only a part of the model."""
    if options.parallel.expert_parallel_size > 1 and _is_whole_model(report):
        _check_expert_parallelism([report], options)
    if options.target == "triton":
        _check_quantized_experts(report, options)


def check_effect(reports: Sequence[Report], options: Options) -> None:
    """Raise if all the graphs of a model together have nothing quantized or sharded, although that was asked for."""
    _check_expert_parallelism(reports, options)
    quantizes_weights = options.quant and options.quant != QuantConfig(kv_cache=options.kv_cache)
    if options.has_pipeline and not any("plan_stages" in report.applied.get("shard", ()) for report in reports):
        reasons = dict.fromkeys(skip.reason for report in reports for skip in report.skipped if skip.op == "output")
        raise TensorcastError(f"there is nothing to divide among the stages: {'; '.join(reasons) or 'no graph ran'}")
    for stage, asked in {"quantize": quantizes_weights, "shard": options.splits_tensors}.items():
        applied = {name for report in reports for name in report.applied.get(stage, ())} - {"plan_stages"}
        if asked and stage not in options.disable and not applied:
            reasons = dict.fromkeys(skip.reason for report in reports for skip in report.skipped if skip.stage == stage)
            raise TensorcastError(
                f"there is nothing to {stage}: {'; '.join(reasons) or 'the model has no linear layer'}"
            )
