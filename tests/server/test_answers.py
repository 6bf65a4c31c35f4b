"""Requests and answers in the front end alone, with an engine's outputs given by the test."""

import asyncio
import copy
import json
from unittest import mock

import openai
import pytest

from tensorcast.server import answers, protocol
from tensorcast.server.chat import ChatAnswer
from tensorcast.server.completions import CompletionAnswer
from tensorcast.server.engine_client import EngineClient
from tensorcast.server.errors import ApiError
from tensorcast.server.generation import Generation
from tensorcast.server.link import EngineInfo, EngineLoad, SequenceOutput
from tensorcast.server.metrics import Metrics
from tensorcast.server.model import ServedModel, TextTools
from tensorcast.server.settings import EngineSettings, ServerSettings
from tests.server.test_text import TURNS, tokenizer_of

pytestmark = pytest.mark.keeps_compiled

TOOLS = [{"type": "function", "function": {"name": "f"}}]
STRICT_TOOLS = [{"type": "function", "function": {"name": "f", "strict": True}}]
SHOWS_TOOLS = "{{ tools }}" + TURNS
CALLS = {"open": "<call>", "close": "</call>", "content": "json", "repeats": True}
OWN_TEMPLATE = {
    "start_anchor": "<assistant>\n",
    "fields": {"thinking": {"open": "<mind>", "close": "</mind>"}, "tool_calls": CALLS, "content": {}},
}


def model_with(chat_template=TURNS, response_template=None, stop_strings=(), max_new_tokens=None):
    tokenizer = copy.deepcopy(tokenizer_of("byte_level"))
    tokenizer.add_tokens(["<mind>", "</mind>", "<call>", "</call>", "<other>"], special_tokens=True)
    tokenizer.chat_template, tokenizer.response_template = chat_template, response_template
    engine = EngineInfo(400, [tokenizer.eos_token_id], list(stop_strings), max_new_tokens)
    client = mock.MagicMock(register=lambda receivers: receivers)  # so each key is the receiver itself
    return ServedModel(("m",), TextTools(tokenizer), engine, client)


def chat(model, **fields):
    body = json.dumps({"messages": [{"role": "user", "content": "a"}]} | fields)
    return ChatAnswer(protocol.parse(protocol.ChatRequest, body.encode()), model)


def completion(model, **fields):
    body = json.dumps({"prompt": "a"} | fields)
    return CompletionAnswer(protocol.parse(protocol.CompletionRequest, body.encode()), model)


def generation_of(model, answer, text, finish="stop", error=None):
    generation = Generation(model, answer.job, 0.0)
    (receiver,) = generation._keys
    receiver.receive(SequenceOutput(0, model.tokenizer.encode(text)), 0.0)
    receiver.receive(SequenceOutput(0, [model.tokenizer.eos_token_id], finish, error=error), 0.0)
    return generation


def choice_for(model, answer, text):
    response = asyncio.run(answers.whole_response(generation_of(model, answer, text), answer))
    return json.loads(response.body)["choices"][0]


def test_a_tokenizers_own_response_template_may_delimit_with_special_tokens():
    model = model_with(SHOWS_TOOLS, OWN_TEMPLATE)
    text = "<mind>a</mind>b<other>" + 2 * '<call>{"name": "f", "arguments": {"x": "é"}}</call>'
    message = choice_for(model, chat(model, tools=TOOLS), text)["message"]
    assert (message["reasoning"], message["content"]) == ("a", "b")
    assert [call["function"] for call in message["tool_calls"]] == 2 * [{"name": "f", "arguments": '{"x": "é"}'}]
    brief = chat(model, tools=TOOLS, parallel_tool_calls=False, include_reasoning=False)
    message = choice_for(model, brief, text)["message"]
    assert (message["reasoning"], len(message["tool_calls"])) == (None, 1)
    choice = choice_for(model, chat(model, tools=TOOLS, tool_choice="none"), text)
    assert choice["finish_reason"] == "stop" and "tool_calls" not in choice["message"]


@pytest.mark.parametrize(
    ("templates", "fields", "cause"),
    [
        ((TURNS,), {"tools": TOOLS}, "cannot show it tools"),
        ((SHOWS_TOOLS,), {"tools": TOOLS}, "format of this model's tool calls is unknown"),
        ((SHOWS_TOOLS, OWN_TEMPLATE), {"tools": STRICT_TOOLS}, "strict"),
        ((SHOWS_TOOLS, OWN_TEMPLATE), {"tools": TOOLS, "response_format": {"type": "json_object"}}, "no way to call"),
        ((TURNS,), {"tools": TOOLS, "tool_choice": {"function": {"name": "g"}}}, "not among the tools"),
        ((TURNS,), {"reasoning_effort": "low"}, "no setting for reasoning_effort"),
        ((TURNS,), {"guided_regex": "a", "response_format": {"type": "json_object"}}, "only one of"),
        ((None,), {}, "no chat template"),
    ],
)
def test_what_the_models_templates_cannot_do_is_refused(templates, fields, cause):
    with pytest.raises(ApiError, match=cause):
        chat(model_with(*templates), **fields)


def test_the_generation_config_gives_the_length_and_the_stop_strings():
    plain, configured = model_with(), model_with(stop_strings=["b"], max_new_tokens=1000)
    assert completion(plain).job.params[0].max_new_tokens == 16
    assert completion(configured).job.params[0].max_new_tokens == 399
    assert choice_for(configured, completion(configured), "aabba")["text"] == "aa"
    assert choice_for(configured, completion(configured, stop=[]), "aabba")["text"] == "aabba"


def test_an_error_in_a_stream_is_its_last_event():
    model = model_with()
    answer = completion(model, stream=True)
    send = mock.AsyncMock()
    asyncio.run(answers.EventStream(generation_of(model, answer, "a", "error", "it broke"), answer)({}, None, send))
    text, error, end = (call.args[0]["body"].removeprefix(b"data: ") for call in send.call_args_list[1:])
    assert json.loads(text)["choices"][0]["text"] == "a" and end == b"[DONE]\n\n"
    assert json.loads(error) == {"error": {"message": "it broke", "type": "server_error", "param": None, "code": 500}}


def test_a_client_that_stops_reading_is_dropped(monkeypatch):
    async def send(message):
        await asyncio.sleep(5 if "body" in message else 0)

    monkeypatch.setattr(answers, "CLIENT_TIMEOUT_S", 0.01)
    model = model_with()
    answer = completion(model, stream=True)
    with pytest.raises(TimeoutError):
        asyncio.run(answers.EventStream(generation_of(model, answer, "a"), answer)({}, None, send))


@pytest.mark.parametrize("name", ["moderation", "prompt_cache_options", "repetition_detection", "logprob_token_ids"])
def test_newer_fields_of_openai_and_vllm_are_refused(name):
    with pytest.raises(ApiError, match=f"{name} is not supported"):
        chat(model_with(), **{name: {"a": 1}})


def test_an_assistants_refusal_is_its_text():
    model = model_with()
    refusal = openai.types.chat.ChatCompletionMessage(role="assistant", refusal="no").model_dump()
    (prompt,) = chat(model, messages=[{"role": "user", "content": "a"}, refusal]).job.prompts
    assert "<assistant>\nno<end>" in model.tokenizer.decode(prompt)


@pytest.mark.parametrize("arguments", ['{"x": "\\ud83d"}', "[" * 5000], ids=["half a character", "too deep"])
def test_earlier_arguments_that_cannot_be_tokenized_are_refused(arguments):
    model = model_with("{{ messages[0].tool_calls | tojson }}" + TURNS)
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    with pytest.raises(ApiError, match="not valid JSON"):
        chat(model, messages=[message])


def test_a_large_constraint_is_not_copied_for_very_many_prompts():
    model, schema = model_with(), {"description": "a" * 2**17}
    assert len(completion(model, prompt=["a"] * 16, guided_json=schema).job.params) == 16
    with pytest.raises(ApiError, match="send fewer prompts"):
        completion(model, prompt=["a"] * 1024, guided_json=schema)


def test_a_fault_in_writing_a_stream_is_its_last_event_and_is_logged_without_the_text(capsys):
    model = model_with()
    answer = completion(model, stream=True)
    answer.chunks = mock.Mock(side_effect=KeyError("private words"))
    send = mock.AsyncMock()
    asyncio.run(answers.EventStream(generation_of(model, answer, "a"), answer)({}, None, send))
    error, end = (call.args[0]["body"].removeprefix(b"data: ") for call in send.call_args_list[1:])
    assert json.loads(error)["error"]["code"] == 500 and end == b"[DONE]\n\n"
    log = capsys.readouterr().err
    assert "KeyError" in log and "private" not in log


def test_a_fault_in_decoding_fails_only_its_own_request(capsys):
    client = EngineClient(ServerSettings(EngineSettings("m"), ("m",)), mock.Mock())
    broken, other = mock.Mock(), mock.Mock()
    broken.receive.side_effect = ValueError("private words")
    client._take_step(mock.Mock(), [[key, [1]] for key in client.register([broken, other])], list(EngineLoad()))
    assert broken.fail.call_args.args[0].status == 500
    assert other.receive.called and not other.fail.called
    assert "private" not in capsys.readouterr().err


@pytest.mark.parametrize(("has_prefix_cache", "queries"), [(True, 7), (False, 0)])
def test_only_a_prefix_cache_has_queries(has_prefix_cache, queries):
    metrics, load = Metrics("m", has_prefix_cache), EngineLoad(prompt_tokens=7)
    metrics.record_load([load], load, EngineLoad())
    assert f'prefix_cache_queries_total{{model_name="m"}} {queries}.0' in metrics.render().decode()
