"""Checks each registered kernel, ours or a user's, against its op's PyTorch body on the op's test inputs."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tensorcast import ops
from tensorcast._compat.fx import tree_leaves
from tensorcast._compat.fx_nodes import base_name, written_parameters
from tensorcast._compat.triton import CompiledKernel, is_interpreting
from tensorcast.config.formats import parse_format
from tensorcast.config.kernel_choice import ANY_TOKENS, UNQUANTIZED
from tensorcast.kernels.gpu import Gpu, find_gpu
from tensorcast.kernels.launch import compiling_for, poisoned_outputs
from tensorcast.kernels.registry import Call, load_builtin_kernels, unsupported_reason
from tensorcast.ops.codes import FP8, dequantize
from tensorcast.ops.common import COMPUTE_DTYPES
from tensorcast.ops.linear import FusedLinearArgs
from tensorcast.ops.quantize import Quantizer
from tensorcast.ops.registry import NAMESPACE, Kernel, all_specs, op_spec
from tensorcast.tools.verify.cases import Source
from tensorcast.tools.verify.errors import EPSILONS, code_error, relative_error
from tensorcast.utils.errors import TensorcastError, require_choice

CODE_DTYPES = {FP8: "fp8", torch.int8: "int8"}
# These ops' results depend on how the compute dtype itself rounds, and so do those of every op with a quantizer.
ROUNDING_OPS = (
    ops.attention.mask_spans,
    ops.cache.cache_write,
    ops.dispatch.dequantize_rows,
    ops.quantize.masked_per_token_quant,
)
MASKED_OPS = ops.quantize.masked_per_token_quant, ops.moe.masked_grouped_linear


@dataclass(frozen=True)
class Verdict:
    """How one kernel did in one compute dtype and format."""

    op: str
    kernel: str
    dtype: str
    format: str
    cases: int
    error: float  # the worst, as a share of what is allowed
    note: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= 1

    @property
    def status(self) -> str:
        if not self.passed:
            return "FAILED"
        return "passed" if self.cases else "not run"


def all_kernels() -> list[Kernel]:
    """Return the built-in kernels, and those that users have registered."""
    load_builtin_kernels()
    return [kernel for spec in all_specs() for kernel in spec.kernels]


def op_label(kernel: Kernel) -> str:
    """Return the name that `verify` has for a kernel's op: "rope" for one of ours, and "my.op" for another."""
    namespace = kernel.op.namespace
    return base_name(kernel.op) if namespace == NAMESPACE else f"{namespace}.{base_name(kernel.op)}"


def calls_of(kernel: Kernel, source: Source, gpu: Gpu | str) -> Iterator[tuple[Call, str | None]]:
    """Yield each test call that has a token count for the kernel, with the reason if it cannot be checked."""
    test_inputs = op_spec(kernel.op).test_inputs
    for args in () if test_inputs is None else test_inputs(source):
        call = Call.bind(kernel.op, args)
        if kernel.tokens != ANY_TOKENS and call.tokens not in kernel.tokens:
            continue
        reason = unsupported_reason(kernel, call, gpu, ("experimental", "approximate"))
        if not isinstance(gpu, str) and gpu.is_interpreter and source.dtype == torch.bfloat16:
            reason = "Triton's interpreter computes bfloat16 wrongly"  # a user's kernel may be in Triton too
        yield call, reason


def _in_fp64(value: Any) -> Any:
    """Copy an argument, with fp64 in place of each compute dtype."""
    if isinstance(value, list | tuple):
        return [_in_fp64(item) for item in value]
    if isinstance(value, Tensor):
        return value.to(torch.float64, copy=True) if value.dtype in COMPUTE_DTYPES else value.clone()
    return torch.float64 if isinstance(value, torch.dtype) and value in COMPUTE_DTYPES else value


def _view_of(call: Call) -> object:
    return None if call.spec.args is None else call.spec.args.from_flat(call.args)


def _quantizer_of(call: Call) -> Quantizer[Tensor] | None:
    return getattr(_view_of(call), "quantizer", None)


def _depends_on_rounding(call: Call) -> bool:
    view = _view_of(call)
    if isinstance(view, ops.rope.QKRopeCacheArgs | ops.cache.KVWriteArgs):
        return view.k_cache.dtype in CODE_DTYPES
    return call.spec.op in ROUNDING_OPS or _quantizer_of(call) is not None


def _with_rounded_weights(args: FusedLinearArgs[Tensor], dtype: torch.dtype) -> FusedLinearArgs[Tensor]:
    """Dequantize the weights to `dtype`, as some kernels do. A gate would magnify that rounding by its up value."""
    format = parse_format(args.format)
    weights = [
        dequantize(weight, scale, zero, global_scale, format, args.x.shape[-1]).to(dtype)
        for weight, scale, zero, global_scale in zip(
            args.weights, args.scales, args.zeros, args.global_scales, strict=True
        )
        if scale is not None
    ]
    absent = [None] * len(weights)
    return args.replace(weights=weights, scales=absent, zeros=absent, global_scales=absent, format="")


def _results(function: Callable[..., object], call: Call) -> list[Tensor]:
    """Run a call, and return the tensors that it returns and those that it writes to."""
    returned = function(*call.args, **call.kwargs)
    written = [call.values[name] for name in written_parameters(call.spec.op)]
    return [torch.as_tensor(value) for value in tree_leaves([returned, written]) if value is not None]


def _expected_results(kernel: Kernel, call: Call, dtype: torch.dtype) -> list[Tensor]:
    """Run the op's body on copies of the arguments, in fp64 where that does not change its meaning."""
    op, body = kernel.op, call.spec.body
    values = list(call.values.values())
    if _depends_on_rounding(call):
        return _results(body, Call.bind(op, copy.deepcopy(values)))
    view = _view_of(call)
    if kernel.dequantizes and isinstance(view, FusedLinearArgs) and view.format and not view.x_format:
        values = list(_with_rounded_weights(view, dtype).flat())
    if op.namespace != NAMESPACE:
        with contextlib.suppress(Exception):  # another's op need not take fp64
            return _results(body, Call.bind(op, _in_fp64(values)))
        return _results(body, Call.bind(op, copy.deepcopy(values)))
    return _results(body, Call.bind(op, _in_fp64(values)))


@contextlib.contextmanager
def _fp32_sums() -> Iterator[None]:
    """Forbid cuBLAS to add partial sums in 16 bits. torch allows that by default, for eager as for our kernels."""
    settings = torch.backends.cuda.matmul
    with contextlib.ExitStack() as restore:
        for name in "allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction":
            if getattr(settings, name):
                restore.callback(setattr, settings, name, True)
                setattr(settings, name, False)
        yield


def _counted_rows(result: Tensor, counts: Tensor) -> Tensor:
    """Select the defined rows of a result in the masked layout. FP8 is selected as bytes, which indexing takes."""
    is_counted = torch.arange(result.shape[1], device=result.device) < counts[:, None]
    return result.view(torch.uint8)[is_counted].view(FP8) if result.dtype == FP8 else result[is_counted]


def _error(kernel: Kernel, call: Call, dtype: torch.dtype) -> float:
    """Return the worst error of a kernel's results on one call."""
    expected = _expected_results(kernel, call, dtype)
    with poisoned_outputs(), _fp32_sums():
        actual = _results(kernel.run, call)
    if len(actual) != len(expected):
        raise TensorcastError(f"kernel {kernel.name!r} gave {len(actual)} results in place of {len(expected)}")
    quantizer = _quantizer_of(call)
    tolerance = dtype if dtype in EPSILONS else torch.float32
    errors = []
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        if kernel.op in MASKED_OPS:
            got = _counted_rows(got, call.values["counts"])
            want = _counted_rows(want, call.values["counts"])
        qdtype = CODE_DTYPES.get(got.dtype)
        if quantizer is not None and index == 0:  # emulated codes have the compute dtype
            qdtype = parse_format(quantizer.format).qdtype
        errors.append(code_error(got, want, qdtype, tolerance) if qdtype else relative_error(got, want, tolerance))
    return max(errors, default=0.0)


def formats_of(kernel: Kernel) -> Sequence[str]:
    """Return the formats to check a kernel in: those that it names, or else those of its op's built-in kernels."""
    if kernel.formats is not None:
        return kernel.formats
    others = [other for other in op_spec(kernel.op).kernels if other.is_builtin]
    return list(dict.fromkeys(name for other in others for name in other.formats or ())) or [UNQUANTIZED]


def verify_kernel(kernel: Kernel, device: torch.device) -> Iterator[Verdict]:
    """Check a kernel in each of its compute dtypes and formats."""
    gpu = find_gpu(device)
    if isinstance(gpu, str) and kernel.is_builtin:
        raise TensorcastError(f"{gpu}; use an NVIDIA GPU, or set TRITON_INTERPRET=1")
    for dtype, format in itertools.product(kernel.dtypes or COMPUTE_DTYPES, formats_of(kernel)):
        errors = []
        note = "" if op_spec(kernel.op).test_inputs else "its op has no test inputs"
        for call, reason in calls_of(kernel, Source(dtype, format, device), gpu):
            if reason is None:
                errors.append(_error(kernel, call, dtype))
            else:
                note = reason
        worst = max(errors, default=0.0)
        if not errors and not note:
            worst = torch.inf
            note = "no test input has a token count that it takes"
        dtype_name = str(dtype).removeprefix("torch.")
        yield Verdict(op_label(kernel), kernel.name, dtype_name, format, len(errors), worst, note)


def _kernels_named(names: Collection[str]) -> list[Kernel]:
    """Return the kernels of some ops, which may be named as in "my.op", "my::op" or "torch.ops.my.op"."""
    kernels = all_kernels()
    labels = [name.replace("::", ".").removeprefix("torch.ops.").removeprefix(f"{NAMESPACE}.") for name in names]
    for label in labels:
        require_choice("op", label, dict.fromkeys(map(op_label, kernels)))
    chosen = [kernel for kernel in kernels if op_label(kernel) in labels]
    for kernel in chosen:
        if op_spec(kernel.op).test_inputs is None:
            raise TensorcastError(f"{op_label(kernel)} has no test inputs; give it some with register_test_inputs")
    return chosen


def verify_all(ops: Collection[str] = ()) -> list[Verdict]:
    """Check the kernels of the named ops, or all kernels, on the GPU or else on the CPU."""
    kernels = _kernels_named(ops) if ops else all_kernels()
    on_gpu = torch.cuda.is_available() and not is_interpreting()
    device = torch.device("cuda" if on_gpu else "cpu")
    return [verdict for kernel in kernels for verdict in verify_kernel(kernel, device)]


def compile_kernel(kernel: Kernel, gpu: Gpu, part: int = 0, parts: int = 1) -> list[CompiledKernel]:
    """Compile, without a GPU, what a built-in kernel launches on its bf16 test inputs.

    With `parts`, only one in that many calls is compiled, but at least one for each format. Each format takes the next
    `part`.
    """
    with compiling_for(gpu) as binaries:
        for turn, format in enumerate(formats_of(kernel), part):
            found = calls_of(kernel, Source(torch.bfloat16, format, torch.device("cpu")), gpu)
            calls = [call for call, reason in found if reason is None and not _has_empty_tensor(call)]
            if not calls:
                continue
            for call in calls[turn % min(parts, len(calls)) :: parts]:
                kernel.run(*call.args)
    return binaries


def _has_empty_tensor(call: Call) -> bool:
    return any(isinstance(value, Tensor) and value.numel() == 0 for value in call.args)
