"""Gives each op in a graph its kernels, ours or a user's, and reports the choice.

Where an op's kernels differ by token count, the choice among them is made at each call, so one graph serves all counts.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from tensorcast._compat.fx_nodes import OpOverload, base_name
from tensorcast.config.options import Options
from tensorcast.graph.meta import meta_of, module_of
from tensorcast.graph.nodes import fake_value, is_ours, op_name, op_of, tensors_in
from tensorcast.graph.report import KernelChoice, Report, Skip
from tensorcast.kernels.gpu import Gpu, find_gpu
from tensorcast.kernels.registry import Call, count_tokens, dequantization_note, kernels_of, unsupported_reason
from tensorcast.lowering.fallbacks import body_of, warn_of_fallback
from tensorcast.ops.registry import ANY_TOKENS, TORCH_NAMESPACES, Kernel, OpSpec, find_spec, op_spec, traits_of
from tensorcast.utils.extensions import user_extensions

UNBOUNDED_TOKENS = 2**31  # a kernel that takes this many tokens has no limit that matters


class Selection(NamedTuple):
    kernels: list[Kernel]  # those that can run a node, best first
    notes: list[str]  # why the others cannot


def _fake_call(node: Node) -> Call:
    args, kwargs = map_arg((node.args, node.kwargs), fake_value)  # type: ignore[arg-type]
    return Call.bind(op_of(node), args, kwargs)


def device_of(node: Node) -> torch.device:
    """Return the device of a node's first tensor argument, or else of its result."""
    values = [fake_value(source) for source in (*node.all_input_nodes, node)]
    return next((tensor.device for tensor in tensors_in(values)), torch.device("cpu"))


def _find_gpu(node: Node) -> Gpu | str:
    device = device_of(node)
    return "kernels do not run on meta" if device.type == "meta" else find_gpu(device)


def has_kernels(node: Node) -> bool:
    """Tell whether `select_kernels` should get a node, which must then stay out of Inductor's subgraphs.

    That holds for our ops, and for a user's op with a kernel. An ATen op loses Inductor's fusions that way, so it needs
    a kernel that supports this very call.
    """
    if is_ours(node):
        return True
    if not isinstance(node.target, OpOverload):
        return False
    kernels = op_spec(node.target).kernels
    if not kernels or node.target.namespace not in TORCH_NAMESPACES:
        return bool(kernels)
    call = _fake_call(node)
    admitted = "experimental", "approximate"
    return any(unsupported_reason(kernel, call, _find_gpu(node), admitted) is None for kernel in kernels)


def candidates(node: Node, options: Options) -> Selection:
    """Return the kernels that may run a node, and the reasons against the others."""
    if "kernels" in options.disable:
        return Selection([], ["kernels are disabled"])
    op = op_of(node)
    gpu = _find_gpu(node)
    notes = []
    if not is_ours(node):
        kernels = op_spec(op).kernels
    elif isinstance(gpu, str):
        kernels = [kernel for kernel in op_spec(op).kernels if not kernel.is_builtin]
        notes.append(gpu)
    else:
        kernels = kernels_of(op)
    if not kernels:
        return Selection([], notes or ["it has no kernel"])

    call = _fake_call(node)
    usable: list[Kernel] = []
    for kernel in kernels:
        if usable and usable[-1].tokens == ANY_TOKENS:
            reason: str | None = f"{usable[-1].name} comes first"
        else:
            reason = unsupported_reason(kernel, call, gpu, options.admit)
        if reason is None:
            usable.append(kernel)
        else:
            notes.append(f"not {kernel.name}: {reason}")
    if not isinstance(gpu, str) and any(kernel.is_builtin for kernel in usable):
        notes.insert(0, dequantization_note(call, gpu))
    return Selection(usable, notes)


def any_user_kernel() -> bool:
    return any(extension.kind == "kernel" for extension in user_extensions())


def _user_kernels(target: object) -> list[Kernel]:
    spec = find_spec(target)
    return [] if spec is None else [kernel for kernel in spec.kernels if not kernel.is_builtin]


def mark_user_kernels(graph: Graph, options: Options) -> int:
    """Set `user_kernel` on each node for which a user's kernel goes before the built-in ones, and return how many.

    Attention is left out, because a paged cache depends on its rewrites.
    """
    count = 0
    for node in graph.nodes:
        if not _user_kernels(node.target) or traits_of(node.target).category == "attention":
            continue
        usable = candidates(node, options).kernels
        preferred = [kernel for kernel in usable if not kernel.is_builtin and kernel.priority >= 0]
        if preferred:
            meta_of(node)["user_kernel"] = preferred[0].name
            count += 1
    return count


def report_replaced_ops(report: Report) -> None:
    """Say so wherever a stage has turned an op with a user's kernel into other ops, on which that kernel cannot run."""
    if not any_user_kernel():
        return
    counts = {stage: Counter(node.target for node, _ in program.walk()) for stage, program in report.programs.items()}
    for earlier, stage in itertools.pairwise(counts):
        for op, count in (counts[earlier] - counts[stage]).items():
            for kernel in _user_kernels(op):
                reason = f"your kernel {kernel.name} does not run on the {count} of its calls that became other ops"
                report.skipped.append(Skip(stage, "", op_name(op), reason))


def kernel_for_tokens(kernels: Sequence[Kernel], tokens: int) -> Kernel | None:
    for kernel in kernels:
        if tokens in kernel.tokens:
            return kernel
    return None


def _dispatcher(spec: OpSpec, kernels: Sequence[Kernel], name: str) -> Callable[..., object]:
    """Return a plain function that runs the first kernel that takes a call's token count, or else the op's body."""
    best = kernels[0].run
    body = body_of(spec)
    position = spec.token_position

    def run_best(*args: Any, **kwargs: object) -> object:
        return best(*args, **kwargs)

    def run_by_tokens(*args: Any, **kwargs: object) -> object:
        kernel = kernel_for_tokens(kernels, count_tokens(args[position]))
        return (body if kernel is None else kernel.run)(*args, **kwargs)

    run = run_best if kernels[0].tokens == ANY_TOKENS else run_by_tokens
    run.__name__ = name  # the generated code calls it by this name
    return run


def _describe_tokens(tokens: range) -> str:
    if tokens.stop >= UNBOUNDED_TOKENS:
        return "any token count" if tokens.start <= 1 else f"from {tokens.start} tokens"
    most = tokens.stop - 1
    if tokens.start > 1:
        return f"{tokens.start} to {most} tokens"
    return "up to 1 token" if most == 1 else f"up to {most} tokens"


def _describe(node: Node, selection: Selection) -> KernelChoice:
    kernels = selection.kernels
    if kernels:
        name = ", then ".join(kernel.name for kernel in kernels)
        reasons = [", then ".join(_describe_tokens(kernel.tokens) for kernel in kernels), *selection.notes]
    elif op_spec(node.target).traits.is_collective:
        name = "torch.distributed"
        reasons = ["a collective"]
    else:
        name = "PyTorch body" if is_ours(node) else "the op's own implementation"
        reasons = selection.notes
    return KernelChoice(op_name(node.target), module_of(node), name, "; ".join(filter(None, reasons)))


def _takes_every_token_count(kernels: Sequence[Kernel]) -> bool:
    first_left = 1
    for tokens in sorted((kernel.tokens for kernel in kernels), key=lambda tokens: tokens.start):
        if first_left in tokens:
            first_left = tokens.stop
    return first_left >= UNBOUNDED_TOKENS


def _warn_if_slow(node: Node, selection: Selection) -> None:
    """Warn if one of our ops may run its body on a GPU."""
    traits = traits_of(node.target)
    if not is_ours(node) or traits.is_collective or traits.needs_no_kernel:
        return
    if _takes_every_token_count(selection.kernels):
        return
    gpu = _find_gpu(node)
    if isinstance(gpu, str):
        warn_of_fallback("tensorcast runs its ops", gpu)
        return
    when = " at some token counts" if selection.kernels else ""
    warn_of_fallback(f"{op_name(node.target)} runs{when}", "; ".join(filter(None, selection.notes)))


def select_kernels(module: GraphModule, options: Options, report: Report) -> None:
    """Replace the target of each node that `has_kernels` by a function that runs them."""
    for node in filter(has_kernels, list(module.graph.nodes)):
        selection = candidates(node, options)
        report.kernels.append(_describe(node, selection))
        if device_of(node).type == "cuda" and "kernels" not in options.disable:
            _warn_if_slow(node, selection)
        op = op_of(node)
        spec = op_spec(op)
        node.meta["op"] = op
        node.meta["kernels"] = tuple(selection.kernels)
        if not selection.kernels:
            node.target = body_of(spec)
            continue
        call = Call.bind(op, node.args, node.kwargs)  # a kernel gets the defaults that the graph leaves out
        node.args = call.args
        node.kwargs = dict(call.kwargs)
        node.target = _dispatcher(spec, selection.kernels, base_name(op))
