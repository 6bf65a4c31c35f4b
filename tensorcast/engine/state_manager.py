"""Gives each running request a slot for its recurrent state, and keeps snapshots of states for the prefix cache."""

from tensorcast.engine.block_pool import BlockPool
from tensorcast.engine.kv_cache_spec import NULL_BLOCK
from tensorcast.engine.request import Request


class StateManager:
    """Hands out the state slots. It has no tensors.

    A state cannot be taken back to an earlier token, so a prefix can be reused only where a snapshot of the state was
    kept. No state is ever copied for that. A request leaves its slot behind as the snapshot, and its next step reads
    that slot and writes another. A request that finds a snapshot starts in the same way.
    """

    def __init__(self, num_slots: int) -> None:
        self.pool = BlockPool(num_slots)
        self.snapshots_in_use: list[int] = []  # read by the step that is being scheduled, which must not write them

    def has_room(self) -> bool:
        return self.pool.num_free > 0

    def admit(self, request: Request, text_hash: bytes | None) -> None:
        """Give a request a slot, and let it start from the snapshot of this text, or else from a zero state."""
        request.state_source = NULL_BLOCK
        request.last_snapshot = None
        if text_hash is not None:
            snapshot = self.pool.find(text_hash)
            assert snapshot is not None
            self.pool.share(snapshot)
            request.state_source = snapshot
            if not self.has_room():  # it was the only free slot, so the request takes it over
                self.pool.forget(text_hash)
                request.state_slot = snapshot
                return
            self.snapshots_in_use.append(snapshot)
        request.state_slot = self.pool.allocate()

    def take_snapshot(self, request: Request, text_hash: bytes) -> None:
        """Keep a request's present state as that of this text, if a slot is free for it to go on in."""
        has_run = request.state_source == request.state_slot
        if not has_run or self.pool.find(text_hash) is not None:
            return
        if request.last_snapshot is not None:  # one for each block of generated text would evict all others
            self.pool.forget(request.last_snapshot)
            request.last_snapshot = None
        if not self.has_room():
            return
        self.pool.remember(request.state_slot, text_hash)
        self.snapshots_in_use.append(request.state_slot)
        request.state_slot = self.pool.allocate()
        if request.num_computed_tokens > request.num_prompt_tokens:
            request.last_snapshot = text_hash

    def advance(self, request: Request) -> tuple[int, int]:
        """Return the slot that a request's next tokens start from, and the one in which they leave its state."""
        source = request.state_source
        request.state_source = request.state_slot
        return source, request.state_slot

    def end_step(self) -> None:
        """Let later steps evict the snapshots that this one reads."""
        for slot in self.snapshots_in_use:
            self.pool.release(slot)
        self.snapshots_in_use.clear()

    def release(self, request: Request, text_hash: bytes | None) -> None:
        """Free a request's slot. With the hash of the text that it has computed, the slot stays as a snapshot."""
        if text_hash is not None and request.state_source == request.state_slot:
            self.pool.remember(request.state_slot, text_hash)
        self.pool.release(request.state_slot)
        request.state_slot = request.state_source = NULL_BLOCK
