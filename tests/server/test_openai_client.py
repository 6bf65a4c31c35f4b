"""The official client against one server of SmolLM2-135M, which all of these tests share."""

import concurrent.futures
import json
import re
import signal

import httpx
import jsonschema
import openai
import pydantic
import pytest
import torch
import transformers

from tensorcast.server.settings import MAX_BODY_BYTES
from tests.server.running import KEY, serving, wait_until
from tests.server.soak import soak

# The client marks the route for plain completions as deprecated.
pytestmark = [pytest.mark.hub, pytest.mark.keeps_compiled, pytest.mark.filterwarnings("ignore:deprecated")]

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 8
QUEUE = 4
# The model's own template knows no tools and no reasoning. This goes before it, and changes no plain conversation.
ADDITIONS = (
    "{% if tools %}{{ tools | map(attribute='function.name') | join(' ') }}{% endif %}"
    "{% if enable_thinking %}Think.{% endif %}"
    '{# <think></think> <tool_call>{"name": ..., "arguments": ...}</tool_call> #}'
)
SHORT = {"role": "system", "content": "Help."}
QUESTION = [SHORT, {"role": "user", "content": "What is the capital of France?"}]
UNIT = {"type": "object", "properties": {"unit": {"$ref": "#/$defs/unit"}}, "required": ["unit"]}
UNIT |= {"$defs": {"unit": {"enum": ["C", "F"]}}, "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "heat", "parameters": UNIT}}]
TOOLS += [{"type": "function", "function": {"name": "time"}}]
LONG = {"prompt": "Once", "max_tokens": 4000, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(NAME)


@pytest.fixture(scope="module")
def eager():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


@pytest.fixture(scope="module")
def server(tokenizer, tmp_path_factory):
    template = tmp_path_factory.mktemp("server") / "template.jinja"
    template.write_text(ADDITIONS + tokenizer.chat_template)
    sizes = "--batch", str(BATCH), "--max-queue", str(QUEUE), "--cache-tokens", "4096"
    with serving(NAME, *sizes, "--chat-template", str(template)) as running:
        yield running


def whole_and_streamed(create, **fields):
    """Run a request in both ways at once, so that they share their steps."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        whole = pool.submit(create, model=NAME, **fields)
        chunks = list(create(model=NAME, stream=True, stream_options={"include_usage": True}, **fields))
    *chunks, last = chunks
    assert not last.choices and all(chunk.usage is None for chunk in chunks)
    counts = {"prompt_tokens", "completion_tokens", "total_tokens"}
    assert last.usage.model_dump(include=counts) == whole.result().usage.model_dump(include=counts)
    for choice in whole.result().choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        yield whole.result(), choice, own


def complete(server, prompt, extra=None, **fields):
    """Return a completion, having checked that its stream joins to the same."""
    for whole, choice, parts in whole_and_streamed(  # noqa: B007
        server.client.completions.create, prompt=prompt, extra_body=extra, **fields
    ):
        assert "".join(part.text for part in parts) == choice.text
        if choice.logprobs:
            assert [token for part in parts for token in part.logprobs.tokens] == choice.logprobs.tokens
    return whole


def chat(server, messages=QUESTION, extra=None, **fields):
    """Return a chat completion, having checked that its stream joins to the same."""
    for whole, choice, parts in whole_and_streamed(  # noqa: B007
        server.client.chat.completions.create, messages=messages, extra_body=extra, **fields
    ):
        deltas = [part.delta for part in parts]
        assert deltas[0].role == "assistant"
        assert "".join(delta.content or "" for delta in deltas) == (choice.message.content or "")
        assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == (choice.message.reasoning or "")
        calls = {}
        for call in (call for delta in deltas for call in delta.tool_calls or ()):
            calls.setdefault(call.index, [call.function.name, ""])[1] += call.function.arguments
        assert list(calls.values()) == calls_of(choice)
        if choice.logprobs:
            streamed = [entry.token for part in parts if part.logprobs for entry in part.logprobs.content]
            assert streamed == [entry.token for entry in choice.logprobs.content]
    return whole


def calls_of(choice):
    return [[call.function.name, call.function.arguments] for call in choice.message.tool_calls or ()]


def saying(text):
    return {"structured_outputs": {"choice": [text]}}


def test_a_chat_has_the_tokens_and_logprobs_of_transformers(server, tokenizer, eager):
    answer = chat(server, max_completion_tokens=7, logprobs=True, top_logprobs=2, extra={"return_token_ids": True})
    (choice,) = answer.choices
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=True)["input_ids"]
    rows = eager(torch.tensor([prompt + choice.token_ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    assert choice.token_ids == rows.argmax(-1).tolist()  # the model's generation config is greedy
    assert (choice.message.content, choice.finish_reason) == ("The capital of France is Paris.", "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(prompt), len(rows))
    given = [[top.logprob for top in entry.top_logprobs] for entry in choice.logprobs.content]
    torch.testing.assert_close(torch.tensor(given), rows.topk(2).values, atol=1e-3, rtol=0)


def test_echo_scores_a_batch_of_token_prompts(server, tokenizer, eager):
    texts = ["Héllo 😀 world", "One"]
    prompts = [tokenizer.encode(text) for text in texts]
    answer = complete(server, prompts, echo=True, logprobs=1, max_tokens=0)
    assert [choice.text for choice in answer.choices] == texts
    scores = answer.choices[0].logprobs
    rows = eager(torch.tensor(prompts[:1])).logits[0].log_softmax(-1)
    expected = [rows[place, token].item() for place, token in enumerate(prompts[0][1:])]
    assert scores.token_logprobs == [None, *(pytest.approx(value, abs=1e-3) for value in expected)]
    assert texts[0][scores.text_offset[-1] :] == scores.tokens[-1] == " world"
    assert answer.choices[1].logprobs.token_logprobs == [None]

    choice = complete(server, "One, two,", echo=True, logprobs=0, max_tokens=1).choices[0]
    assert (choice.text, choice.logprobs.text_offset) == ("One, two, three", [0, 3, 4, 8, 9])
    scored = server.client.completions.create(
        model=NAME, prompt=texts[0], max_tokens=1, extra_body={"prompt_logprobs": 0}
    )
    assert scored.choices[0].prompt_logprobs[1][str(prompts[0][1])]["logprob"] == pytest.approx(expected[0], abs=1e-3)


def test_streams_keep_characters_whole_and_end_before_a_stop_string(server):
    choice = complete(server, "Say", saying("😀龘é😀!"), stop="é😀", logprobs=0).choices[0]
    assert (choice.text, choice.finish_reason, choice.stop_reason) == ("😀龘", "stop", "é😀")
    assert choice.logprobs.tokens[0].startswith("bytes:\\xf0")
    assert complete(server, "Say", saying("龘"), max_tokens=1).choices[0].text == "\ufffd"
    counting = "One, two, three,"
    answer = complete(server, counting, stop=["r, fi", "two"])
    assert (answer.choices[0].text, answer.usage.completion_tokens) == (" fou", 3)
    assert complete(server, counting, {"include_stop_str_in_output": True}, stop="r, fi").choices[0].text == " four, fi"
    assert complete(server, counting, stop="four, x", max_tokens=2).choices[0].text == " four,"
    assert complete(server, counting, {"min_tokens": 2}, stop=",").choices[0].text == " four, five"


def test_seeds_repeat_and_choices_differ(server):
    answer = complete(server, "Once upon", n=3, seed=-7, temperature=1.5, top_p=0.99, max_tokens=4)
    texts = [choice.text for choice in answer.choices]
    assert len(set(texts)) == 3
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (2, 12)
    assert complete(server, "Once upon", seed=-6, temperature=1.5, top_p=0.99, max_tokens=4).choices[0].text == texts[1]


@pytest.mark.parametrize(
    "fields", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 2}, {"top_k": 1}, {"min_p": 1}]
)
def test_sampling_fields_reach_the_engine(server, fields):
    is_penalty = "penalty" in next(iter(fields))
    bias = {"logit_bias": {"100": 100, "101": 100, "102": 100}} if is_penalty else {}
    settings = {"model": NAME, "prompt": "Once upon", "max_tokens": 4, "seed": 0, **bias}
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        greedy = pool.submit(server.client.completions.create, **settings)
        edited = server.client.completions.create(**settings, temperature=0 if is_penalty else 5, extra_body=fields)
    assert (edited.choices[0].text != greedy.result().choices[0].text) == is_penalty


def test_end_tokens(server, tokenizer):
    ending = {"logit_bias": {str(tokenizer.eos_token_id): 100}, "max_tokens": 2}
    answer = complete(server, "A", **ending)
    assert (answer.choices[0].text, answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("", "stop", 1)
    choice = complete(server, "A", {"ignore_eos": True, "skip_special_tokens": False}, **ending).choices[0]
    assert (choice.text, choice.finish_reason) == (2 * tokenizer.eos_token, "length")
    (comma,) = tokenizer.encode(",")
    choice = complete(server, "One, two, three,", {"stop_token_ids": [comma]}).choices[0]
    assert (choice.text, choice.stop_reason) == (" four", comma)


def test_structured_output(server):
    class Verdict(pydantic.BaseModel):
        ok: bool

    parsed = server.client.chat.completions.parse(model=NAME, messages=QUESTION, response_format=Verdict, temperature=1)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    wanted = {"type": "json_schema", "json_schema": {"name": "unit", "schema": UNIT}}
    jsonschema.validate(json.loads(chat(server, response_format=wanted).choices[0].message.content), UNIT)
    assert chat(server, response_format={"type": "json_object"}, max_tokens=1).choices[0].message.content[0] == "{"
    text = chat(server, extra={"structured_outputs": {"regex": r" \d\d "}}).choices[0].message.content
    assert re.fullmatch(r" \d\d ", text)


def test_forced_tool_calls(server):
    (choice,) = chat(server, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "heat"}}).choices
    assert (choice.finish_reason, choice.message.content, calls_of(choice)[0][0]) == ("tool_calls", None, "heat")
    jsonschema.validate(json.loads(calls_of(choice)[0][1]), UNIT)

    (choice,) = chat(server, tools=TOOLS, tool_choice="required", parallel_tool_calls=False).choices
    ((name, arguments),) = calls_of(choice)
    jsonschema.validate(json.loads(arguments), {"heat": UNIT, "time": {"const": {}}}[name])
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "20"}
    history = [*QUESTION, choice.message, result]
    assert server.client.chat.completions.create(model=NAME, messages=history, max_tokens=1).choices[0].message.content


def test_reasoning_and_free_tool_calls_are_parsed(server):
    text = '<think>Hm.</think> OK <tool_call>{"name": "time", "arguments": {}}</tool_call>'
    (choice,) = chat(server, tools=TOOLS, extra=saying(text)).choices
    assert (choice.message.reasoning, choice.message.content, calls_of(choice)) == ("Hm.", "OK", [["time", "{}"]])
    assert choice.finish_reason == "tool_calls"


def test_tokenizing_follows_the_template(server, tokenizer):
    def rendered(**fields):
        tokens = server.http.post("/tokenize", json={"messages": QUESTION} | fields).json()["tokens"]
        return server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]

    plain = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    assert rendered() == rendered(reasoning_effort="none") == plain
    assert (
        rendered(chat_template_kwargs={"enable_thinking": True}) == rendered(reasoning_effort="low") == f"Think.{plain}"
    )
    assert rendered(tools=TOOLS) == f"heat time{plain}"
    assert rendered(continue_final_message=True).endswith("France?")
    answer = server.http.post("/tokenize", json={"prompt": "Hello there", "return_token_strs": True}).json()
    assert (answer["tokens"], answer["token_strs"]) == (tokenizer.encode("Hello there"), ["Hello", "Ġthere"])
    assert [(model.id, model.max_model_len) for model in server.client.models.list()] == [
        (NAME, answer["max_model_len"])
    ]
    assert server.client.models.retrieve(NAME).id == NAME


def test_a_salt_keeps_cached_prefixes_apart_and_metrics_count_it_all(server):
    server.wait_until_idle()
    before = server.metrics()
    fields = {"model": NAME, "prompt": list(range(100, 120)), "max_tokens": 2}
    answers = [server.client.completions.create(**fields, extra_body={"cache_salt": salt}) for salt in "aab"]
    assert [answer.usage.prompt_tokens_details.cached_tokens for answer in answers] == [0, 16, 0]
    grown = {name: value - before[name] for name, value in server.metrics().items()}
    expected = {"prompt_tokens_total": 60, "generation_tokens_total": 6, "request_success_total:length": 3}
    expected |= {"prefix_cache_queries_total": 60, "prefix_cache_hits_total": 16, "num_preemptions_total": 0}
    expected |= {"time_to_first_token_seconds_count": 3, "inter_token_latency_seconds_count": 3}
    assert {name: grown[name] for name in expected} == expected
    phases = [grown[f"request_{phase}_time_seconds_sum"] for phase in ("queue", "prefill", "decode")]
    assert min(phases) > 0 and sum(phases) <= grown["e2e_request_latency_seconds_sum"]


def image(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": 129}, "n: "),
        ({"n": BATCH + QUEUE + 1}, "holds at most"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"max_tokens": 5000}, "maximum context length"),
        ({"messages": [{"role": "user", "content": "a" * 2**21}]}, "maximum context length"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages.0.content.0.type"),
        ({"messages": []}, "messages"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"best_of": 2}, "best_of"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"chat_template": "x"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template"),
        ({"tool_choice": "required"}, "no tools"),
        ({"guided_regex": "("}, "regex"),
        ({"guided_json": {"description": "a" * 2**19}}, "schema"),
        (image("data:image/png;base64,AAAA"), "no vision tower"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, fields, cause, stream):
    with pytest.raises(openai.BadRequestError, match=re.escape(cause)) as raised:
        server.client.chat.completions.create(model=NAME, messages=QUESTION, stream=stream, extra_body=fields)
    assert raised.value.body.keys() == {"message", "type", "param", "code"}


def test_the_key_guards_every_route_but_health(server):
    paths = "/v1/models", "/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize", "/metrics", "/other"
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        assert {stranger.request(method, path).status_code for path in paths for method in ("GET", "POST")} == {401}
        assert stranger.get("/health").status_code == 200
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key=KEY[:-1]).models.list()


def test_errors_have_openais_shape(server):
    answers = {
        403: server.http.post("/tokenize", json={"prompt": "a"}, headers={"origin": "https://page.example"}),
        404: server.http.post("/v1/completions", json={"model": "other", "prompt": "a"}),
        405: server.http.get("/v1/completions"),
        413: server.http.post("/tokenize", content=iter([b" " * MAX_BODY_BYTES, b" "])),
        415: server.http.post("/tokenize", data={"prompt": "a"}),
    }
    for status, answer in answers.items():
        assert answer.status_code == answer.json()["error"]["code"] == status


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_request(server):
    server.wait_until_idle()
    aborted = server.metrics()["request_success_total:abort"]
    with server.client.completions.create(model=NAME, n=BATCH + QUEUE, stream=True, **LONG):
        wait_until(lambda: server.metrics()["num_requests_running"] == BATCH)
        load = server.metrics()
        assert load["num_requests_waiting"] == QUEUE and 0 < load["kv_cache_usage_perc"] < 1
        with pytest.raises(openai.RateLimitError):
            server.client.completions.create(model=NAME, prompt="a")
    server.wait_until_idle()
    with pytest.raises(openai.APITimeoutError):
        server.client.completions.create(model=NAME, timeout=0.5, **LONG)
    wait_until(lambda: server.metrics()["request_success_total:abort"] == aborted + BATCH + QUEUE + 1)
    server.wait_until_idle()


def test_a_short_soak(server):
    statuses = soak(server, BATCH + QUEUE, num_answers=12, max_tokens=3)
    assert statuses[429] and statuses[400] and statuses[None]


def test_sigterm_finishes_the_running_requests_and_nothing_was_logged(server):
    """This ends the server, so it is the last test here."""
    stream = server.client.completions.create(model=NAME, prompt="One, two, three,", max_tokens=6, stream=True)
    chunks = [next(stream)]
    ranks = server.descendants()
    server.process.send_signal(signal.SIGTERM)
    chunks += stream
    assert "".join(chunk.choices[0].text for chunk in chunks) == " four, five, six,"
    assert server.process.wait(60) == 0
    assert ranks and not any(rank.is_running() for rank in ranks)
    assert "three" not in server.log() and "France" not in server.log() and "Traceback" not in server.log()
