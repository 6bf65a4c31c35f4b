"""Launches attention over a paged KV cache: once for a step's decode tokens, and once for its prefills."""

from torch import Tensor

from tensorcast.kernels import launch_settings
from tensorcast.kernels.attention import AttentionInputs, allocate_splits, combine_splits
from tensorcast.kernels.gpu import gpu_of
from tensorcast.kernels.integers import cdiv, next_power_of_2
from tensorcast.kernels.launch import allocate, last_contiguous, launch, leading_strides
from tensorcast.kernels.registry import builtin_kernel
from tensorcast.kernels.triton.paged import paged_attention_kernel
from tensorcast.ops.paged import PREFILL_MULTIPLE, PagedAttentionArgs, Pages, paged_attention, run_length


def attend_paged(inputs: AttentionInputs, pages: Pages[Tensor]) -> Tensor:
    """Launch `paged_attention_kernel`. The host knows only how many tokens and prefills there could be."""
    _, heads, tokens, _ = inputs.q.shape
    _, kv_heads, slots, v_size = inputs.values.shape
    out = allocate(inputs.q, (1, tokens, heads, v_size))
    if out.numel() == 0:
        return out.transpose(1, 2)
    operands = [last_contiguous(x) for x in (inputs.q, inputs.k, inputs.v, inputs.q_rope, inputs.k_rope)]
    strides = [stride for x in operands for stride in leading_strides(x)[1:]]
    tables = inputs.tables()
    indices = [x.contiguous() for x in (pages.block_tables, pages.req_indices, pages.first_positions, pages.positions)]
    query_start_loc = pages.query_start_loc.contiguous()
    prefills = query_start_loc.shape[0] - 2
    requests, table_width = pages.block_tables.shape
    group = heads // kv_heads
    # Beside prefills, a request has at most one decode. Programs for the other tokens would only start and exit.
    decodes = min(tokens, requests) if prefills else tokens
    run = run_length.get()
    runs = cdiv(decodes, run)

    for prefill in (False, True) if prefills else (False,):
        rows = tokens if prefill else decodes
        shape = launch_settings.PagedShape(
            queries=tokens * group if prefill else run * group,
            kv_heads=kv_heads if prefill else runs * kv_heads,
            row_bytes=inputs.row_bytes,
            cache_itemsize=inputs.k.itemsize,
            is_prefill=prefill,
            is_latent=inputs.v is None,
            wide_heads=inputs.has_wide_heads,
        )
        setting = launch_settings.paged_attention(shape, gpu_of(out))
        tiles = cdiv(shape.queries, setting.block_m)
        shared = None
        if prefills and not prefill:
            setting = setting._replace(splits=1)
            shared = launch_settings.shared_splits(shape, decodes, tiles * kv_heads, gpu_of(out))
        constants = inputs.constants(setting)
        if shared is None:
            tiles = tiles + prefills - 1 if prefill else tiles * runs  # each prefill may end in a partial tile
            partial, softmax = allocate_splits(out, rows * heads, setting.splits)
        else:
            tiles *= max(runs, shared.total)
            partial, softmax = allocate_splits(out, heads, shared.total)
            constants["SPLITS"] = shared.most
        launch(
            paged_attention_kernel,
            (tiles * kv_heads, setting.splits),
            *operands,
            *tables,
            inputs.key_bias,
            *indices,
            query_start_loc,
            out,
            partial,
            softmax,
            *strides,
            0 if inputs.key_bias is None else inputs.key_bias.stride(1),
            prefills,
            slots,
            table_width,
            inputs.scale,
            inputs.softcap,
            None if run == 1 else run,
            None if shared is None else shared.total,
            PAGE=pages.block_size,
            PREFILLS=max(next_power_of_2(prefills), PREFILL_MULTIPLE) if prefill else 0,
            num_warps=setting.warps,
            num_stages=2 * setting.stages - 1,  # a tile's slots are loaded one stage ahead of the tile
            **constants,
        )
        if partial is not None:
            combine_splits(partial, softmax, out, query_start_loc if prefills else None, shared)
    return out.transpose(1, 2)


@builtin_kernel(paged_attention, "flash")
def paged(args: PagedAttentionArgs[Tensor]) -> Tensor:
    return attend_paged(AttentionInputs.of(args), args.pages)
