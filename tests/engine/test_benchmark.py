"""The engine's benchmarks on tiny models, so that no time on a GPU goes to their own faults."""

import pytest

from benchmarks.engine.__main__ import _rounds
from benchmarks.engine.cases import CASES, run_case
from benchmarks.speculation import acceptance, speed

TIMED = [name for name, case in CASES.items() if case.group not in ("startup", "compile")]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("names", [["cold-moe", "warm-moe"], ["compile-0.6b"], *([name] for name in TIMED)], ids=str)
def test_each_case_runs_and_finds_its_outputs_right(as_on_gpu, names, monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORCAST_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("tensorcast.engine.model_runner.ModelRunner.capture", lambda *_: None)  # it takes long
    for name in names:
        assert run_case(CASES[name], ["generate", "Engine"], tiny=True) == 0


def test_a_second_process_follows_a_first_and_only_compilations_run_side_by_side(tmp_path):
    rounds = _rounds(["served", "warm-8b"], tmp_path)
    assert rounds == [["cold-8b"], ["warm-8b"], ["compile-8b", "compile-32b"], ["served-8b"], ["served-32b"]]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu"])
def test_the_speculation_benchmark_forces_its_acceptance_and_finds_its_texts_right(as_on_gpu, capsys):
    _, is_right = speed.Timings("dflash", [2], tiny=True, has_plain=True).run(None)
    assert is_right and "FORCED: 4.00 tokens a step" in capsys.readouterr().out
    assert acceptance.run(tiny=True) and "| 100% |" in capsys.readouterr().out
