"""Streams of text: detokenizing, stop strings, and dividing an answer into content, reasoning and tool calls."""

import functools
import json

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorcast.server.detokenizer import Detokenizer, StopStrings, Vocabulary
from tensorcast.server.message_parsers import ARGUMENTS, CALL, CONTENT, REASONING, CallLines, TemplateParser
from tensorcast.server.response_templates import infer_response_template

pytestmark = pytest.mark.keeps_compiled

TEXTS = st.text("ab é龘😀\n", max_size=20)
TURNS = "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}<end>\n{% endfor %}<assistant>\n"


@functools.cache
def tokenizer_of(kind):
    """Return a tokenizer that splits characters into bytes, as GPT-2's does, or as SentencePiece's fallback does."""
    decoders, pre_tokenizers = tokenizers.decoders, tokenizers.pre_tokenizers
    if kind == "byte_level":
        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=264, initial_alphabet=alphabet, show_progress=False)
        backend.train_from_iterator(["龘龘龘 é龘 ab😀😀"], trainer)
    else:
        pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
        model = tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, [("▁", "a")])
        backend = tokenizers.Tokenizer(model)
        backend.model.byte_fallback = True
        backend.normalizer = tokenizers.normalizers.Sequence(
            [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        )
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        backend.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback"])
@settings(max_examples=100)
@given(prompt=TEXTS, answer=TEXTS)
def test_pieces_join_to_the_text_that_follows_the_prompt(kind, prompt, answer):
    tokenizer = tokenizer_of(kind)
    vocabulary = Vocabulary(tokenizer)
    token_ids = tokenizer.encode(f"b{prompt}b{answer}")
    start = next(end for end in range(1, 200) if tokenizer.decode(token_ids[:end]) == f"b{prompt}b")
    detokenizer = Detokenizer(vocabulary, {tokenizer.eos_token_id}, token_ids[:start])
    pieces = [detokenizer.add(each) for token in token_ids[start:] for each in (tokenizer.eos_token_id, token, 9999)]
    assert ("".join(pieces), detokenizer.flush()) == (answer, "")
    assert b"".join(map(vocabulary.token_bytes, token_ids[start:])) == answer.encode()


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback"])
def test_a_character_may_begin_in_the_prompt_and_broken_ones_are_not_held_forever(kind):
    vocabulary = Vocabulary(tokenizer_of(kind))
    of_byte = {vocabulary.token_bytes(token): token for token in range(256)}
    first, *rest = (of_byte[bytes([byte])] for byte in "€".encode())
    assert list(map(Detokenizer(vocabulary, (), [first]).add, rest)) == ["", "€"]
    detokenizer = Detokenizer(vocabulary, ())
    given_out = "".join(map(detokenizer.add, [first] * 200))
    assert len(given_out) > 100 and given_out + detokenizer.flush() == "\ufffd" * 200


@settings(max_examples=200)
@given(
    pieces=st.lists(st.text("abc", max_size=3)), strings=st.lists(st.text("abc", min_size=1, max_size=4), min_size=1)
)
def test_text_ends_before_the_first_stop_string_and_no_more_is_held_than_may_begin_one(pieces, strings):
    stops = StopStrings(strings, keeps_match=False)
    seen = passed = ""
    for piece in pieces:
        seen += piece
        passed += stops.add(piece)
        starts = [seen.index(string) for string in strings if string in seen]
        if starts:
            assert passed == seen[: min(starts)] and seen[len(passed) :].startswith(stops.match)
            return
        assert stops.match is None and any(string.startswith(seen[len(passed) :]) for string in strings)
    assert passed + stops.flush() == seen


def parsed(parser, text, size):
    """Feed a text in pieces of that size, and return the content, the reasoning and the calls."""
    pieces = [piece for start in range(0, len(text), size) for piece in parser.feed(text[start : start + size], False)]
    texts = {CONTENT: "", REASONING: ""}
    calls = []
    for kind, piece in pieces + parser.feed("", True):
        if kind == CALL:
            calls.append([piece, ""])
        elif kind == ARGUMENTS:
            calls[-1][1] += piece
        else:
            texts[kind] += piece
    return texts[CONTENT], texts[REASONING], [(name, json.loads(arguments)) for name, arguments in calls]


JSON_TAGS = '<think> <tool_call>{\\"name\\": , \\"arguments\\": }'
CALL_OF_F = '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=f>\n<parameter=x>\n1\n</parameter>\n</function>\n</tool_call>"
F = ("f", {"x": 1})


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(
    ("markers", "opened", "text", "expected"),
    [
        (JSON_TAGS, "", f"<think>\nA b\n</think>\n\nC < d\n{CALL_OF_F}\n{CALL_OF_F}", ("C < d", "A b", [F, F])),
        (JSON_TAGS, "<think>\n", "A\n</think>\n\nB", ("B", "A", [])),
        (JSON_TAGS, "<think>\n\n</think>\n\n", "B", ("B", "", [])),
        (JSON_TAGS, "", "<think>cut", ("", "cut", [])),
        (JSON_TAGS, "", "A <tool_call>{oops}</tool_call> B", ("A <tool_call>{oops}</tool_call> B", "", [])),
        (JSON_TAGS, "", '<tool_call>{"name": "f", "arg', ('<tool_call>{"name": "f", "arg', "", [])),
        (JSON_TAGS, "", "<tool_call>3</tool_call>", ("<tool_call>3</tool_call>", "", [])),
        ("<tool_call><function=f><parameter=x>", "", XML_CALL, ("", "", [F])),
        ('{"name": "f", "parameters": }', "", '{"name": "f", "parameters": {"x": 1}}', ("", "", [F])),
    ],
)
def test_the_chat_templates_markers_choose_how_an_answer_is_parsed(markers, opened, text, expected, size):
    tokenizer = tokenizer_of("byte_level")
    tokenizer.chat_template = f"{{# {markers} #}}{TURNS}{opened}"
    template = infer_response_template(tokenizer, tokenizer.chat_template)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "<think><tool_call>"}], tokenize=False)
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"x": {"type": "integer"}}}}}]
    parser = TemplateParser(tokenizer.get_response_parser(template, prefix=prompt, tools=tools), keeps_edges=False)
    assert parsed(parser, text, size) == expected


def test_a_chat_template_without_markers_has_no_response_template():
    assert infer_response_template(tokenizer_of("byte_level"), TURNS) is None


@given(values=st.lists(st.text('}\n"{a', max_size=5), min_size=1, max_size=3), size=st.integers(1, 50))
def test_required_calls_are_streamed_as_they_are_written(values, size):
    calls = [(f"f{index}", {"x": {"y": value}}) for index, value in enumerate(values)]
    text = "\n".join(json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls)
    assert parsed(CallLines(), text, size) == ("", "", calls)
