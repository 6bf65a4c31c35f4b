"""Users' extensions are part of the keys of cached traces, in memory and on disk."""

import json
import runpy
import threading

import pytest
import torch
from torch.utils import flop_counter

import tensorcast as tc
from tensorcast.config.options import Options
from tensorcast.estimator import trace_cache, trace_store
from tensorcast.estimator.model_spec import ModelSpec
from tests.helpers import run_python, tiny_config

CONFIG = tiny_config(num_hidden_layers=1)
STEP = {"batch": 3, "context": 5, "hardware": "h100"}
ATTENTION = "tensorcast.attention"
COST = """
import torch
import tensorcast as tc

handle = tc.register_cost(torch.ops.tensorcast.attention, lambda q, *_: tc.Cost(flops={} * q.shape[0]))
"""
REWRITE = """
import torch
import tensorcast as tc

handle = tc.register_rewrite(lambda x: x.cos(), lambda x: x.{}(-1), example_inputs=(torch.ones(2, 3, 4),), name="mine")
"""
# Prints the ops of an estimate without extensions, with each one that is given, and without any again.
NEXT_PROCESS = f"""
import json, runpy, sys
import tensorcast as tc

def ops():
    return {{op.name: op.flops for op in tc.estimate_step(sys.argv[1], **{STEP}).ops}}

found = [ops()]
assert "torch" not in sys.modules
tc.ops
for path in sys.argv[2:]:
    with runpy.run_path(path)["handle"]:
        found.append(ops())
assert "tensorcast.estimator.trace" not in sys.modules
print(json.dumps([*found, ops()]))
"""


def flops_by_op(model=CONFIG, **changes):
    return {op.name: op.flops for op in tc.estimate_step(model, **STEP | changes).ops}


@pytest.mark.slow
def test_registering_changing_and_removing_a_cost_or_a_rewrite_counts_in_this_process_and_the_next(traced, tmp_path):
    CONFIG.save_pretrained(tmp_path)
    plain = flops_by_op(tmp_path)
    sources = COST.format(7), COST.format(11), REWRITE.format("cumsum"), REWRITE.format("cumprod")
    paths = [tmp_path / f"extension{number}.py" for number in range(len(sources))]
    found = []
    for path, source in zip(paths, sources, strict=True):
        path.write_text(source)
        with runpy.run_path(str(path))["handle"]:
            found.append(flops_by_op(tmp_path))
    assert [ops[ATTENTION] for ops in found] == [7 * 3, 11 * 3, plain[ATTENTION], plain[ATTENTION]]
    assert [ops.keys() - plain.keys() for ops in found] == [set(), set(), {"aten.cumsum"}, {"aten.cumprod"}]

    with runpy.run_path(str(paths[0]))["handle"]:
        assert flops_by_op(tmp_path, batch=50)[ATTENTION] == 7 * 50
    assert flops_by_op(tmp_path) == plain and len(traced) == 5
    printed = run_python("-c", NEXT_PROCESS, str(tmp_path), *map(str, paths)).stdout
    assert json.loads(printed) == [plain, *found, plain]


def test_a_cost_that_branches_on_a_size_is_exact_and_fails_only_where_it_is_broken(traced):
    def cost(q, *_):
        if q.shape[0] == 13:
            return None
        return tc.Cost(flops=1 if q.shape[0] == 1 else min(q.shape[0], 40))

    with tc.register_cost(torch.ops.tensorcast.attention, cost):
        assert [flops_by_op(batch=batch)[ATTENTION] for batch in (3, 1, 2000)] == [3, 1, 40]
        with pytest.raises(tc.TensorcastError, match=r"^the cost function of tensorcast.attention must return"):
            flops_by_op(batch=13)
    assert len(traced) == 1 and not list(trace_store.ON_DISK.folder.glob("*"))


def key(**options):
    spec = ModelSpec(CONFIG.to_dict())
    return trace_cache.TraceCache(spec, Options(target="cost", hardware="h100", **options))._key


def test_every_kind_of_extension_changes_the_key_and_one_that_cannot_be_hashed_turns_the_cache_off():
    plain = key()
    keys = [plain, key(passes=[lambda module: None]), key(passes=[lambda module: module])]
    with tc.register_kernel(torch.ops.tensorcast.rms_norm, lambda x, *_: x):
        keys.append(key())
    with tc.register_sharding(torch.ops.aten.cumsum, "rowwise"):
        keys.append(key())
    flop_counter.register_flop_formula(torch.ops.aten.fft_fft)(lambda *_, **__: 5)
    keys.append(key())
    del flop_counter.flop_registry[torch.ops.aten.fft_fft]
    assert None not in keys and len(set(keys)) == len(keys) and key() == plain

    lock = threading.Lock()
    assert key(passes=[lambda module: lock.locked()]) is None
