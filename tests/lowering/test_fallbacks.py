"""An op without a kernel warns once, leaves the rest of its step a CUDA graph, and makes its estimate incomplete."""

import contextlib
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tensorcast as tc
from tensorcast.kernels.gpu import example_gpu, launching_for
from tensorcast.kernels.registry import kernels_of
from tensorcast.lowering import cuda_graph_pools, fallbacks, kernel_selection
from tensorcast.lowering.step import CompiledStep
from tensorcast.lowering.user_ops import _waits_for_values, _Watcher
from tensorcast.ops.dispatch import dispatch
from tensorcast.ops.registry import our_specs
from tensorcast.testing import compile_and_report
from tensorcast.tools.verify.cases import Source
from tests.helpers import CLOSE, each_alone, random_prompts, tiny_config, tiny_model


class RecordedGraph(TorchDispatchMode):
    """Stands in for a CUDA graph: it replays ATen ops on the tensors of the capture, and rejects reads on the host."""

    def capture_begin(self, **_):
        self.calls = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def pool(self):
        return 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not _waits_for_values(op, args, kwargs or {}), op
        result = op(*args, **kwargs or {})
        if not op.is_view and "empty" not in op.name() and "set_" not in op.name():
            self.calls.append((op, args, kwargs or {}, result))
        return result

    def replay(self):
        with torch.inference_mode():
            for op, args, kwargs, result in self.calls:
                for kept, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                    if kept is not None:
                        kept.copy_(new)


@pytest.fixture
def pieces(device, monkeypatch):
    """Return the list of how many CUDA graphs each capture has. On a CPU, they are `RecordedGraph`s."""
    counts = []
    replayer = cuda_graph_pools.PiecewiseCapture.replayer
    monkeypatch.setattr(
        cuda_graph_pools.PiecewiseCapture, "replayer", lambda self: counts.append(len(self.graphs)) or replayer(self)
    )
    if device == "cpu":
        monkeypatch.setattr(CompiledStep, "wants_cuda_graphs", True)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", RecordedGraph)
        monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: (0, 0))
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr(cuda_graph_pools, "current_stream", lambda index: 0)
        monkeypatch.setattr(cuda_graph_pools, "_capture_stream", lambda device, stream: None)
    return counts


@pytest.mark.filterwarnings("ignore:.*without a kernel")
def test_the_engine_replays_the_rest_of_a_step_around_attention_without_a_kernel(device, pieces):
    model = tiny_model("qwen3", head_dim=520, num_attention_heads=2, tie_word_embeddings=False).to(device)
    model.get_input_embeddings().weight.data.normal_()
    prompts = random_prompts(5, 9)
    assert tc.generate(model, prompts, 6) == each_alone(model, prompts, 6)
    (report,) = model._tensorcast_for_generate.backend.reports
    assert report.replays >= 4 and set(pieces) == {3}
    assert not [skip for skip in report.skipped if "CUDA graph" in skip.reason]


def test_a_compiled_call_is_replayed_around_experts_without_a_kernel(device, pieces):
    layer = tiny_model("qwen3_moe", num_hidden_layers=1, experts_implementation="batched_mm").model.layers[0].to(device)

    def block(x):
        return layer.mlp(layer.input_layernorm(x)).tanh() * 2

    backend = tc.get_backend(disable="kernels")
    compiled = torch.compile(block, backend=backend)
    for x in torch.randn(4, 1, 5, 64, device=device):
        torch.testing.assert_close(compiled(x), block(x), **CLOSE)
    assert (backend.reports[0].replays, pieces) == (3, [2])


def wide_attention(q):
    return F.scaled_dot_product_attention(q, q, q) + F.scaled_dot_product_attention(q, q, q * 2)


def test_an_op_without_a_kernel_warns_once_on_a_gpu(device, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(fallbacks, "_warned", set())
    as_gpu = contextlib.nullcontext()
    if device == "cpu":
        monkeypatch.setattr(kernel_selection, "device_of", lambda node: torch.device("cuda"))
        as_gpu = launching_for(example_gpu(90), lambda launch: None)
    with warnings.catch_warnings(record=True) as caught, as_gpu:
        warnings.simplefilter("always")
        for size in 512, 520, 520:
            compile_and_report(wide_attention, torch.randn(1, 2, 3, size, device=device).half())
    (message,) = [str(warning.message) for warning in caught if "without a kernel" in str(warning.message)]
    assert "tensorcast.attention" in message and "the head size is above 512" in message


@pytest.mark.parametrize(
    ("size", "engine", "complete"), [(512, "tensorcast", 1), (520, "tensorcast", 0), (520, "vllm", 1)]
)
def test_an_estimate_of_our_engine_is_incomplete_with_an_op_without_a_kernel(size, engine, complete):
    estimate = tc.estimate(wide_attention, torch.randn(1, 2, 3, size).half(), hardware="h100", engine=engine)
    assert estimate.complete == bool(complete)
    assert ("tensorcast.attention has no kernel" in estimate.summary()) != bool(complete)


@pytest.mark.slow
def test_a_serving_estimate_is_incomplete_with_an_op_without_a_kernel():
    config = tiny_config("qwen3", head_dim=520)
    estimate = tc.estimate_serving(config, hardware="h100", input_len=64, output_len=16, batch=2, engine="tensorcast")
    assert not estimate.complete and any("has no kernel" in note for note in estimate.notes)


@pytest.mark.slow
def test_every_body_that_does_not_declare_a_read_on_the_host_can_be_captured():
    """`dispatch` reads the routes only in steps that are never captured."""
    for spec in our_specs():
        if spec.traits.is_collective or spec.traits.body_syncs or spec.op is dispatch:
            continue
        kernels = kernels_of(spec.op)
        for format in (kernels[-1].formats if kernels else None) or ["none"]:
            for args in itertools.islice(spec.test_inputs(Source(torch.float32, format, torch.device("cpu"))), 4):
                with _Watcher(torch.device("cpu")) as watcher:
                    spec.body(*args)
                assert not watcher.problems, spec.op
