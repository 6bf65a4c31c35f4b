"""A stand-in for the model and the sampler, on which the real scheduler and engine loop run without tensors.

Each slot of its cache holds the whole text up to its token. So attention can check that it reads the right slots, and
a recurrent layer that it continues from the right state.
"""

import dataclasses
import itertools
import math
from types import SimpleNamespace

import numpy as np

from tensorcast.config.parallel import ParallelConfig
from tensorcast.config.sampling import SamplingParams
from tensorcast.engine.core import EngineCore
from tensorcast.engine.kv_cache_spec import NULL_BLOCK
from tensorcast.engine.model_input import padded_shapes, prepare_inputs
from tensorcast.engine.paged_forward import FIRST_GROUP_ROW, INPUT_IDS, IS_LONG, IS_PROMPT, POSITIONS, REQ_INDICES
from tensorcast.engine.request import Request
from tensorcast.engine.sampling import NO_TOKEN, Sampled

STOP = 0
POISON = 99  # gives NaN, also to the earlier tokens of its chunk


def next_token(text):
    return hash(tuple(text)) % 7


def logprob(text):
    return -float(hash(tuple(text)) % 1000)


def alone(request):
    """Return the tokens that a request gets by itself."""
    text = request.token_ids[: request.num_prompt_tokens]
    tokens = []
    while len(tokens) < request.max_new_tokens and not request.stop_tokens.intersection(tokens):
        tokens.append(next_token(text + tokens))
    return tokens


def new_request(number, prompt, max_new_tokens, scored=False, salt="", stops=(STOP,)):
    params = SamplingParams(max_new_tokens=max_new_tokens, stop_tokens=stops, prompt_logprobs=0 if scored else None)
    return Request(number, f"request {number}", list(prompt), params, cache_salt=salt)


@dataclasses.dataclass
class Slot:
    text: tuple
    salt: str
    is_nan: bool = False
    is_long: bool = False  # how LongRoPE has rotated it
    prompt_tokens: int = 0  # how many tokens of a state's text were computed as a prompt's


class SimulatedModel:
    """Serves as both the runner and the sampler. It reads a step only from the packed inputs, as a device would."""

    parallel = ParallelConfig()
    num_stages = 1
    has_logits = True

    def __init__(self, specs, block_size, limits, on_gpu, long_rope=None):
        self.layout = SimpleNamespace(specs=specs, block_size=block_size, long_rope=long_rope)
        self.limits = limits
        self.device = SimpleNamespace(type="cuda" if on_gpu else "cpu")
        self.pads_steps = on_gpu
        self.tables = np.zeros((len(specs), limits.max_num_reqs, 128), np.int32)
        self.slots = {}
        self.states = {}
        self.last_tokens = {}
        self.steps = []

    def core(self, num_blocks, prefix_cache=True, expects_more_requests=False):
        return EngineCore(self, self, self.limits, num_blocks, prefix_cache, expects_more_requests)

    def _slot(self, group, row, position):
        number, offset = divmod(position, self.layout.block_size)
        return group, int(self.tables[group, row, number]) * self.layout.block_size + offset

    def execute(self, step):
        specs, block_size = self.layout.specs, self.layout.block_size
        self.steps.append([(part.request.id, part.start, part.stop) for part in step.parts])
        assert len({entry[:3] for entry in step.table_entries}) == len(step.table_entries)  # a GPU writes in any order
        for group, row, number, block in step.table_entries:
            assert block != NULL_BLOCK
            self.tables[group, row, number] = block
        inputs = prepare_inputs(step.parts, self.tables, specs, block_size, self.limits if self.pads_steps else None)
        assert not self.pads_steps or inputs.shape in padded_shapes(self.limits)
        token_data, query_start_loc, logits_indices, sampled_rows = inputs.shape.unpack(inputs.packed, len(specs))
        assert query_start_loc[-1] == inputs.shape.tokens and all(np.diff(query_start_loc) >= 0)

        requests = {part.req_index: part.request for part in step.parts}
        num_tokens = sum(part.stop - part.start for part in step.parts)
        num_kv_groups = sum(not spec.recurrent for spec in specs)
        kv_rows = range(FIRST_GROUP_ROW, FIRST_GROUP_ROW + 2 * num_kv_groups)
        tokens = token_data[[INPUT_IDS, POSITIONS, REQ_INDICES, *kv_rows], :num_tokens].T.tolist()
        poisoned = {row for token, _, row, *_ in tokens if token == POISON}
        assert all(slot < block_size for slot in token_data[FIRST_GROUP_ROW + 1 :: 2, num_tokens:].flat)  # padding
        texts = []
        for index, (token, position, row, *by_group) in enumerate(tokens):  # every write comes before every read
            request = requests[row]
            texts.append((*request.token_ids[:position], self.last_tokens[row] if token < 0 else token))
            for group, slot in enumerate(by_group[1::2]):
                self.slots[group, slot] = Slot(
                    texts[-1], request.cache_salt, row in poisoned, token_data[IS_LONG, index]
                )
        if specs[-1].recurrent:
            poisoned = self._advance_states(token_data, query_start_loc, texts, requests, poisoned)
        logits = []
        for text, (_, position, row, *by_group) in zip(texts, tokens, strict=True):
            read = []
            for group, first in enumerate(by_group[::2]):
                assert first == specs[group].first_position(position)
                for earlier in range(first, position + 1):
                    read.append(self.slots[self._slot(group, row, earlier)])
                    assert (read[-1].text, read[-1].salt) == (text[: earlier + 1], requests[row].cache_salt)
                    assert read[-1].is_long == self._is_long(requests[row], earlier, position)
            is_nan = row in poisoned or any(slot.is_nan for slot in read)
            for group in range(num_kv_groups):
                self.slots[self._slot(group, row, position)].is_nan = is_nan
            logits.append(None if is_nan else text)
        return inputs, [logits[index] for index in logits_indices], sampled_rows

    def _is_long(self, request, key, query):
        """Tell how transformers would have rotated a key, by the time that a query reads it."""
        rope = self.layout.long_rope
        if rope is None:
            return False
        if rope.recomputes:
            return max(len(request.token_ids), query + 1) > rope.switch
        return max(request.num_prompt_tokens, key + 1) > rope.switch

    def _advance_states(self, token_data, query_start_loc, texts, requests, poisoned):
        """Do what a paged scan does, and return the rows whose state is NaN. A GPU runs its sequences in any order."""
        _, num_decodes, *prefill_ends = query_start_loc.tolist()
        sequences = []
        for start, stop in itertools.pairwise([*range(num_decodes + 1), *prefill_ends]):
            if start < min(stop, len(texts)):
                last = start + token_data[POSITIONS, stop - 1] - token_data[POSITIONS, start]
                sequences.append((start, last, *token_data[[REQ_INDICES, -2, -1], start]))
        assert sum(last + 1 - start for start, last, *_ in sequences) == len(texts)
        assert not token_data[-1, len(texts) : num_decodes].any()  # a padding decode writes no state
        poisoned = set(poisoned)
        for start, last, row, read, write in sequences:
            request = requests[row]
            assert write != NULL_BLOCK and all(write not in other[3:] for other in sequences if other[0] != start)
            state = Slot((), request.cache_salt) if read == NULL_BLOCK else self.states[read]
            assert (state.text, state.salt) == (texts[start][:-1], request.cache_salt)
            assert token_data[IS_PROMPT, last] == (len(texts[last]) <= request.num_prompt_tokens)
            prompt_tokens = state.prompt_tokens + token_data[IS_PROMPT, start : last + 1].sum()
            if self.layout.specs[-1].depends_on_prompt_end:
                assert prompt_tokens == min(len(texts[last]), request.num_prompt_tokens)
            poisoned.update([row] if state.is_nan else [])
            self.states[write] = Slot(texts[last], request.cache_salt, row in poisoned, prompt_tokens=prompt_tokens)
        return poisoned

    def mark_progress(self):
        return list

    def start(self, *_):
        pass

    def sample(self, logits, rows):
        assert rows.on_device.tolist() == [rows.req_indices, rows.lengths]
        assert all(text is None or len(text) == length for text, length in zip(logits, rows.lengths, strict=True))
        tokens = [NO_TOKEN if text is None else next_token(text) for text in logits]
        self.last_tokens.update(zip(rows.req_indices, (max(token, 0) for token in tokens), strict=True))
        return lambda: list(map(Sampled, tokens))

    def score(self, logits, targets, counts):
        pairs = zip(logits, targets, strict=True)
        scores = [{target: math.nan if text is None else logprob((*text, target))} for text, target in pairs]
        return lambda: scores
