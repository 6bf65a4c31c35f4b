"""Times cases against their peers. Contenders share one copy of the weights, compile side by side, and run in turn."""

import contextlib
import multiprocessing.connection
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from tabulate import tabulate

from tensorcast.bench.contenders import CONTENDERS, Case, exact_logits, serve
from tensorcast.cost.hardware import find_hardware, name_of_card
from tensorcast.cost.results import show_bytes, show_seconds
from tensorcast.errors import TensorcastError, first_line, require_choice
from tensorcast.estimates import check_step, estimate_step
from tensorcast.formats import SCHEMES
from tensorcast.models.configs import build_model, find_config
from tensorcast.options import Options

# The shares of the datasheet's rates that the best kernels reach, from an H100: streaming, cuBLAS and attention.
STREAM, PRODUCT, ATTENTION = 3.05 / 3.35, 731 / 989, 500 / 989
ERROR_LIMIT = 1.5  # times the baseline's distance from fp32


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise TensorcastError("bench needs a CUDA GPU; tensorcast estimate works without one")


def _bounds(case: Case, lookup_bytes: int) -> dict[str, Any]:
    """The prediction, and the floor: weights and live cache streamed once, or the products at the best known rates."""
    if (name := name_of_card(torch.cuda.get_device_name())) is None:
        return {"error": "this GPU has no profile"}
    gpu = find_hardware(name)
    fields: Any = vars(case) | {"quant": case.quant or "none"}
    found = estimate_step(**fields, hardware=gpu)
    attention = sum(op.flops for op in found.ops if "attention" in op.name)
    rate = (case.quant in ("fp8", "fp8_block", "w8a8") and gpu.fp8) or gpu.bf16
    compute = (found.flops - attention) / (PRODUCT * rate) + attention / (ATTENTION * gpu.bf16)
    read = min(found.memory.weights - lookup_bytes + found.memory.kv_cache, found.bytes)  # some experts are idle
    return {"predicted_s": found.latency_s, "floor_s": max(read / (STREAM * gpu.bandwidth), compute)}


def _lookup_bytes(model: Any) -> int:
    table = model.get_input_embeddings().weight
    return 0 if table is model.get_output_embeddings().weight else table.nbytes


def _work(pipe: Any) -> None:
    """The model arrives after the start, or the parent would wait for each process to import torch."""
    try:
        name, given, case = pipe.recv()
        pipe.send(_bounds(case, given)) if name == "bounds" else serve(name, given, case, pipe)
    except EOFError:
        pass  # it was not given a turn
    except Exception as error:
        pipe.send({"error": f"{type(error).__name__}: {first_line(error)}"})
        raise


@contextlib.contextmanager
def _workers(keys: Sequence[Any]) -> Iterator[dict[Any, Any]]:
    spawn, pipes, processes = torch.multiprocessing.get_context("spawn"), {}, []
    with contextlib.ExitStack() as started:
        for key in keys:
            pipes[key], theirs = spawn.Pipe()
            process = spawn.Process(target=_work, args=(theirs,))
            process.start()
            theirs.close()
            started.callback(process.join)
            started.callback(process.terminate)
            processes.append(process)
        yield pipes
        for pipe in pipes.values():
            pipe.close()
        for process in processes:
            process.join(10)


def _receive(pipe: Any) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        return {"error": "its process ended"}


def _distance(logits: Any, exact: Any) -> float:
    return float(np.median(np.linalg.norm(logits - exact, axis=1) / np.linalg.norm(exact, axis=1)))


def _mistrust(row: dict[str, Any], rounding: float, case: Case) -> str | None:
    """Quantizing moves a random model's logits so far that only the same graph on other kernels says much."""
    if not row["distance"] <= max(ERROR_LIMIT * row["baseline_distance"], 1e-5):
        return f"over {ERROR_LIMIT} times as far from fp32 as PyTorch's"
    scheme = SCHEMES.get(case.quant)  # a QuantConfig may quantize activations
    noise = rounding if scheme and not scheme.activations.element else row["baseline_distance"]
    if case.quant and not row["from_baseline"] <= max(min(ERROR_LIMIT * 2**0.5 * noise, 1), 1e-5):
        return f"{row['from_baseline']:.0%} from those of the ops' PyTorch bodies"
    return None


def _finish(case: Case, ready: dict[str, Any], pipe: Any, exact: Any, weight_bytes: int) -> dict[str, Any]:
    if "error" in ready:
        return ready
    row = {
        "startup_s": ready["startup_s"],
        "peak_bytes": ready["peak"] + weight_bytes,
        "distance": _distance(ready["logits"], exact),
    }
    if "baseline" in ready:
        row["baseline_distance"] = _distance(ready["baseline"], exact)
        row["from_baseline"] = _distance(ready["logits"], ready["baseline"])
        if reason := _mistrust(row, _distance(ready["eager"], exact), case):
            return row | {"error": f"its logits are {reason}, so it is not timed"}
    pipe.send("go")
    answer = _receive(pipe)
    return row | (answer if isinstance(answer, dict) else {"latency_s": answer})


def compare(jobs: Sequence[tuple[Case, Sequence[str]]]) -> Iterator[dict[str, Any]]:
    """Each case as it is timed: the bounds, and each contender's time, start-up, peak memory and error."""
    for case, peers in jobs:
        check_step(case.batch, case.tokens, case.context)
        for peer in peers:
            require_choice("peer", peer, list(CONTENDERS)[1:])
        if Options(quant=case.quant).kv_cache:
            raise TensorcastError("bench goes through torch.compile, which keeps the KV cache in its own type")
    require_gpu()
    configs = {(case.model, case.layers): find_config(case.model, case.layers) for case, _ in jobs}
    keys = [(case, name) for case, peers in jobs for name in dict.fromkeys(("bounds", "tensorcast", *peers))]
    with _workers(keys) as pipes, torch.no_grad():
        torch.manual_seed(0)
        built = {key: build_model(config, "cuda").requires_grad_(False) for key, config in configs.items()}
        models = {case: built[case.model, case.layers] for case, _ in jobs}
        exact = {case: exact_logits(model, case) for case, model in models.items()}
        torch.cuda.empty_cache()
        for (case, name), pipe in pipes.items():
            pipe.send((name, _lookup_bytes(models[case]) if name == "bounds" else models[case], case))
        ready, waiting = {}, {pipe: key for key, pipe in pipes.items()}
        while waiting:
            for pipe in multiprocessing.connection.wait(list(waiting)):
                case, name = key = waiting.pop(pipe)
                ready[key] = _receive(pipe)
                print(f"{len(ready)} of {len(keys)} ready: {name}, {case.model}", file=sys.stderr, flush=True)
        for case, model in models.items():
            weights = sum(parameter.nbytes for parameter in model.parameters())
            own = [key for key in keys if key[0] == case and key[1] != "bounds"]
            rows = {key[1]: _finish(case, ready[key], pipes[key], exact[case], weights) for key in own}
            bounds = {"predicted_s": None, "floor_s": None} | ready[case, "bounds"]
            yield {**vars(case), "gpu": torch.cuda.get_device_name(), **bounds, "contenders": rows}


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
        if result["quant"] and "from_baseline" in row:
            problems.append(f"Our logits are {row['from_baseline']:.2%} from those of the ops' PyTorch bodies.")
    if floor:
        rows += [("floor", show_seconds(floor)), ("prediction", show_seconds(result["predicted_s"]))]
    else:
        problems.append(f"There is no floor and no prediction: {result['error']}")
    case = ", ".join(
        f"{key} {result[key]}" for key in ("batch", "tokens", "context", "quant", "layers") if result[key] is not None
    )
    table = tabulate(
        rows, ("", "time", "of floor", "of ours", "from fp32", "peak memory", "start-up"), stralign="right"
    )
    return "\n".join([f"{result['model']} on {result['gpu']}: {case}", table, *problems])
