"""Constrained decoding. Texts are checked by `jsonschema` and `re`, and greedy tokens against transformers' logits."""

import copy
import dataclasses
import http.server
import itertools
import json
import math
import re
import threading
import time

import jsonschema
import numpy as np
import pytest
import tokenizers
import torch
import transformers

import tensorcast as tc
from tensorcast.cli import main
from tensorcast.config.constraints import MAX_CONSTRAINT_BYTES, json_rule
from tensorcast.engine import core, grammars
from tensorcast.engine.model_runner import ModelRunner
from tensorcast.engine.sampling import Sampler, masks
from tensorcast.engine.transfer import Transfers
from tensorcast.testing import run_ranks
from tests.engine.schemas import random_schema
from tests.engine.test_engine import Results, assert_logprobs, exact_logprobs, step_with_interrupt
from tests.helpers import SMOL, each_alone, random_prompts, slow_except, tiny_model

pytestmark = pytest.mark.keeps_compiled
END, TURN_END, CALL = 0, 1, 2
VOCAB_SIZE = 333  # more than the tokenizer has, and no multiple of 8
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 4}, "age": {"enum": [1, 20]}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
DIGITS = "[0-9]{12}"


def new_tokenizer():
    """Return a byte-level BPE with some tokens that span the parts of a JSON text."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<|end|>", "<|turn|>", "<call>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(
        ['{"name": "naïve", "age": 20, "tags": [true, null, 12, 345], "id": {"a": "yes"}}'], trainer
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")


def new_model(family="qwen3", **changes):
    changes = {"num_hidden_layers": 1, "vocab_size": VOCAB_SIZE, "eos_token_id": [END, TURN_END]} | changes
    model = tiny_model(family, tie_word_embeddings=False, **changes)
    model.get_input_embeddings().weight.data.normal_()
    return model


@pytest.fixture(scope="module")
def tokenizer():
    return new_tokenizer()


@pytest.fixture(scope="module")
def compiled_model():
    torch.manual_seed(0)
    return new_model()


@pytest.fixture
def model(compiled_model):
    generation_config = copy.deepcopy(compiled_model.generation_config)
    yield compiled_model
    compiled_model.generation_config = generation_config


@pytest.fixture
def engine(model, tokenizer):
    return tc.Engine(model, max_batch=4, cache_tokens=512, tokenizer=tokenizer)


def run(engine, prompts, all_params):
    requests = [engine.add(prompt, params) for prompt, params in zip(prompts, all_params, strict=True)]
    results = Results(engine).drain()
    return [results[request] for request in requests]


def run_one(engine, **settings):
    return run(engine, [[5, 6, 7]], [tc.SamplingParams(**{"max_new_tokens": 40} | settings)])[0]


def text_of(tokenizer, tokens):
    return tokenizer.decode(tokens, skip_special_tokens=True)


def assert_valid(text, schema):
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def mixed_requests():
    """Return prompts with a common prefix, and settings of which every other has a constraint."""
    constraints = [{"json_schema": PERSON}, {"regex": DIGITS}, {"choices": ["yes", "naïve 😀"]}, {"regex": "[a-z]+"}]
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "min_new_tokens": 3}
    all_params = []
    for seed, constraint in enumerate(constraints):
        all_params.append(tc.SamplingParams(max_new_tokens=44, temperature=1.0, seed=seed, **constraint, **penalties))
        all_params.append(tc.SamplingParams(max_new_tokens=20, temperature=seed % 2, seed=seed, stop_tokens=[]))
    (prefix,) = random_prompts(9)
    return [prefix + prompt for prompt in random_prompts(*range(1, 9))], all_params


def check_schemas_among_free_requests(engine, tokenizer, prompt_of, count, max_new_tokens):
    """Sample a text for each of `count` schemas, with a free request after every fourth."""
    schemas = list(map(random_schema, range(count)))
    free = [tc.SamplingParams(max_new_tokens=24, temperature=1.0, seed=seed) for seed in range(0, count, 4)]
    free_prompts = [prompt_of(f"Tell me about the number {params.seed}.") for params in free]
    alone = run(engine, free_prompts, free)
    engine.reset_prefix_cache()
    constrained, mixed = [], []
    for seed, schema in enumerate(schemas):
        params = tc.SamplingParams(max_new_tokens=max_new_tokens, temperature=1.0, seed=seed, json_schema=schema)
        constrained.append(engine.add(prompt_of("Give me some JSON."), params))
        if seed % 4 == 0:
            mixed.append(engine.add(free_prompts[seed // 4], free[seed // 4]))
    results = Results(engine).drain()
    for request, schema in zip(constrained, schemas, strict=True):
        assert results[request].finish == "stop"
        assert_valid(text_of(tokenizer, results[request].tokens), schema)
    assert [results[request].tokens for request in mixed] == [result.tokens for result in alone]
    assert engine.stats.free_blocks == engine.stats.total_blocks


def test_generated_schemas_give_valid_json_and_leave_free_requests_alone(model, tokenizer, monkeypatch):
    monkeypatch.setattr(core, "STEPS_IN_FLIGHT", {"cpu": 2})
    engine = tc.Engine(model, max_batch=32, cache_tokens=8192, tokenizer=tokenizer)
    check_schemas_among_free_requests(engine, tokenizer, tokenizer.encode, 60, 480)


@pytest.mark.hub
@pytest.mark.slow
def test_200_generated_schemas_give_valid_json_with_a_pretrained_model(monkeypatch):
    monkeypatch.setattr(core, "STEPS_IN_FLIGHT", {"cpu": 2})
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    engine = tc.Engine(tc.load(SMOL, dtype="float32"), max_batch=32, cache_tokens=8192)

    def prompt_of(text):
        return tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True).input_ids

    check_schemas_among_free_requests(engine, tokenizer, prompt_of, 200, 1024)


def test_greedy_tokens_are_the_likeliest_that_fit_and_logprobs_are_the_models_own(model, tokenizer):
    allowed = [token for token in range(len(tokenizer)) if re.fullmatch("[a-m]+", tokenizer.decode([token]))]
    prompts = random_prompts(3, 8)
    results = tc.generate(model, prompts, 10, regex="[a-m]{50,}", logprobs=2, tokenizer=tokenizer)
    for prompt, tokens in zip(prompts, results, strict=True):
        exact = exact_logprobs(model, prompt + tokens)[len(prompt) - 1 : -1]
        assert tokens == [allowed[index] for index in exact[:, allowed].argmax(-1)] != exact.argmax(-1).tolist()
        assert_logprobs(tokens.logprobs, exact, tokens, 2)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{3}/(é|😀)"}, "[0-9]{3}/(é|😀)"),
        ({"choices": ["a", "ab", 'say "hi"\n', "😀"]}, 'a|ab|say "hi"\n|😀'),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= digit "+" digit\ndigit ::= [0-9]'}, r"[0-9]\+[0-9]"),
        ({"grammar": f"start: <call> {json_rule({'enum': [[1, 2]]})} <|turn|>"}, r"<call>\[1, ?2\]<\|turn\|>"),
        ({"json_schema": '{"type": "integer", "minimum": -9223372036854775808, "maximum": 1e30}'}, "-?[0-9]{1,16}"),
        ({"json_object": True}, r"\{.*"),
    ],
    ids=["regex", "choices", "lark", "gbnf", "special tokens", "wide bounds", "object"],
)
def test_each_kind_of_constraint_holds(model, tokenizer, constraint, pattern):
    results = tc.generate(model, [[5, 6]] * 8, 30, temperature=2.0, seed=0, tokenizer=tokenizer, **constraint)
    for tokens in results:
        is_ended = tokens[-1] in (END, TURN_END) and "turn" not in pattern
        assert re.fullmatch(pattern, tokenizer.decode(tokens[:-1] if is_ended else tokens))
    assert len(set(map(tuple, results))) > 1


def test_a_sentencepiece_tokenizer_adds_no_space_and_falls_back_to_bytes(model):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁yesno", "▁y", "es", "▁yes", "no"]
    vocab = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = transformers.LlamaTokenizer(vocab=vocab, merges=[("▁", "y"), ("e", "s"), ("▁y", "es"), ("n", "o")])
    settings = {"temperature": 2.0, "seed": 0, "tokenizer": tokenizer}
    choices = ["yes", "no yes", "yes 😀"]
    for constraint in {"choices": choices}, {"choices": choices[2:]}:
        texts = {text_of(tokenizer, tokens) for tokens in tc.generate(model, [[5]] * 24, **settings, **constraint)}
        assert texts == set(constraint["choices"])
    for tokens in tc.generate(model, [[5]] * 4, **settings, json_schema=PERSON):
        assert_valid(text_of(tokenizer, tokens), PERSON)


@pytest.mark.filterwarnings("error:tensorcast cannot page")
def test_tokens_do_not_depend_on_steps_in_flight_preemptions_restarts_or_cached_prefixes(tokenizer, as_on_gpu):
    model, (prompts, all_params) = new_model().to(as_on_gpu), mixed_requests()
    engine = tc.Engine(model, max_batch=6, cache_tokens=64, prefill_chunk=7, block_size=4, tokenizer=tokenizer)
    engine._core._max_in_flight = 1
    alone = [run(engine, [prompt], [params])[0] for prompt, params in zip(prompts, all_params, strict=True)]
    assert_valid(text_of(tokenizer, alone[0].tokens), PERSON)
    assert re.fullmatch(DIGITS, text_of(tokenizer, alone[2].tokens)) and not engine.stats.preemptions

    for engine._core._max_in_flight, restart_every in (2, 1000), (3, 1000), (2, 23):
        requests = [engine.add(prompt, params) for prompt, params in zip(prompts, all_params, strict=True)]
        aborted = engine.add(prompts[0], all_params[0])
        results = Results(engine)
        for step in itertools.takewhile(lambda _: engine.has_work(), itertools.count(1)):
            results.step()
            if step % restart_every == 0:
                engine.reset_prefix_cache()
            if len(results[aborted].tokens) == 2 and not results[aborted].finish:
                engine.abort(aborted)
        assert [results[request] for request in requests] == alone
        assert results[aborted].finish == "abort"
    assert engine.stats.preemptions and engine.stats.cached_tokens and not engine._core._constrained


def test_a_forward_pass_is_launched_before_the_mask_that_it_needs(model, tokenizer, monkeypatch):
    events = []

    def record(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: events.append(name) or method(*args))

    monkeypatch.setattr(core, "STEPS_IN_FLIGHT", {"cpu": 2})
    engine = tc.Engine(model, max_batch=2, cache_tokens=64, tokenizer=tokenizer)
    for owner, name in (ModelRunner, "execute"), (Sampler, "sample_within"), (core.EngineCore, "_add_tokens"):
        record(owner, name)
    run_one(engine, regex=DIGITS, max_new_tokens=3)
    assert events == ["execute", "sample_within", *["execute", "_add_tokens", "sample_within"] * 2, "_add_tokens"]
    events.clear()
    run_one(engine, max_new_tokens=3, stop_tokens=[])
    assert events == ["execute", "execute", "_add_tokens", "execute", "_add_tokens", "_add_tokens"]


@pytest.mark.parametrize("stride", slow_except([1, 7], 7))
def test_an_interrupt_at_any_point_of_a_step_changes_no_token(model, tokenizer, monkeypatch, stride):
    monkeypatch.setattr(core, "STEPS_IN_FLIGHT", {"cpu": 2})
    engine = tc.Engine(model, max_batch=2, cache_tokens=64, tokenizer=tokenizer)
    params = tc.SamplingParams(regex="[a-f][0-9][g-k][5-9]", temperature=1.0, seed=0, max_new_tokens=8)
    (expected,) = run(engine, [[5]], [params])
    for call_number in itertools.count(0, stride):
        request = engine.add([5], params)
        results = Results(engine).step()
        was_interrupted = step_with_interrupt(results, call_number)
        assert results.drain()[request] == expected
        if not was_interrupted:
            break
    assert call_number > 50


def test_stop_tokens_end_a_text_only_where_it_is_valid(engine, tokenizer):
    for end in END, TURN_END:
        result = run_one(engine, regex="[x-z]{3,}", logit_bias={end: 100.0})
        assert (len(result.tokens), result.tokens[-1], result.finish) == (4, end, "stop")
    eager_to_end = {"regex": "[x-z]{3,}", "logit_bias": {END: 100.0}}
    assert len(run_one(engine, **eager_to_end, min_new_tokens=6).tokens) == 7
    result = run_one(engine, **eager_to_end, stop_tokens=[])
    assert END not in result.tokens and result.finish == "length"

    x = tokenizer.convert_tokens_to_ids("x")
    result = run_one(engine, regex="[x-z]{3,}", stop_tokens=[x], logit_bias={x: 100.0})
    assert re.fullmatch("[yz]{3}x", text_of(tokenizer, result.tokens))


@pytest.mark.parametrize("settings", [{}, {"stop_tokens": []}, {"min_new_tokens": 20}, {"max_new_tokens": 3}])
def test_a_text_that_cannot_go_on_ends_without_a_stop_token(engine, tokenizer, settings):
    result = run_one(engine, regex="[x-z]{3}", **settings)
    assert (len(result.tokens), result.finish) == (3, "stop")


def test_tokens_that_only_the_model_or_only_the_tokenizer_has_are_never_chosen(engine, tokenizer):
    extra = dict.fromkeys(range(len(tokenizer), VOCAB_SIZE), 100.0)
    assert min(run_one(engine, logit_bias=extra).tokens) >= len(tokenizer)
    assert max(run_one(engine, regex="(.|\n){60}", logit_bias=extra).tokens) < len(tokenizer)

    larger = new_tokenizer()
    larger.add_tokens([f"<extra{number}>" for number in range(50)], special_tokens=True)
    engine = tc.Engine(engine._model, max_batch=1, cache_tokens=64, tokenizer=larger)
    assert re.fullmatch(DIGITS, text_of(larger, run_one(engine, regex=DIGITS).tokens))
    assert "one that the model lacks" in run_one(engine, grammar='start: "x" <extra49>').error


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_request_whose_settings_ban_all_that_fits_fails_alone(engine, model, tokenizer, temperature):
    bans = {tokenizer.convert_tokens_to_ids(letter): -math.inf for letter in "xy"}
    all_params = [
        tc.SamplingParams(regex="[0-9][xy]", logit_bias=bans, temperature=temperature),
        tc.SamplingParams(max_new_tokens=5),
    ]
    failed, other = run(engine, [[5], [6]], all_params)
    assert failed.finish == "error" and "every token that its regex allows" in failed.error
    assert [other.tokens] == each_alone(model, [[6]], 5)


def test_a_grammar_that_becomes_too_complex_fails_alone(engine):
    ambiguous = "start: " + '"x" ' * 2 + "item\nitem: " + " | ".join(f'"y" "{number}"' for number in range(3000))
    all_params = [tc.SamplingParams(grammar=ambiguous), tc.SamplingParams(regex=DIGITS)]
    failed, other = run(engine, [[5], [6]], all_params)
    assert failed.finish == "error" and "the grammar of the request fails after" in failed.error
    assert other.finish == "stop"


def test_the_generation_config_cannot_break_a_constraint(model, tokenizer):
    model.generation_config.update(forced_eos_token_id=END, remove_invalid_values=True, no_repeat_ngram_size=1)
    (tokens,) = tc.generate(model, [[5]], 6, regex="[A-Z]{9}", temperature=1.0, seed=0, tokenizer=tokenizer)
    assert re.fullmatch("[A-Z]{6}", tokenizer.decode(tokens)) and len(set(tokens)) == 6


def test_a_model_that_cannot_be_paged_gives_the_same_tokens(model, tokenizer):
    settings = {"json_schema": PERSON, "temperature": 1.0, "seed": 1, "tokenizer": tokenizer}
    prompts = random_prompts(3, 3, 5)
    expected = tc.generate(model, prompts, 60, **settings)
    hooked = new_model()
    hooked.load_state_dict(model.state_dict())
    hooked.model.norm.register_forward_hook(lambda *_: None)
    with pytest.warns(match="cannot page"):
        assert tc.generate(hooked, prompts, 60, **settings) == expected


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_ranks_give_the_tokens_of_one_process(tokenizer, layout, monkeypatch):
    monkeypatch.setattr(core, "STEPS_IN_FLIGHT", {"cpu": 2})
    model, (prompts, all_params) = new_model(num_hidden_layers=2), mixed_requests()
    all_params[-1] = dataclasses.replace(all_params[-1], regex="x", logit_bias={tokenizer.encode("x")[0]: -math.inf})

    def serve(own):
        engine = tc.Engine(own, max_batch=6, cache_tokens=64, prefill_chunk=7, block_size=4, tokenizer=tokenizer)
        results = [(result.tokens, result.finish) for result in run(engine, prompts, all_params)]
        return results, tc.generate(own, prompts[:2], 50, json_schema=PERSON, tokenizer=tokenizer)

    expected = serve(copy.deepcopy(model))
    parallel = tc.ParallelConfig(**{layout: 2})
    assert run_ranks(2, lambda _: serve(tc.prepare(copy.deepcopy(model), parallel=parallel))) == [expected] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_masks_change_only_the_banned_logits_of_their_rows(device, dtype, monkeypatch):
    monkeypatch.setattr(masks, "MAX_MASKED_LOGITS", 150)
    logits = torch.randn(6, 75, device=device).to(dtype)
    original = logits.clone()
    allowed = np.random.default_rng(0).random((6, 75)) < 0.5
    allowed[[1, 4]] = True
    allowed[5, 64:] = False
    by_row = {row: np.packbits(allowed[row], bitorder="little") for row in (0, 2, 3, 5)}
    by_row[5] = by_row[5][:8]  # a model may have more logits than embeddings
    result = masks.masked_logits(logits, by_row, Transfers(logits.device))
    assert torch.equal(result.cpu(), original.cpu().masked_fill(torch.from_numpy(~allowed), -math.inf))
    assert torch.equal(logits, original)


def nested(depth):
    return json.loads('{"items":' * (depth - 1) + "{}" + "}" * (depth - 1))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"json_schema": "{"}, "json_schema is not valid JSON"),
        ({"json_schema": [1]}, "must be a JSON object"),
        ({"json_schema": {"const": {1}}}, "cannot be written as JSON"),
        ({"json_schema": {"const": math.nan}}, "cannot be written as JSON"),
        ({"json_schema": nested(65)}, "more than 64 levels"),
        ({"json_schema": "[" * 100_000}, "more than 64 levels"),
        ({"json_schema": {"title": "é" * (MAX_CONSTRAINT_BYTES // 2)}}, "at most 262144 bytes"),
        ({"json_schema": {"x-guidance": 1}}, "x-guidance"),
        ({"json_object": 1}, "True or False"),
        ({"regex": re.compile("a")}, "must be a string"),
        ({"regex": "a\\"}, "ends with a backslash"),
        ({"grammar": "\ud800"}, "not valid Unicode"),
        ({"choices": "ab"}, "list of one or more strings"),
        ({"choices": []}, "list of one or more strings"),
        ({"choices": ["a", ""]}, "none of which is empty"),
        ({"regex": "a", "json_object": True}, "not both json_object and regex"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_constraint_of_the_wrong_type_or_size_is_refused_without_a_model(settings, message):
    with pytest.raises(tc.TensorcastError, match=message):
        tc.SamplingParams(**settings)


def test_constraints_are_copied_and_reach_other_ranks_unchanged():
    schema = copy.deepcopy(PERSON)
    params = tc.SamplingParams(json_schema=schema)
    schema.clear()
    assert list(json.loads(params.json_schema)["properties"]) == ["name", "age"]
    assert tc.SamplingParams(json_object=False, json_schema=nested(64)).constraint == "json_schema"
    for given in params, tc.SamplingParams(choices=["a", "b"]):
        assert {tc.SamplingParams.from_json(json.loads(json.dumps(given.to_json())))} == {given}


def test_an_invalid_or_unsupported_constraint_is_refused_when_it_is_added(engine):
    chain = {str(number): {"$ref": f"#/$defs/{number + 1}"} for number in range(6000)}
    cases = [
        ({"json_schema": {"type": "list"}}, "Invalid type: list"),
        ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"json_schema": {"type": "string", "format": "colour"}}, "Unknown format: colour"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "Unsatisfiable"),
        ({"json_schema": {"properties": {"default": {"enum": [2**53 + 1]}}}}, r"enum needs a number beyond 2\*\*53"),
        ({"json_schema": {"minimum": 2**60}}, "minimum needs a number"),
        ({"json_schema": {"minProperties": 2}}, "could repeat"),
        ({"json_schema": {"$ref": "#/missing"}}, "does not exist"),
        ({"json_schema": {"$ref": "#"}}, "allows no text"),
        ({"json_schema": {"$ref": "#/$defs/0", "$defs": chain | {"6000": {}}}}, "chain of rules or references"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": ""}, "allows no text that is not empty"),
        ({"grammar": "start: other"}, "unknown name"),
        ({"grammar": 'start: %json {"not": {}, "x-guidance": {"lenient": true}}'}, "Unimplemented keys"),
        ({"grammar": "root ="}, "neither Lark"),
        ({"grammar": "root =" * 1000}, "neither Lark"),
    ]
    for settings, message in cases:
        with pytest.raises(tc.TensorcastError, match=message):
            engine.add([5], tc.SamplingParams(**settings))
    assert not engine.has_work()


def test_a_constraint_that_compiles_slowly_is_refused_in_time(engine, monkeypatch):
    monkeypatch.setattr(grammars, "TRIAL_SECONDS", 0.5)
    start = time.monotonic()
    with pytest.raises(tc.TensorcastError, match="too complex: it takes more than"):
        engine.add([5], tc.SamplingParams(regex="a?" * 100_000))
    assert time.monotonic() - start < 5


def test_a_reference_to_another_document_is_never_fetched(engine, tmp_path):
    path = tmp_path / "schema.json"
    path.write_text("{}")
    connections = []
    with http.server.HTTPServer(("127.0.0.1", 0), lambda *args: connections.append(args)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for address in f"http://127.0.0.1:{server.server_port}/schema.json", path.as_uri():
            for settings in {"json_schema": {"$ref": address}}, {"grammar": f"start: {json_rule({'$ref': address})}"}:
                with pytest.raises(tc.TensorcastError, match="does not fetch"):
                    engine.add([5], tc.SamplingParams(**settings))
        server.shutdown()
    assert not connections


def test_a_constraint_needs_a_tokenizer_that_llguidance_can_read(model):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    cases = {
        "needs tokenizer=": None,
        "cannot apply a constraint with this tokenizer": transformers.PreTrainedTokenizerFast(tokenizer_object=words),
        "ByT5Tokenizer is not": transformers.ByT5Tokenizer(),
    }
    for message, tokenizer in cases.items():
        with pytest.raises(tc.TensorcastError, match=message):
            tc.generate(model, [[5]], regex="a", tokenizer=tokenizer)


@pytest.mark.parametrize("encoding", slow_except(["utf-8-sig", "utf-16"], "utf-8-sig"))
def test_the_command_takes_a_constraint(model, tokenizer, tmp_path, capsys, encoding):
    for part in model, tokenizer:
        part.save_pretrained(tmp_path / "model")
    schema, grammar = tmp_path / "schema.json", tmp_path / "digits.gbnf"
    schema.write_text(json.dumps(PERSON, indent=2), encoding, newline="\r\n")
    grammar.write_text('root ::= digit "é"\ndigit ::= [0-9]\n', encoding, newline="\r\n")
    command = ["generate", str(tmp_path / "model"), "hello", "--raw"]

    def answer(*flags):
        assert main([*command, *flags]) == 0
        return capsys.readouterr().out.removesuffix("\n")

    assert_valid(answer("--json-schema", str(schema)), PERSON)
    assert answer("--json-schema", '{"const": "a ."}') == '"a ."'
    assert re.fullmatch("[0-9]é", answer("--grammar", str(grammar)))
    assert answer("--choice", "up", "--choice", "down") in ("up", "down")
    assert main([*command, "--json-schema", str(grammar)]) != 0
    assert "not valid JSON" in capsys.readouterr().err
