"""The pipeline pass, on small modules whose ranks are threads."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tensorcast as tc
from tensorcast.distributed.cuda_graph_sync import CAPTURE, EAGER, CudaGraphSync
from tensorcast.ops import stages
from tensorcast.testing import assert_matches_eager, run_ranks
from tests.helpers import CLOSE, randomize, slow_except

WIDTH = 16


def pipeline(stages, **more):
    return tc.ParallelConfig(pipeline_parallel_size=stages, **more)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class PostNorm(Layer):
    def forward(self, x):
        return self.norm(x + self.down(self.up(x).relu()))


class Stack(nn.Module):
    def __init__(self, count, layer=Layer):
        super().__init__()
        self.anything = nn.ModuleList(layer() for _ in range(count))

    def forward(self, x):
        for layer in self.anything:
            x = layer(x)
        return x


class Skips(Stack):
    """The last layer reads the first one's result, and the caller gets a view of the second one's."""

    def forward(self, x):
        first = self.anything[0](x)
        second = self.anything[1](first)
        return self.anything[2](second + 1) * first.flip(0), second.t()[1:], x.sum()


class WritesInputs(Stack):
    """Every layer adds to one of the caller's tensors, and the next reads it."""

    def forward(self, x, total):
        before = total * 2
        for layer in self.anything:
            x = layer(x + total[0])
            total[0].add_(x)
        total[1].add_(1)
        return x + before[0]


class WritesStream(Stack):
    def forward(self, x):
        x = self.anything[0](x)
        row = x[0]
        for layer in self.anything[1:]:
            x += layer(x)
        return row, x


class Loops(Stack):
    def forward(self, x):
        return super().forward(super().forward(x))


class Transposes(Stack):
    def forward(self, x):
        for layer in self.anything:
            x = layer(x.transpose(0, 1))
        return x


class Breaks(Stack):
    def forward(self, x):
        x = super().forward(x)
        torch._dynamo.graph_break()
        return self.anything[0].up(x)


def matching_reports(model, *args, parallel, **options):
    def check(_):
        return assert_matches_eager(copy.deepcopy(model), *copy.deepcopy(args), parallel=parallel, **CLOSE, **options)

    return run_ranks(parallel.world_size, check)


def layers_run(report):
    read = [node.meta for node in report.graphs["pipeline"].graph.find_nodes(op="placeholder") if node.users]
    return sorted({int(meta["name"].split(".")[1]) for meta in read if meta.get("role") == "parameter"})


def test_each_stage_runs_its_own_layers_and_hands_on_one_tensor():
    model, x = randomize(Stack(5)), torch.randn(3, WIDTH)
    reports = matching_reports(model, x, parallel=pipeline(3), dynamic=True)
    assert [layers_run(report) for report in reports] == [[0, 1], [2, 3], [4]]
    assert [dict(report.applied["pipeline"]) for report in reports] == [
        {"send": 1, "broadcast": 1},
        {"receive": 1, "send": 1, "broadcast": 1},
        {"receive": 1, "broadcast": 1},
    ]
    assert {report.count("tensorcast.enter_stage", after="fuse") for report in reports} == {2}
    assert not any(report.count("tensorcast.enter_stage") for report in reports)


@pytest.mark.slow
def test_the_stage_is_dumped(tmp_path):
    matching_reports(randomize(Stack(2)), torch.randn(3, WIDTH), parallel=pipeline(2), dump_dir=tmp_path)
    texts = [path.read_text() for path in tmp_path.rglob("*pipeline*") if path.suffix in (".txt", ".py")]
    assert any("tensorcast.send" in text for text in texts) and any("tensorcast.receive" in text for text in texts)


@pytest.mark.parametrize("kind", slow_except([Skips, WritesInputs, WritesStream, Loops], WritesInputs))
def test_values_and_writes_cross_the_stages(kind):
    args = [torch.randn(3, WIDTH), torch.randn(2, 3, WIDTH)][: 1 + (kind is WritesInputs)]
    reports = matching_reports(randomize(kind(3)), *args, parallel=pipeline(3))
    assert layers_run(reports[0]) == [0] and layers_run(reports[1]) == [1]


@pytest.mark.slow
def test_a_layer_that_ends_with_a_norm_keeps_it():
    model = randomize(Stack(6, PostNorm))
    x = torch.randn(3, WIDTH)
    expected = model(x)

    def held(_):
        own = tc.prepare(copy.deepcopy(model), parallel=pipeline(2), example_inputs=x)
        torch.testing.assert_close(own(x), expected, **CLOSE)
        return {name.split(".")[1] for name, weight in own.named_parameters() if not weight.is_meta}

    assert run_ranks(2, held) == [set("012"), set("345")]


@pytest.mark.slow
def test_stages_that_freed_different_weights_cut_the_same_graph():
    model, x = randomize(Transposes(4)), torch.randn(4, 3, WIDTH)

    def graph_before_the_cut(_):
        own = tc.prepare(copy.deepcopy(model), parallel=pipeline(3), example_inputs=x)
        torch.testing.assert_close(own(x), model(x), **CLOSE)
        program = tc.reports(own)[-1].programs["fuse"]
        return program.top.code, *(block.code for block in program.blocks.values())

    assert len(set(run_ranks(3, graph_before_the_cut))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"sequence_parallel": True}, {"world_size": 8}])
def test_stages_are_split_by_tensor_parallelism(more):
    parallel = pipeline(2, tensor_parallel_size=2, **more)
    reports = matching_reports(randomize(Stack(4)), torch.randn(2, 5, WIDTH), parallel=parallel)
    assert [layers_run(report) for report in reports[:4]] == [[0, 1], [0, 1], [2, 3], [2, 3]]
    sums = "tensorcast.reduce_scatter" if parallel.sequence_parallel else "tensorcast.all_reduce"
    assert {report.count(sums) for report in reports} == {2}


@pytest.mark.slow
def test_weights_in_a_plain_list_are_layers_too():
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList(torch.randn(WIDTH, WIDTH) / 4 for _ in range(4))

        def forward(self, x):
            for weight in self.weights:
                x = (x @ weight).tanh()
            return x

    reports = matching_reports(Plain(), torch.randn(3, WIDTH), parallel=pipeline(2))
    assert [report.count("aten.tanh") for report in reports] == [2, 2]


@pytest.mark.slow
def test_a_graph_with_too_few_layers_runs_whole_and_says_so():
    model, x = randomize(Breaks(2)), torch.randn(3, WIDTH)

    def compiled(_):
        backend = tc.get_backend(parallel=pipeline(2))
        torch.testing.assert_close(torch.compile(model, backend=backend)(x), model(x), **CLOSE)
        return backend.reports

    with pytest.warns(UserWarning, match="every stage runs this graph whole"):
        (first, last), _ = run_ranks(2, compiled)
    assert first.count("tensorcast.send") == 1 and not last.count("tensorcast.send")
    assert any("every stage runs this graph whole" in skip.reason for skip in last.skipped)
    with pytest.warns(UserWarning), pytest.raises(tc.TensorcastError, match=r"nothing to divide.*this model has 2"):
        run_ranks(3, lambda _: tc.prepare(Stack(2), parallel=pipeline(3), example_inputs=x))


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [pipeline(2), pipeline(1, tensor_parallel_size=2)])
def test_ranks_that_name_the_backend_each_get_their_own_graph(parallel):
    model, x = randomize(Stack(2)), torch.randn(3, WIDTH)
    found = run_ranks(2, lambda _: torch.compile(model, backend="tensorcast", options={"parallel": parallel})(x))
    torch.testing.assert_close(found, [model(x)] * 2, **CLOSE)


def test_the_ops_move_strided_tensors():
    values = torch.randn(3, 5)

    def move(rank):
        sent, shared = (values.clone() if rank == source else torch.zeros(5, 3).t() for source in (0, 1))
        stages.receive(sent, 0, 2, 1) if rank else stages.send(sent, 1, 2, 1)
        stages.broadcast(shared, 1, 2, 1)
        return sent.tolist(), shared.tolist()

    assert run_ranks(2, move) == [(values.tolist(), values.tolist())] * 2
    with pytest.raises(tc.TensorcastError, match="1 never came to its send"):
        run_ranks(2, lambda rank: rank or stages.send(values, 1, 2, 1))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.integers(1, 40), st.integers(1, 12), st.sets(st.integers(1, 39), max_size=20))
def test_the_stages_cover_the_layers_in_order(layers, count, tied):
    config = pipeline(count)
    if count > len(set(range(layers)) - tied):
        with pytest.raises(tc.TensorcastError, match=f"sizes up to {len(set(range(layers)) - tied)} work"):
            config.stage_layers(layers, tied)
        return
    parts = config.stage_layers(layers, tied)
    assert len(parts) == count and [layer for part in parts for layer in part] == list(range(layers))
    assert all(parts) and tied.isdisjoint(part.start for part in parts)
    sizes = list(map(len, config.stage_layers(layers)))
    assert max(sizes) - min(sizes) <= 1 and sizes[-1] == min(sizes)


def test_the_ranks_of_a_stage_are_consecutive():
    config = pipeline(2, tensor_parallel_size=2, expert_parallel_size=4, world_size=16)
    assert (config.stage_size, config.replica_size, config.data_parallel_size) == (4, 8, 4)
    assert [config.stage_of(rank) for rank in range(16)] == ([0] * 4 + [1] * 4) * 2
    assert [config.dp_rank_of(rank) for rank in range(16)] == [0, 0, 1, 1] * 2 + [2, 2, 3, 3] * 2
    with pytest.raises(tc.TensorcastError, match="needs a world_size of 16 or a multiple of it, not 8"):
        pipeline(2, tensor_parallel_size=8, world_size=8)
    for size in 0, 1.5, True, "2":
        with pytest.raises(tc.TensorcastError, match="pipeline_parallel_size"):
            pipeline(size)
    with pytest.raises(tc.TensorcastError, match="a pipeline needs the stages"):
        tc.get_backend(parallel=pipeline(2), disable="pipeline")


def test_the_stages_of_a_dp_rank_agree_on_cuda_graphs_apart_from_other_dp_ranks():
    config = pipeline(2, tensor_parallel_size=2, mlp_tensor_parallel_size=4)
    sync = CudaGraphSync(2, 1.0, config)
    modes = run_ranks(8, lambda rank: sync.agree(EAGER if rank == 5 else CAPTURE))
    assert [mode for mode, _ in modes] == [EAGER, EAGER, CAPTURE, CAPTURE] * 2
    assert len({modes[rank] for rank in (2, 3, 6, 7)}) == 1
