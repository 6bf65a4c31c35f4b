"""The ops between the stages of a pipeline. They run over a group of `stages` ranks that lie `stride` apart.

`receive` and `broadcast` write into a tensor that the graph has allocated, so views of that tensor see the values.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tensorcast.distributed.groups import group
from tensorcast.ops.collectives import as_bytes
from tensorcast.ops.registry import InputSource, Traits, define

Pending = Callable[[], Tensor]


def _begin(kind: str, x: Tensor, peer: int, stages: int, stride: int, is_source: bool) -> Pending:
    """Start moving a tensor to or from the rank of stage `peer`."""
    dense = x.contiguous()
    wait = group(stages, stride, x.device).transfer(kind, as_bytes(dense), peer) if x.numel() else lambda: None

    def finish() -> Tensor:
        wait()
        return x if is_source or dense is x else x.copy_(dense)

    return finish


def begin_send(x: Tensor, to_stage: int, stages: int, stride: int) -> Pending:
    return _begin("send", x, to_stage, stages, stride, is_source=True)


def begin_receive(x: Tensor, from_stage: int, stages: int, stride: int) -> Pending:
    return _begin("receive", x, from_stage, stages, stride, is_source=False)


def begin_broadcast(x: Tensor, from_stage: int, stages: int, stride: int) -> Pending:
    return _begin("broadcast", x, from_stage, stages, stride, is_source=False)


def _inputs(*rest: int) -> Callable[[InputSource], Iterator[tuple[object, ...]]]:
    def inputs(draw: InputSource) -> Iterator[tuple[object, ...]]:
        yield draw(3, 8), *rest

    return inputs


def _nothing(*_: object) -> None:
    return None


@define(lambda x, stage: torch.empty_like(x), traits=Traits(needs_no_kernel=True), test_inputs=_inputs(1))
def enter_stage(x: Tensor, stage: int) -> Tensor:
    """Return x's values. It marks where they enter a stage, so that no fusion reaches across, and never runs."""
    return x.clone()


@define(_nothing, traits=Traits(begin=begin_send), test_inputs=_inputs(1, 2, 1))
def send(x: Tensor, to_stage: int, stages: int, stride: int) -> None:
    """Send x to another stage."""
    begin_send(x, to_stage, stages, stride)()


@define(_nothing, mutates=("x",), traits=Traits(begin=begin_receive), test_inputs=_inputs(0, 2, 1))
def receive(x: Tensor, from_stage: int, stages: int, stride: int) -> None:
    """Overwrite x with what another stage sends."""
    begin_receive(x, from_stage, stages, stride)()


@define(_nothing, mutates=("x",), traits=Traits(begin=begin_broadcast), test_inputs=_inputs(1, 2, 1))
def broadcast(x: Tensor, from_stage: int, stages: int, stride: int) -> None:
    """Overwrite x in every stage with the values that it has in one of them."""
    begin_broadcast(x, from_stage, stages, stride)()


TRANSFERS = send, receive, broadcast
