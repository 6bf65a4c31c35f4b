"""Keeps the code that Inductor generated for a subgraph, so that a later process need not import the compiler.

Inductor's own cache needs that import, which takes longer than all of our passes. Whatever does not qualify here is
still cached there. The key is the subgraph's code after all passes and rewrites, so a registration that changes a
subgraph changes its key.

Code for symbolic sizes relies on what the ShapeEnv knew before, which is part of the key, and on the guards that
Inductor added, which are stored with the code. Those depend on the sizes of the captured call, so a key has variants.
"""

import ast
import logging
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import sympy
import torch
from torch.fx import GraphModule

from tensorcast._compat import inductor
from tensorcast._compat.fx import tree_leaves
from tensorcast._compat.shape_env import add_guards, guards_of, known_about, shape_env_of
from tensorcast.graph.nodes import expression, symbols_in
from tensorcast.graph.serialization import NotRestorable, NotStorable, dumps, loads
from tensorcast.graph.trace import layout_of
from tensorcast.utils.disk_cache import DiskCache, key_of

ON_DISK = DiskCache("inductor")
MAX_VARIANTS = 8
# Besides ATen ops, a subgraph has `getitem` and arithmetic on sizes, such as `operator.mul` and `torch.sym_max`.
SIZE_MODULES = "_operator", "math", "torch"
NEEDS_COMPILER = re.compile(r"\b(extern_kernels\.|inductor_ops\.|_quantized\.|torch\.ops\.(?!aten\.))")

logger = logging.getLogger(__name__)


class Variant(NamedTuple):
    """A subgraph's code, for the sizes that satisfy its guards."""

    guards: list[sympy.Basic]
    source: str
    aligned: list[int]


def _describe_device(device: torch.device) -> tuple[object, ...]:
    """Describe what the code depends on: a CPU's vector width, and a GPU's index even where the graph names none."""
    if device.type != "cuda":
        return device.type, torch.backends.cpu.get_cpu_capability()
    index = torch.cuda.current_device() if device.index is None else device.index
    gpu = torch.cuda.get_device_properties(index)
    return index, gpu.name, gpu.major, gpu.minor, gpu.multi_processor_count


def _means_the_same_later(target: object) -> bool:
    """Tell whether the key pins down what a function does. Another library's op may change between processes."""
    if hasattr(target, "namespace"):
        return target.namespace == "aten"
    return getattr(target, "__module__", None) in SIZE_MODULES


def _symbols(inputs: Sequence[object]) -> set[sympy.Symbol]:
    return {symbol for value in inputs for symbol in symbols_in(value)}


def _key(module: GraphModule, inputs: Sequence[object]) -> str | None:
    """Return the key of a subgraph's code, or None if that must not be kept."""
    targets = {node.target for node in module.graph.nodes if node.op == "call_function"}
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    has_plain_inputs = all(isinstance(value, torch.Tensor) or type(value) in (int, torch.SymInt) for value in inputs)
    if not (has_plain_inputs and all(map(_means_the_same_later, targets)) and inductor.is_small(module)):
        return None
    state = inductor.state()
    if state is None:
        return None
    arguments = tree_leaves([(node.args, dict(node.kwargs)) for node in module.graph.nodes])
    devices = [value for value in arguments if isinstance(value, torch.device)] + [tensor.device for tensor in tensors]
    operands = [layout_of(x) if isinstance(x, torch.Tensor) else expression(x) for x in inputs]  # type: ignore[arg-type]
    env = shape_env_of(inputs)
    known = known_about(env, _symbols(inputs)) if env else []
    return key_of(state, module.code, operands, known, list(map(_describe_device, devices)))


def _standalone(source: str) -> str | None:
    """Return the code without its unused imports, which are those of the compiler, or None if it calls into that."""
    tree = ast.parse(source)
    nodes = list(ast.walk(tree))
    if any(NEEDS_COMPILER.search(ast.unparse(node)) for node in nodes if isinstance(node, ast.FunctionDef)):
        return None
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    tree.body = [
        line
        for line in tree.body
        if not isinstance(line, ast.ImportFrom) or any((alias.asname or alias.name) in used for alias in line.names)
    ]
    return ast.unparse(tree)


def _stored_variants(key: str) -> list[Variant]:
    data = ON_DISK.read(key)
    try:
        return [] if data is None else loads(data)
    except NotRestorable as error:
        logger.debug("the cached Inductor code %s cannot be used: %s", key, error)
        return []


def _store(key: str, variant: Variant) -> None:
    others = [other for other in _stored_variants(key) if other.guards != variant.guards]
    try:
        ON_DISK.write(key, dumps([variant, *others][:MAX_VARIANTS]))
    except NotStorable as error:
        logger.debug("the Inductor code %s is not cached: %s", key, error)


def _load(variant: Variant) -> Callable[..., object] | None:
    try:
        call = inductor.realigning(inductor.run_source(variant.source), variant.aligned)
    except Exception as error:  # the compiler's own path will either work or name the cause
        logger.debug("Inductor's code does not load by itself: %r", error)
        return None
    return lambda *inputs: call(list(inputs))


def _compile(module: GraphModule, inputs: Sequence[object], key: str) -> Callable[..., object]:
    env = shape_env_of(inputs)
    earlier_guards = len(guards_of(env)) if env else 0
    compiled, code = inductor.compile_graph(module, inputs)
    source = None if code is None else _standalone(code.source)
    if code is None or source is None:
        return compiled
    variant = Variant(guards_of(env)[earlier_guards:] if env else [], source, code.aligned)
    loaded = _load(variant)  # so that the first process runs what later ones will
    if loaded is None:
        return compiled
    _store(key, variant)
    return loaded


def compile_or_load(module: GraphModule, inputs: Sequence[object]) -> Callable[..., object]:
    """Return Inductor's code for a graph that writes to no input, and returns only tensors of its own.

    No tensor may occur twice in `inputs`. Their ShapeEnv gets the guards on which the code relies.
    """
    key = _key(module, inputs)
    if key is None:
        return inductor.compile_graph(module, inputs)[0]
    env = shape_env_of(inputs)
    with inductor.caching_under(key):
        for variant in _stored_variants(key):
            if not variant.guards or (env and add_guards(env, variant.guards)):
                return _load(variant) or _compile(module, inputs, key)
        return _compile(module, inputs, key)
