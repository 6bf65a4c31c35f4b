"""Measures how many drafts SmolLM2-360M-Instruct accepts, from SmolLM2-135M-Instruct and from n-grams, in fp32."""

import torch
import transformers

import tensorcast as tc
from benchmarks.engine.bench import SMALL, Bench
from benchmarks.speculation.prompts import PROMPTS

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFT_TOKENS = 4
NEW_TOKENS = 80
SAMPLED = "questions"  # this kind of prompt is also answered at a temperature
TEMPERATURE = 0.7
SIZES = {"max_batch": 4, "cache_tokens": 2048}


def _answer(
    engine: tc.Engine, prompts: list[list[int]], temperature: float, count: int
) -> tuple[list[list[int]], float]:
    """Return the answers, and the mean tokens that a request gains in a step after its first."""
    params = tc.SamplingParams(max_new_tokens=count, temperature=temperature, seed=0)
    answers: dict[int, list[int]] = {engine.add(prompt, params): [] for prompt in prompts}
    num_outputs = 0
    while engine.has_work():
        for output in engine.step():
            answers[output.request] += output.tokens
            num_outputs += 1
    return list(answers.values()), (sum(map(len, answers.values())) - len(prompts)) / (num_outputs - len(prompts))


def run(tiny: bool) -> bool:
    """Print a row for each method and kind of prompt. Return whether every text is that of the plain engine."""
    if tiny:
        bench = Bench(SMALL, (), tiny)
        model = draft = bench.model
        prompts = {SAMPLED: [bench.prompt(256) * 2 for _ in range(2)]}
    else:
        model, draft = tc.load(MODEL, dtype=torch.float32), DRAFT
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        chat = {"add_generation_prompt": True, "return_dict": False}
        prompts = {
            kind: [tokenizer.apply_chat_template([{"role": "user", "content": text}], **chat) for text in texts]
            for kind, texts in PROMPTS.items()
        }
    count = 12 if tiny else NEW_TOKENS
    cases = [*((kind, 0.0) for kind in prompts), (SAMPLED, TEMPERATURE)]
    plain = tc.Engine(model, **SIZES)
    expected = [_answer(plain, prompts[kind], temperature, count)[0] for kind, temperature in cases]

    is_right = True
    print("| Method | Prompts | Temperature | Drafted | Accepted | Tokens a step | Same text |")
    for method, given in ("draft", draft), ("ngram", None):
        engine = tc.Engine(model, **SIZES, speculative=tc.Speculative(method, DRAFT_TOKENS, given, adaptive=False))
        for (kind, temperature), plain_answers in zip(cases, expected, strict=True):
            before = engine.stats
            answers, tokens_per_step = _answer(engine, prompts[kind], temperature, count)
            drafted, accepted = engine.stats.drafted - before.drafted, engine.stats.accepted - before.accepted
            is_right &= answers == plain_answers
            figures = f"{drafted} | {accepted / max(drafted, 1):.0%} | {tokens_per_step:.2f}"
            print(f"| {method} | {kind} | {temperature} | {figures} | {answers == plain_answers} |", flush=True)
    return is_right
