"""Gives requests their blocks of the KV cache, and lets them share the blocks of a common prefix. It has no tensors."""

import array
import hashlib
from collections.abc import Sequence

from tensorcast.engine.block_pool import BlockPool
from tensorcast.engine.kv_cache_spec import NULL_BLOCK, KVCacheSpec
from tensorcast.engine.request import Request
from tensorcast.engine.state_manager import StateManager

# An entry of the block tables that must be written before the next step: its group, its `req_index`, the number of the
# block in the request's text, and the block. It is a plain tuple, because a cached prefix has hundreds.
TableEntry = tuple[int, int, int, int]


class KVCacheManager:
    """Keeps a pool of blocks for each KV cache group.

    A full block is identified by a SHA-256 hash of all the text up to its end, so no prompt can be made to collide with
    another. It enters the prefix cache as soon as the step that fills it is scheduled. That is safe even for the rest
    of that step, because each layer writes the keys and values of all tokens before it attends.

    With recurrent layers, a prefix is reused only up to a snapshot of their state. A snapshot is taken whenever a
    request's step starts at the edge of a block, so prefills are cut at those edges that later prompts will need.
    """

    def __init__(
        self,
        specs: Sequence[KVCacheSpec],
        num_blocks: Sequence[int],
        block_size: int,
        prefix_cache: bool,
        expects_more_requests: bool = False,
    ) -> None:
        """With `expects_more_requests`, each prompt gets a snapshot near its end, which costs it one more step."""
        self.specs = [spec for spec in specs if not spec.recurrent]
        self.has_windows = any(spec.window for spec in self.specs)
        self.pools = [BlockPool(count) for count in num_blocks[: len(self.specs)]]
        self.states = StateManager(num_blocks[-1]) if specs[-1].recurrent else None
        self.depends_on_prompt_end = specs[-1].depends_on_prompt_end
        self.block_size = block_size
        self.prefix_cache = prefix_cache
        self.expects_more_requests = expects_more_requests
        self._new_entries: list[TableEntry] = []

    @property
    def all_pools(self) -> list[BlockPool]:
        """The pool of each KV cache group, including that of the state slots."""
        return self.pools if self.states is None else [*self.pools, self.states.pool]

    def admit(self, request: Request, req_index: int, prefill_chunk: int, spare_blocks: int) -> bool:
        """Give a request its cached prefix, if the rest of its tokens fit and leave `spare_blocks` in each group."""
        if self.states is not None and not self.states.has_room():
            return False
        num_shared, num_reused = self._count_cached_blocks(request)
        tables = [self._cached_table(request, num_reused, group) for group in range(len(self.pools))]
        num_tokens = min(len(request.token_ids), request.max_computed_tokens)
        for spec, pool, table in zip(self.specs, self.pools, tables, strict=True):
            needed = spec.max_num_blocks(num_tokens, prefill_chunk, self.block_size)
            if not spec.window:  # a window moves on, and then needs blocks of its own
                needed -= sum(block in pool.ref_counts for block in table.values())
            if needed + spare_blocks > pool.num_free:
                return False
        for group, (pool, table) in enumerate(zip(self.pools, tables, strict=True)):
            for number, block in table.items():
                pool.share(block)
                self._new_entries.append((group, req_index, number, block))
        request.block_tables = tables
        request.num_reused_blocks = request.num_offered_blocks = num_reused
        request.num_computed_tokens = num_reused * self.block_size
        if self.states is not None:
            self.states.admit(request, self._hash_of_computed(request))
            self._plan_snapshots(request, num_shared)
        return True

    def _plan_snapshots(self, request: Request, num_shared_blocks: int) -> None:
        stops = [num_shared_blocks * self.block_size]  # where this prompt parts from an earlier one
        if self.expects_more_requests:
            stops.append((request.num_prompt_tokens - 1) // self.block_size * self.block_size)
        request.snapshot_stops = sorted(stops)

    def trim_chunk(self, request: Request, num_tokens: int) -> int:
        """Shorten a chunk of a prefill, so that it ends where the recurrent state can be kept as a snapshot."""
        if self.states is None or not self.prefix_cache:
            return num_tokens
        start = request.num_computed_tokens
        stops = list(request.snapshot_stops)
        if num_tokens < request.num_uncomputed_tokens:
            stops.append((start + num_tokens) // self.block_size * self.block_size)
        return min([num_tokens, *(stop - start for stop in stops if stop > start)])

    def state_slots(self, request: Request) -> tuple[int, int]:
        """Return the state slots that a request's next tokens read and write. At a block's edge, keep a snapshot."""
        if self.states is None:
            return NULL_BLOCK, NULL_BLOCK
        text_hash = self._hash_of_computed(request)
        if text_hash is not None:
            self.states.take_snapshot(request, text_hash)
        return self.states.advance(request)

    def end_step(self) -> list[TableEntry]:
        """Return the table entries that the step which has just been scheduled needs."""
        if self.states is not None:
            self.states.end_step()
        entries = self._new_entries
        self._new_entries = []
        return entries

    def num_allocated_blocks(self, request: Request) -> int:
        return -(-request.num_computed_tokens // self.block_size)

    def allocate(self, request: Request, req_index: int, num_new_tokens: int) -> bool:
        """Extend a request's block tables to cover new tokens, or return False if too few blocks are free."""
        first = self.num_allocated_blocks(request)
        stop = -(-(request.num_computed_tokens + num_new_tokens) // self.block_size)
        if first >= stop:
            return True
        if any(pool.num_free < stop - first for pool in self.pools):
            return False
        for group, (pool, table) in enumerate(zip(self.pools, request.block_tables, strict=True)):
            for number in range(first, stop):
                table[number] = pool.allocate()
                self._new_entries.append((group, req_index, number, table[number]))
        return True

    def offer_full_blocks(self, request: Request) -> None:
        """Put a request's newly filled blocks into the prefix cache. A block waits until the host has its tokens."""
        num_full = min(request.num_computed_tokens, len(request.token_ids)) // self.block_size
        if not self.prefix_cache or num_full <= request.num_offered_blocks:
            return
        self._hash_blocks(request, num_full)
        for pool, table in zip(self.pools, request.block_tables, strict=True):
            for number in range(request.num_offered_blocks, num_full):
                if number in table:
                    pool.remember(table[number], request.block_hashes[number])
        request.num_offered_blocks = num_full

    def release_passed_blocks(self, request: Request) -> None:
        """Release the blocks that have fallen out of a request's window."""
        for spec, pool, table in zip(self.specs, self.pools, request.block_tables, strict=True):
            if spec.window:
                first_needed = spec.first_position(request.num_computed_tokens) // self.block_size
                while table and next(iter(table)) < first_needed:
                    pool.release(table.pop(next(iter(table))))

    def release(self, request: Request) -> None:
        """Release all of a request's blocks. Its last are evicted first, as they are of no use without the rest."""
        self.offer_full_blocks(request)
        for pool, table in zip(self.pools, request.block_tables, strict=True):
            for block in reversed(table.values()):
                pool.release(block)
        request.block_tables = []
        if self.states is not None:
            self.states.release(request, self._hash_of_computed(request))

    def forget(self, request: Request) -> None:
        """Take the text of a request that holds no blocks out of the prefix cache."""
        for pool in self.all_pools:
            for block_hash in request.block_hashes:
                pool.forget(block_hash)

    def _hash_blocks(self, request: Request, count: int) -> None:
        hashes = request.block_hashes
        if len(hashes) >= count:
            return
        tokens = array.array("q", request.token_ids[len(hashes) * self.block_size : count * self.block_size])
        text = tokens.tobytes()
        block_bytes = self.block_size * tokens.itemsize
        last = (
            hashes[-1] if hashes else hashlib.sha256(ascii((request.cache_salt, request.long_from)).encode()).digest()
        )
        for start in range(0, len(text), block_bytes):
            if request.images is not None:
                last += request.images.block_salt(len(hashes) * self.block_size, (len(hashes) + 1) * self.block_size)
            if self.depends_on_prompt_end and len(hashes) == request.num_prompt_tokens // self.block_size:
                last += b"generated from %d" % request.num_prompt_tokens
            last = hashlib.sha256(last + text[start : start + block_bytes]).digest()
            hashes.append(last)

    def _hash_of_computed(self, request: Request) -> bytes | None:
        """Return the hash of a request's computed text, if that is cached, is whole blocks, and is on the host."""
        count, rest = divmod(request.num_computed_tokens, self.block_size)
        if rest or not count or not self.prefix_cache or request.num_computed_tokens > len(request.token_ids):
            return None
        self._hash_blocks(request, count)
        return request.block_hashes[count - 1]

    def _first_block_read(self, group: int, num_blocks: int) -> int:
        """Return the first block that the token after `num_blocks` full blocks attends to."""
        return self.specs[group].first_position(num_blocks * self.block_size) // self.block_size

    def _count_cached_blocks(self, request: Request) -> tuple[int, int]:
        """Return the lengths of two prefixes, in blocks.

        The first is the longest of which each group has the blocks that it would still read. The second is the longest
        that also has a snapshot of its recurrent state, if the model has one.
        """
        if not (self.prefix_cache and request.reuses_prefixes):
            return 0, 0
        first_needed_logits = min(len(request.token_ids), request.max_computed_tokens) - 1
        if request.num_scored_tokens < request.num_tokens_to_score:
            first_needed_logits = request.num_scored_tokens
        count = first_needed_logits // self.block_size
        self._hash_blocks(request, count)
        if self.states is None and not self.has_windows:  # the usual case, and a quick one
            longest = min(len(pool.find_leading(request.block_hashes[:count])) for pool in self.pools)
            return longest, longest

        longest = longest_with_state = 0
        last_missing = [-1] * len(self.pools)
        for number, block_hash in enumerate(request.block_hashes[:count]):
            is_usable = True
            for group, pool in enumerate(self.pools):
                if pool.find(block_hash) is None:
                    if not self.specs[group].window:
                        return longest, longest_with_state
                    last_missing[group] = number
                is_usable &= last_missing[group] < self._first_block_read(group, number + 1)
            has_state = self.states is None or self.states.pool.find(block_hash) is not None
            # A chunk's first token reads nothing, cached or not.
            is_cached = min(last_missing) < number if self.pools else has_state
            if is_usable and is_cached:
                longest = number + 1
                longest_with_state = longest if has_state else longest_with_state
        return longest, longest_with_state

    def _cached_table(self, request: Request, num_blocks: int, group: int) -> dict[int, int]:
        first = self._first_block_read(group, num_blocks)
        blocks = self.pools[group].find_leading(request.block_hashes[first:num_blocks])
        return dict(zip(range(first, num_blocks), blocks, strict=True))
