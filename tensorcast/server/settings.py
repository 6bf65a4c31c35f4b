"""The server's settings and its fixed limits. Nothing here imports torch or a web framework."""

import ipaddress
from dataclasses import dataclass, field
from typing import Any

from tensorcast.config.engine_defaults import MAX_BATCH
from tensorcast.config.options import QuantConfig
from tensorcast.config.parallel import ParallelConfig
from tensorcast.config.speculative import Speculative

MAX_QUEUE = 1024  # by default, the sequences that may wait beside those that run
MAX_BODY_BYTES = 16 * 2**20
MAX_CHOICES = 128  # `n`
MAX_PROMPTS = 1024  # in one request for completions
MAX_CONSTRAINT_TOTAL = 2**22  # characters, over the prompts of a request, each of which takes a copy to the engine
MAX_MESSAGES = 8192
MAX_TOOLS = 128
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 256  # characters
MAX_STOP_TOKENS = 256
MAX_SALT_LENGTH = 1024
MAX_IMAGES = 16
MAX_PIXELS = 2**26  # over all the images of a request
CLIENT_TIMEOUT_S = 60  # for a client to send its body, or to take more of an answer


@dataclass(frozen=True)
class EngineSettings:
    """What each rank needs to make its engine."""

    model: str
    quant: QuantConfig | str | None = None
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    max_batch: int = MAX_BATCH
    cache_tokens: int | None = None
    prefill_chunk: int | None = None
    prefix_cache: bool = True
    images: bool = True  # whether a model with a vision tower keeps it
    speculative: Speculative | None = None


@dataclass(frozen=True)
class ServerSettings:
    """What the front end needs besides."""

    engine: EngineSettings
    model_names: tuple[str, ...]  # a request may give any of them; answers and metrics have the first
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    max_queue: int = MAX_QUEUE
    chat_template: str | None = None  # these two replace the tokenizer's
    response_template: dict[str, Any] | None = None

    @property
    def capacity(self) -> int:
        """The most sequences that the server holds at once, running or waiting."""
        return self.engine.max_batch * self.engine.parallel.data_parallel_size + self.max_queue


def is_loopback(host: str) -> bool:
    """Tell whether a name or an address can only mean this machine. No name is looked up."""
    try:
        return host.lower().rstrip(".") == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
