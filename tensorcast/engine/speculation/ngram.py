"""Drafts from n-grams (prompt lookup): a text is expected to go on as it did where its last tokens stood before."""

from tensorcast.engine.speculation.drafter import DraftBatch, DraftContext, Drafter
from tensorcast.engine.speculation.reference import implementation


class NgramDrafter(Drafter):
    """Searches each request's prompt and output on the device, in one launch."""

    def attach(self, context: DraftContext) -> None:
        super().attach(context)
        runner = context.runner
        self._ops = implementation(runner.device, "kernels" not in runner.prepared.options.disable)

    def warm_up(self) -> None:
        texts = self.context.texts
        self._ops.draft_ngrams(texts.lengths.new_zeros(1), texts, texts.token_ids.shape[1])

    def propose(self, batch: DraftBatch) -> None:
        texts = self.context.texts
        longest_text = max(part.stop for part in batch.parts) + texts.drafts.shape[1]
        self._ops.draft_ngrams(batch.req_indices, texts, longest_text)
