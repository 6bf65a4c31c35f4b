"""Fuses what lies between the projections and the attention of a diffusion transformer.

That is a norm of each head, RoPE in fp32, and the concatenation of the text and the image stream, in any order that
models use. Each operand of attention is read as one or two streams, each with its own norm weights and RoPE tables.
"""

from typing import NamedTuple

import torch
from torch.fx import Node

from tensorcast.config.kernel_choice import MAX_ROPE_HEAD_SIZE
from tensorcast.graph.aliasing import aliased_input, root_of, written_by
from tensorcast.graph.meta import meta_of
from tensorcast.graph.nodes import (
    Size,
    alike,
    arg,
    aten,
    axis_order,
    dtype_of,
    fake_tensor,
    first_input,
    int_arg,
    is_op,
    ndim_of,
    node_arg,
    nodes_arg,
    same,
    shape_of,
    sole_user,
)
from tensorcast.graph.rewrite import Replacement, emit, emit_on, erase_dead, nodes_in
from tensorcast.graph.sizes import Sizes
from tensorcast.ops.attention import AttentionArgs, attention
from tensorcast.ops.concat import HeadSteps, JointHeadsArgs, joint_heads
from tensorcast.ops.norm import Norm
from tensorcast.ops.rope import RopeArgs, rope
from tensorcast.passes.matchers import before_upcast, read_norm
from tensorcast.passes.registry import node_rewrite

MAX_STREAMS = 2


class _Rotation(NamedTuple):
    args: RopeArgs[Node]
    token_axis: int
    start: Size  # the first of the tables' tokens that belongs to a stream


class _Stream(NamedTuple):
    """Heads with their tokens along axis 1 or 2, and what happens to them afterwards."""

    x: Node
    token_axis: int
    cut: Node | None = None  # a slice of the tokens, which the model takes after the norm
    norm: Norm[Node] = Norm()
    rotation: _Rotation | None = None

    @property
    def tokens(self) -> Size:
        return shape_of(self.cut or self.x)[self.token_axis]


def _swaps_heads_and_tokens(node: Node) -> bool:
    return is_op(node, aten.transpose, aten.permute) and axis_order(node) == [0, 2, 1, 3]


def _is_token_slice(node: Node, token_axis: int) -> bool:
    return is_op(node, aten.slice) and int_arg(node, "dim") % 4 == token_axis


def _read_rope(node: Node) -> RopeArgs[Node] | None:
    """Match a RoPE with an entry in its tables for each channel. It may lie between an upcast and the cast back."""
    rotated = first_input(node) if is_op(node, aten.to.dtype) and sole_user(first_input(node)) else node
    if not is_op(rotated, rope) or ndim_of(node) != 4:
        return None
    args = RopeArgs[Node].of(rotated)
    if rotated is not node:
        args = args.replace(x=before_upcast(args.x))
    fits = alike(args.x, node) and same(shape_of(args.cos)[-1], args.rotary) and dtype_of(rotated) != torch.float64
    return args if fits else None


def _is_private(node: Node) -> bool:
    """Tell whether a value has one reader, and so does the upcast that may be that reader."""
    user = sole_user(node)
    return user is not None and (before_upcast(user) is user or sole_user(user) is not None)


def _rotated(args: RopeArgs[Node], token_axis: int) -> list[_Stream]:
    streams = _read_streams(args.x, token_axis)
    if any(stream.rotation for stream in streams):
        streams = [_Stream(args.x, token_axis)]
    starts = [0, streams[0].tokens]
    return [
        stream._replace(rotation=_Rotation(args, token_axis, start))
        for stream, start in zip(streams, starts, strict=False)
    ]


def _read_streams(node: Node, token_axis: int) -> list[_Stream]:
    """Walk back from a 4-D value to the streams that it is made of. Work that something else also reads stays."""
    whole = [_Stream(node, token_axis)]
    if not _is_private(node) or "pinned" in meta_of(node):
        return whole
    if _swaps_heads_and_tokens(node):
        return _read_streams(first_input(node), 3 - token_axis)
    if rotation := _read_rope(node):
        return _rotated(rotation, token_axis)
    if is_op(node, aten.cat.default) and int_arg(node, "dim") % 4 == token_axis:
        parts = nodes_arg(node, "tensors")
        streams = [stream for part in parts for stream in _read_streams(part, token_axis)]
        fits = len(streams) <= MAX_STREAMS and all(dtype_of(part) == dtype_of(node) for part in parts)
        return streams if fits and _agree(streams) else whole
    cut = node if _is_token_slice(node, token_axis) else None
    normed = node if cut is None else first_input(cut)
    norm = read_norm(normed)
    if norm is None or (cut is not None and not all(_is_token_slice(user, token_axis) for user in normed.users)):
        return whole
    return [_Stream(first_input(normed), token_axis, cut, norm)]


def _agree(streams: list[_Stream]) -> bool:
    """Tell whether the streams' norms differ only in their weights, and their RoPEs only in their tables."""
    norms = {stream.norm._replace(weight=None, bias=None) for stream in streams}
    pairings = {stream.rotation.args.interleaved for stream in streams if stream.rotation}
    return len(norms) == 1 and len(pairings) <= 1


def _tokens_first(x: Node, token_axis: int, before: Node) -> Node:
    while ndim_of(x) < 4:
        x = emit(before, aten.unsqueeze.default, x, 0)
    return x if token_axis == 1 else emit(before, aten.transpose.int, x, 1, 2)


def _own_rows(table: Node, stream: _Stream, rotation: _Rotation, before: Node, sizes: Sizes) -> Node:
    """Emit the rows of a RoPE table that belong to a stream."""
    table = _tokens_first(table, rotation.token_axis, before)
    if same(shape_of(table)[1], 1) or same(shape_of(table)[1], stream.tokens):
        return table
    bounds = sizes.build_shape((rotation.start, rotation.start + stream.tokens), before)
    return emit(before, aten.slice.Tensor, table, 1, *bounds, 1)


def _emit_operands(stream: _Stream, before: Node, sizes: Sizes) -> tuple[Node, HeadSteps[Node]]:
    x = stream.x if stream.cut is None else emit_on(stream.cut, stream.x, before)
    steps = HeadSteps(stream.norm.weight, stream.norm.bias)
    if rotation := stream.rotation:
        cos, sin = (
            _own_rows(table, stream, rotation, before, sizes) for table in (rotation.args.cos, rotation.args.sin)
        )
        steps = steps._replace(cos=cos, sin=sin)
    return _tokens_first(x, stream.token_axis, before), steps


def _can_fuse(node: Node, streams: list[_Stream]) -> bool:
    size = shape_of(node)[-1]
    has_work = len(streams) > 1 or streams[0].rotation is not None
    has_sizes = Sizes(node.graph).can_build(*(stream.tokens for stream in streams))
    return has_work and has_sizes and isinstance(size, int) and size <= MAX_ROPE_HEAD_SIZE


def _replace(node: Node, token_axis: int, streams: list[_Stream]) -> Node:
    """Compute a value by `joint_heads`."""
    sizes = Sizes(node.graph)
    (x, steps), *others = (_emit_operands(stream, node, sizes) for stream in streams)
    other, other_steps = others[0] if others else (None, HeadSteps[Node]())
    norm = streams[0].norm
    interleaved = any(stream.rotation.args.interleaved for stream in streams if stream.rotation)
    settings = norm.kind, norm.eps, norm.offset, norm.round_first, interleaved
    args = JointHeadsArgs(x, steps, other, other_steps, *settings)
    replacement = Replacement([node], nodes_in(args.flat()))
    replacement.check_user_kernels()
    new = emit(node, joint_heads, *args.flat())
    replacement.commit([_tokens_first(new, token_axis, node)], new)
    return new


def _suits_qk_rope(streams: list[_Stream]) -> bool:
    """Tell whether heads are rotated as in a language model: one stream, with the heads first and without a cast."""
    rotation = streams[0].rotation
    if len(streams) > 1 or rotation is None:
        return False
    return rotation.token_axis == 2 and dtype_of(rotation.args.cos) == dtype_of(streams[0].x)


# Attention that reads a KV cache never matches, because the cache has other readers. It is left to `qk_rope`.
@node_rewrite("joint_heads", stage="fuse", after=("attention_operands", "rejoined_slices"), before="qk_rope")
def fuse_joint_heads(node: Node) -> Node | None:
    """Compute the queries, the keys and the values of attention by one op each."""
    if not is_op(node, attention):
        return None
    args = AttentionArgs[Node].of(node)
    q, k = _read_streams(args.q, 2), _read_streams(args.k, 2)
    if not _can_fuse(args.q, q) or not _can_fuse(args.k, k) or (_suits_qk_rope(q) and _suits_qk_rope(k)):
        return None
    if args.q is args.k:
        return None
    _replace(args.q, 2, q)
    _replace(args.k, 2, k)
    v = _read_streams(args.v, 2)
    if _can_fuse(args.v, v):
        _replace(args.v, 2, v)
    return node


# It takes what the other fusions of RoPE have left.
@node_rewrite("rope_casts", stage="fuse", after=("cache_write", "paged_attention"))
def fuse_rope_casts(node: Node) -> Node | None:
    """Fuse an fp32 RoPE with the casts from and to 16 bits around it, and with the norm before it."""
    args = _read_rope(node) if is_op(node, aten.to.dtype) else None
    if args is None:
        return None
    streams = _rotated(args, 1)
    return _replace(node, 1, streams) if _can_fuse(node, streams) else None


def _is_dead_after(view: Node, write: Node) -> bool:
    """Tell whether a view, and every view of it, is read only up to a write."""
    return all(
        user <= write and (aliased_input(user) is not view or _is_dead_after(user, write)) for user in view.users
    )


@node_rewrite("rope_in_place", stage="fuse", before="attention_operands")
def unwrite_rope(node: Node) -> Node | None:
    """Turn `q[:, :, n:] = rope(q[:, :, n:])` before attention into a `cat`, which `joint_heads` then absorbs."""
    if not is_op(node, aten.copy_.default) or node.users or _read_rope(node_arg(node, "src")) is None:
        return None
    view, rotated = first_input(node), node_arg(node, "src")
    if not _is_token_slice(view, 2) or arg(view, "step") != 1 or not alike(view, rotated):
        return None
    heads = first_input(view)
    readers = [user for user in heads.users if user > node]
    if read_norm(heads) is None or len(readers) != 1 or not is_op(readers[0], attention):
        return None
    if not all(_is_token_slice(user, 2) and _is_dead_after(user, node) for user in heads.users if user < node):
        return None
    if any(other is not node and heads in map(root_of, written_by(other)) for other in heads.graph.nodes):
        return None
    kept = shape_of(heads)[2] - shape_of(view)[2]
    is_suffix = same(fake_tensor(view).storage_offset(), kept * fake_tensor(heads).stride(2))
    sizes = Sizes(node.graph)
    if not is_suffix or not sizes.can_build(kept):
        return None
    prefix = emit(node, aten.slice.Tensor, heads, 2, 0, sizes.build(kept, node), 1)
    joined = emit(node, aten.cat.default, [prefix, rotated], 2)
    readers[0].replace_input_with(heads, joined)
    node.graph.erase_node(node)
    erase_dead([view])
    return joined
