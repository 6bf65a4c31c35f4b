"""A drafter that knows what the model will write, and errs where a test wants it to."""

import contextlib
import random
from unittest import mock

import torch

import tensorcast as tc
from tensorcast.engine.speculation import setup
from tensorcast.engine.speculation.drafter import Drafter
from tensorcast.kernels.speculation_state import NO_DRAFT


def fixed(tokens=4):
    return tc.Speculative("ngram", tokens, adaptive=False)


class ScriptedDrafter(Drafter):
    """Drafts from whole texts. A share of the drafts is wrong or missing, and `wrong` may give the wrong ones."""

    def __init__(self, texts=(), errors=0.25, wrong=None):
        self.texts = [list(text) for text in texts]
        self.errors = errors
        self.wrong = wrong
        self.random = random.Random(0)

    def propose(self, batch):
        texts = self.context.texts
        for request in batch.req_indices.tolist():
            known = texts.token_ids[request, : texts.lengths[request]].tolist()
            rest = next((text[len(known) :] for text in self.texts if text[: len(known)] == known), [])
            drafts = [*map(self.spoil, rest), *[NO_DRAFT] * batch.num_drafts][: batch.num_drafts]
            texts.drafts[request, : batch.num_drafts] = torch.tensor(drafts)

    def spoil(self, token):
        if self.random.random() >= self.errors:
            return token
        return self.wrong or self.random.choice([NO_DRAFT, 10**6, token ^ 1, token // 2])


@contextlib.contextmanager
def drafting_with(drafter):
    with mock.patch.object(setup, "make_drafter", lambda *_: drafter):
        yield drafter


def scripted(prompts, outputs, **settings):
    return drafting_with(ScriptedDrafter([[*a, *b] for a, b in zip(prompts, outputs, strict=True)], **settings))
