"""Times cases against their peers. Contenders share one copy of the weights, compile side by side, and run in turn."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tabulate import tabulate

from tensorcast.bench.contenders import CONTENDERS, Case, exact_logits, serve
from tensorcast.cost.hardware import PROFILES
from tensorcast.cost.results import show_bytes, show_seconds
from tensorcast.errors import TensorcastError, first_line, require_choice
from tensorcast.estimates import check_step, estimate_step
from tensorcast.models.configs import build_model, find_config

# The shares of the datasheet's rates that the best kernels reach, from an H100: streaming, cuBLAS and attention.
STREAM, PRODUCT, ATTENTION = 3.05 / 3.35, 731 / 989, 500 / 989
ERROR_LIMIT = 1.5  # times the baseline's distance from fp32


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise TensorcastError("bench needs a CUDA GPU; tensorcast estimate works without one")


def _bounds(case: Case, lookup_bytes: int) -> dict[str, Any]:
    """The prediction, and the floor: weights and live cache streamed once, or the products at the best known rates."""
    device = torch.cuda.get_device_name().lower().replace(" ", "")
    gpu = next((profile for name, profile in PROFILES.items() if name in device), None)
    if gpu is None:
        return {"predicted_s": None, "floor_s": None}
    found = estimate_step(**dataclasses.asdict(case), hardware=gpu)
    attention = sum(op.flops for op in found.ops if "attention" in op.name)
    rate = (case.quant == "fp8" and gpu.fp8) or gpu.bf16
    compute = (found.flops - attention) / (PRODUCT * rate) + attention / (ATTENTION * gpu.bf16)
    read = found.memory.weights - lookup_bytes + found.memory.kv_cache
    return {"predicted_s": found.latency_s, "floor_s": max(read / (STREAM * gpu.bandwidth), compute)}


def _lookup_bytes(model: Any) -> int:
    table = model.get_input_embeddings().weight
    return 0 if table is model.get_output_embeddings().weight else table.nbytes


def _work(name: str, model: Any, case: Case, pipe: Any) -> None:
    try:
        serve(name, model, case, pipe)
    except Exception as error:
        pipe.send({"error": f"{type(error).__name__}: {first_line(error)}"})
        raise


def _receive(pipe: Any) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        return {"error": "its process ended"}


def _distance(logits: Any, exact: Any) -> float:
    return float(np.linalg.norm(logits - exact) / np.linalg.norm(exact))


def _finish(ready: dict[str, Any], pipe: Any, exact: Any, weight_bytes: int) -> dict[str, Any]:
    if "error" in ready:
        return ready
    row = {
        "startup_s": ready["startup_s"],
        "peak_bytes": ready["peak"] + weight_bytes,
        "distance": _distance(ready["logits"], exact),
    }
    if "baseline" in ready:
        row["baseline_distance"] = _distance(ready["baseline"], exact)
        if not row["distance"] <= max(ERROR_LIMIT * row["baseline_distance"], 1e-5):
            return row | {
                "error": f"its logits are over {ERROR_LIMIT} times as far from fp32 as PyTorch's, so it is not timed"
            }
    pipe.send("go")
    answer = _receive(pipe)
    return row | (answer if isinstance(answer, dict) else {"latency_s": answer})


def compare(jobs: Sequence[tuple[Case, Sequence[str]]]) -> list[dict[str, Any]]:
    """For each case and its peers: the bounds, and each contender's time, start-up, peak memory and error."""
    for case, peers in jobs:
        check_step(case.batch, case.tokens, case.context)
        for peer in peers:
            require_choice("peer", peer, list(CONTENDERS)[1:])
    require_gpu()
    torch.manual_seed(0)
    models = {
        key: build_model(find_config(*key), "cuda").requires_grad_(False)
        for key in dict.fromkeys((c.model, c.layers) for c, _ in jobs)
    }
    spawn = torch.multiprocessing.get_context("spawn")
    processes, pipes = [], {}
    try:
        for case, peers in jobs:
            for name in dict.fromkeys(("tensorcast", *peers)):
                pipes[case, name], theirs = spawn.Pipe()
                processes.append(
                    spawn.Process(target=_work, args=(name, models[case.model, case.layers], case, theirs))
                )
                processes[-1].start()
                theirs.close()
        results, exact = {}, {}
        for case, _ in jobs:
            with torch.no_grad():
                exact[case] = exact_logits(models[case.model, case.layers], case)
            torch.cuda.empty_cache()
            bounds = _bounds(case, _lookup_bytes(models[case.model, case.layers]))
            results[case] = {
                **dataclasses.asdict(case),
                "gpu": torch.cuda.get_device_name(),
                **bounds,
                "contenders": {},
            }
        ready = {key: _receive(pipe) for key, pipe in pipes.items()}
        for (case, name), pipe in pipes.items():
            weights = sum(p.nbytes for p in models[case.model, case.layers].parameters())
            results[case]["contenders"][name] = _finish(ready[case, name], pipe, exact[case], weights)
        return list(results.values())
    finally:
        for process in filter(lambda process: process.pid, processes):
            process.terminate()
            process.join()


def show_results(result: dict[str, Any]) -> str:
    floor, ours = result["floor_s"], result["contenders"]["tensorcast"].get("latency_s")
    rows, problems = [], []
    for name, row in result["contenders"].items():
        if seconds := row.get("latency_s"):
            ratios = [f"{seconds / base:.2f}x" if base else "" for base in (floor, ours)]
            rows.append(
                (
                    name,
                    show_seconds(seconds),
                    *ratios,
                    f"{row['distance']:.2%}",
                    show_bytes(row["peak_bytes"]),
                    f"{row['startup_s']:.0f} s",
                )
            )
        else:
            problems.append(f"{name}: {row['error']}")
    if floor:
        rows += [("floor", show_seconds(floor)), ("prediction", show_seconds(result["predicted_s"]))]
    else:
        problems.append("This GPU has no profile, so there is no floor and no prediction.")
    case = ", ".join(
        f"{key} {result[key]}" for key in ("batch", "tokens", "context", "quant", "layers") if result[key] is not None
    )
    table = tabulate(
        rows, ("", "time", "of floor", "of ours", "from fp32", "peak memory", "start-up"), stralign="right"
    )
    return "\n".join([f"{result['model']} on {result['gpu']}: {case}", table, *problems])
