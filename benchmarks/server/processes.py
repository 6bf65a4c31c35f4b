"""Puts the server's front end and a client, each in a process of its own, before an engine in this one."""

import asyncio
import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import string
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, NamedTuple

from benchmarks.server.client import Load, Result, cpu_seconds, run_load

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# Its markers make the server look for reasoning in every chat, as it does for a model that thinks.
CHAT_TEMPLATE = "{# <think> #}{% for message in messages %}{{ message.content }}\n{% endfor %}Answer:"
SETTLE_S = 1  # for the requests that a load leaves behind to be aborted


class Served(NamedTuple):
    result: Result
    # CPU seconds for each token
    front_end_s: float
    engine_s: float
    client_s: float


def made_up_tokenizer(vocab_size: int) -> "PreTrainedTokenizerFast":
    """Return a byte-level tokenizer of short words, since a model with random weights has none."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    pieces = itertools.chain(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), words)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(pieces, range(vocab_size), strict=False)), []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT_TEMPLATE)


def _run_front_end(vocab_size: int, to_engine: Connection, to_client: Connection) -> None:
    from tensorcast.server.front_end import FrontEnd
    from tensorcast.server.model import TextTools
    from tensorcast.server.processes import bind
    from tensorcast.server.rendezvous import Rendezvous
    from tensorcast.server.settings import EngineSettings, ServerSettings

    tools = TextTools(made_up_tokenizer(vocab_size))
    rendezvous = Rendezvous()
    to_engine.send(rendezvous.variables)
    connections, engine = rendezvous.accept(1, lambda: None)
    front_end = FrontEnd(ServerSettings(EngineSettings("model"), ("model",)), tools, engine)
    with bind("127.0.0.1", 0) as listener:
        asyncio.run(front_end.serve(listener, connections, lambda: to_client.send(listener.getsockname()[1])))


def _run_client(loads: Sequence[Load], vocab_size: int, front_end: int, ports: Connection, results: Connection) -> None:
    rng = random.Random(1)
    pids = front_end, os.getppid(), os.getpid()
    served = []
    try:
        port = ports.recv()
        for load in loads:
            before = list(map(cpu_seconds, pids))
            tally = asyncio.run(run_load(port, load, vocab_size, rng))
            costs = [(cpu_seconds(pid) - start) / tally.num_tokens for pid, start in zip(pids, before, strict=True)]
            served.append(Served(tally.result(), *costs))
            time.sleep(SETTLE_S)
        results.send(served)
    finally:
        os.kill(front_end, signal.SIGTERM)


def over_http(loads: Sequence[Load], vocab_size: int, serve_engine: Callable[[], None]) -> list[Served]:
    """Run the loads through the front end. `serve_engine` connects to it, and returns once it has stopped."""
    context = multiprocessing.get_context("spawn")
    variables, ports, results = context.Pipe(False), context.Pipe(False), context.Pipe(False)
    with contextlib.ExitStack() as cleanup:
        front_end = context.Process(target=_run_front_end, args=(vocab_size, variables[1], ports[1]))
        front_end.start()
        cleanup.callback(front_end.kill)
        client = context.Process(target=_run_client, args=(loads, vocab_size, front_end.pid, ports[0], results[1]))
        client.start()
        cleanup.callback(client.kill)
        for _, sending_end in variables, ports, results:  # so that a process that fails is noticed
            sending_end.close()
        os.environ.update(variables[0].recv())
        serve_engine()
        return results[0].recv()
