"""The blocks of one KV cache group, with their reference counts and the prefix cache's index."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable

from tensorcast.engine.kv_cache_spec import NULL_BLOCK


class BlockPool:
    """Hands out blocks. One that nobody holds stays in the prefix cache until its memory is needed."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.ref_counts: dict[int, int] = {}  # of the blocks in use
        self._next_unused = NULL_BLOCK + 1
        self._empty: list[int] = []  # free blocks that hold nothing of use
        self._evictable: OrderedDict[int, None] = OrderedDict()  # free blocks in the cache, least recently used first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self.ref_counts)

    def allocate(self) -> int:
        """Take a free block, and evict a cached one only if there is no other."""
        if self._empty:
            block = self._empty.pop()
        elif self._next_unused <= NULL_BLOCK + self.num_blocks:
            block = self._next_unused
            self._next_unused += 1
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[self._hash_of.pop(block)]
        self.ref_counts[block] = 1
        return block

    def share(self, block: int) -> None:
        """Take one more reference to a cached block."""
        self._evictable.pop(block, None)
        self.ref_counts[block] = self.ref_counts.get(block, 0) + 1

    def release(self, block: int) -> None:
        """Give up one reference to a block."""
        self.ref_counts[block] -= 1
        if self.ref_counts[block]:
            return
        del self.ref_counts[block]
        if block in self._hash_of:
            self._evictable[block] = None
        else:
            self._empty.append(block)

    def find(self, block_hash: bytes) -> int | None:
        return self._block_of.get(block_hash)

    def find_leading(self, block_hashes: Iterable[bytes]) -> list[int]:
        """Return the cached blocks of these hashes, up to the first that is missing."""
        blocks = map(self._block_of.get, block_hashes, itertools.repeat(NULL_BLOCK))
        return list(itertools.takewhile(NULL_BLOCK.__ne__, blocks))

    def remember(self, block: int, block_hash: bytes) -> None:
        """Put a full block into the prefix cache, unless another has the same text."""
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash

    def forget(self, block_hash: bytes) -> None:
        """Take a text out of the prefix cache. Those who hold its block keep it."""
        block = self._block_of.pop(block_hash, None)
        if block is None:
            return
        del self._hash_of[block]
        if block in self._evictable:
            del self._evictable[block]
            self._empty.append(block)
