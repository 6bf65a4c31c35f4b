"""One rank's process: it steps an engine for the front end, and does no work on text."""

import contextlib
import dataclasses
import itertools
import json
import os
import queue
import signal
import socket
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import safetensors.torch
import torch
from transformers import PreTrainedModel

from tensorcast.checkpoints.load import load
from tensorcast.config.constraints import CONSTRAINTS
from tensorcast.config.parallel import ParallelConfig
from tensorcast.config.sampling import SamplingParams
from tensorcast.distributed import groups
from tensorcast.engine.engine import Engine
from tensorcast.engine.intake import Intake
from tensorcast.engine.request import Logprobs, Output
from tensorcast.hf.configs import parse_config, takes_images
from tensorcast.hf.fields import find_fields
from tensorcast.hf.hub import pinned
from tensorcast.hf.processor import has_processor
from tensorcast.server.link import ADDRESS, AddRequest, Address, EngineInfo, EngineLoad, Link
from tensorcast.server.settings import EngineSettings
from tensorcast.tools.text import compute_dtype, tokenizer_of
from tensorcast.utils.errors import TensorcastError, first_line
from tensorcast.utils.gc_utils import freeze_heap

CONSTRAINT_THREADS = 2  # a constraint or an image can take seconds to add, for which other requests must not wait


def _pairs(rows: list[Logprobs] | None) -> list[list[tuple[int, float]]] | None:
    return None if rows is None else [list(row.items()) for row in rows]


class Worker:
    """Steps the engine in the calling thread, while another takes the front end's messages and adds requests.

    Ranks that step together must ask `has_work` equally often, and must not wait for a request inside a collective,
    which would time out. So they sleep until a message comes, and each "add" or "wake" starts exactly one round of
    steps on all of them.
    """

    def __init__(self, engine: Engine, link: Link, leads: bool) -> None:
        self._engine = engine
        self._link = link
        self._leads = leads
        self._keys: dict[int, int] = {}  # of the unfinished sequences, by the engine's id
        self._ids: dict[int, int] = {}  # the reverse
        self._recorded = threading.Condition()  # tells of a new entry in those
        self._started: set[int] = set()  # the ids of those that have had an output
        self._rounds: queue.SimpleQueue[bool] = queue.SimpleQueue()  # False ends the process
        self._aborts: queue.SimpleQueue[int] = queue.SimpleQueue()

    def run(self) -> None:
        threading.Thread(target=self._take_messages, name="tensorcast-link", daemon=True).start()
        while self._rounds.get():
            while self._engine.has_work():
                self._apply_aborts()
                outputs = self._engine.step()
                if self._leads:
                    self._link.send(["step", list(map(self._encode, outputs)), self._load()])

    def _apply_aborts(self) -> None:
        """Abort only what is unfinished. A step for nothing would put DP ranks that share layers out of turn."""
        while not self._aborts.empty():
            request = self._ids.get(self._aborts.get())
            if request is not None:
                self._engine.abort(request)

    def _encode(self, output: Output) -> tuple[Any, ...]:
        """Return the fields of a `SequenceOutput`, without those at its end that nearly all tokens lack."""
        is_first = output.request not in self._started
        if is_first:
            with self._recorded:  # the thread that has added it may not have got that far
                self._recorded.wait_for(lambda: output.request in self._keys)
            self._started.add(output.request)
        key = self._keys[output.request]
        if output.finish is not None:
            self._started.remove(output.request)
            del self._keys[output.request], self._ids[key]
        if not (is_first or output.logprobs or output.error):
            return key, output.tokens, output.finish
        stats = output.stats if is_first else None
        about_start = (stats.cached_tokens, stats.started_at - stats.queued_at) if stats else ()
        logprobs, prompt_logprobs = _pairs(output.logprobs), _pairs(output.prompt_logprobs)
        return key, output.tokens, output.finish, logprobs, output.error, prompt_logprobs, *about_start

    def _load(self) -> EngineLoad:
        stats = self._engine.stats
        usage = 1 - stats.free_blocks / stats.total_blocks
        totals = stats.prompt_tokens, stats.cached_tokens, stats.preemptions, stats.drafted, stats.accepted
        return EngineLoad(stats.running, stats.waiting, usage, *totals)

    def _take_messages(self) -> None:
        compilers = ThreadPoolExecutor(CONSTRAINT_THREADS, "tensorcast-constraints")
        try:
            while True:
                (kind, *fields), tensors = self._link.receive()
                if kind == "add":
                    request = AddRequest(*fields)
                    if tensors or any(name in request.params[0] for name in CONSTRAINTS):
                        compilers.submit(self._add, request, tensors)
                    else:
                        self._add(request, tensors)
                elif kind == "abort":
                    for key in fields[0]:
                        self._aborts.put(key)
                elif kind == "wake":
                    self._rounds.put(True)
                else:
                    compilers.shutdown()
                    self._rounds.put(False)
                    return
        except (EOFError, OSError):  # the front end is gone, and the other thread may be inside a collective
            os._exit(1)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def _add(self, request: AddRequest, tensors: bytes) -> None:
        """Add a request's sequences. If one is refused, the front end aborts the others."""
        refusal = None
        try:
            self._add_sequences(request, safetensors.torch.load(tensors) if tensors else {})
        except TensorcastError as error:
            refusal = str(error)
        except Exception as error:  # `add` changes nothing until it succeeds, so the other requests are safe
            refusal = f"the engine cannot take this request: {first_line(error)}"
        self._link.send(["added", request.first_key, len(request.prompts) * request.n, refusal])
        self._rounds.put(True)

    def _add_sequences(self, request: AddRequest, image_inputs: dict[str, torch.Tensor]) -> None:
        keys = itertools.count(request.first_key)
        for token_ids, fields in zip(request.prompts, request.params, strict=True):
            prompt: Any = {"input_ids": token_ids, **image_inputs} if image_inputs else token_ids
            params = SamplingParams.from_json(fields)
            for choice, key in zip(range(request.n), keys, strict=False):
                if choice and params.seed is not None:
                    params = dataclasses.replace(params, seed=params.seed + 1)
                request_id = self._engine.add(prompt, params, cache_salt=request.cache_salt)
                with self._recorded:
                    self._ids[key] = request_id
                    self._keys[request_id] = key
                    self._recorded.notify()


def _find_front_end(parallel: ParallelConfig) -> Address:
    """Return the front end's address. Under torchrun, only rank 0 has been told."""
    text = os.environ.get(ADDRESS, "").encode()
    if parallel.world_size > 1:
        groups.join(parallel, [torch.empty(0, device=groups.own_device())])
        text = groups.broadcast_bytes(text if groups.rank() == 0 else b"", parallel.world_size)
    return Address(*json.loads(text))


def _describe(model: PreTrainedModel, engine: Engine) -> EngineInfo:
    defaults = Intake(model, None, "Engine").resolve(SamplingParams(temperature=0), config_sampling=True)
    stops = sorted(engine.end_tokens), list(defaults.stop_strings or ())
    return EngineInfo(engine.max_length, *stops, defaults.max_new_tokens)


def _leave_signals_to_front_end(link: Link) -> None:
    """Keep stepping through a signal to the whole process group, so that the running requests can finish."""

    def report(*_: object) -> None:  # in a thread, because the handler may have interrupted a send
        threading.Thread(target=link.send, args=(["signal"],), daemon=True).start()

    signal.signal(signal.SIGINT, report)
    signal.signal(signal.SIGTERM, report)


def serve_engine(engine: Engine, info: EngineInfo, parallel: ParallelConfig) -> None:
    """Connect to the front end, and run its requests until it says to stop."""
    address = _find_front_end(parallel)
    link = Link(socket.create_connection((address.host, address.port)))
    freeze_heap()
    link.send(["hello", address.secret, groups.rank(), info])
    _leave_signals_to_front_end(link)
    try:
        Worker(engine, link, groups.leads_dp_rank(parallel)).run()
    except BaseException as error:
        with contextlib.suppress(OSError):  # at once, since a process with lost peers may be slow to exit
            link.send(["failed", first_line(error)])
        raise


def run_rank(settings: EngineSettings) -> None:
    """Load this rank's part of the model, and serve it."""
    device = groups.own_device()
    groups.check_world(settings.parallel)
    name = pinned(settings.model)
    whole_config, _ = parse_config(find_fields(name, built_in=False))
    images = settings.images and takes_images(whole_config) and has_processor(name)
    options: dict[str, Any] = {"quant": settings.quant, "parallel": settings.parallel}
    model = load(name, dtype=compute_dtype(device), device=device, images=images or None, **options)
    torch.seed()  # for requests without a seed; DP ranks must not draw the same ones
    sizes = settings.max_batch, settings.cache_tokens, settings.prefill_chunk
    engine = Engine(model, *sizes, settings.prefix_cache, settings.speculative, tokenizer=tokenizer_of(name))
    with contextlib.suppress(TensorcastError):  # a constrained request then gets that error
        engine.prepare_constraints()
    serve_engine(engine, _describe(model, engine), settings.parallel)
