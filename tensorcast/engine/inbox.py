"""Collects the requests and aborts that arrive between steps, from any thread, and sends them to the other ranks."""

import base64
import json
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import safetensors.torch

from tensorcast.config.parallel import ParallelConfig
from tensorcast.config.sampling import SamplingParams
from tensorcast.distributed import groups
from tensorcast.engine.intake import Intake
from tensorcast.engine.request import Request

LABEL = "the request"  # in errors
Command = Request | int  # a request to add, or the id of one to abort


class Inbox:
    """The first rank of a DP rank admits. What the other ranks put into their inbox is dropped."""

    def __init__(self, parallel: ParallelConfig, intake: Intake) -> None:
        self._parallel = parallel
        self._admits = groups.leads_dp_rank(parallel)
        self._intake = intake
        self._lock = threading.Lock()
        self._arrived: list[Command] = []
        self._agreed: deque[Command] = deque()  # those that every rank has

    def put(self, command: Command) -> None:
        if self._admits:
            with self._lock:
                self._arrived.append(command)

    def count_requests(self) -> int:
        with self._lock:
            return sum(isinstance(command, Request) for command in (*self._agreed, *self._arrived))

    def has_commands(self) -> bool:
        """Tell whether the next step has something to take. All ranks of the group must call it."""
        if not self._agreed:
            self._exchange()
        return bool(self._agreed)

    def drain(self, apply: Callable[[Command], None]) -> None:
        """Apply the commands in their order of arrival. All ranks of the group must call it.

        A command stays until `apply` has returned, so after an interrupt it is applied again.
        """
        self._exchange()
        while self._agreed:
            apply(self._agreed[0])
            self._agreed.popleft()

    def _exchange(self) -> None:
        with self._lock:
            arrived = self._arrived
            self._arrived = []
            self._agreed += arrived
        if self._parallel.ranks_per_dp_rank == 1:
            return
        message = json.dumps(list(map(_encode, arrived))).encode() if arrived else b""
        message = groups.broadcast_in_dp_rank(message, self._parallel)
        if message and not self._admits:
            self._agreed += list(map(self._decode, json.loads(message)))

    def _decode(self, entry: Any) -> Command:
        if isinstance(entry, int):
            return entry
        request_id, token_ids, params, cache_salt, pixels = entry
        images = None
        if pixels is not None:
            images = self._intake.images.read(token_ids, safetensors.torch.load(base64.b64decode(pixels)), LABEL)
        params = SamplingParams.from_json(params)
        return self._intake.request(
            request_id, LABEL, token_ids, params, was_accepted=True, cache_salt=cache_salt, images=images
        )


def _encode(command: Command) -> object:
    if isinstance(command, int):
        return command
    pixels = command.images and base64.b64encode(safetensors.torch.save(dict(command.images.inputs))).decode()
    return command.id, command.token_ids, command.params.to_json(), command.cache_salt, pixels
