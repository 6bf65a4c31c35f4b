"""`serve` and `generate` with the flags of speculative decoding."""

import json

import pytest
import transformers

from tensorcast.cli import main
from tests.helpers import each_alone, varied_model
from tests.server.running import serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
PROMPT = [5, 9, 17]


@pytest.fixture
def varied_folder(folder):
    varied_model().save_pretrained(folder)
    return folder


def own_draft(folder):
    return "--speculative", "draft", "--draft", folder, "--draft-tokens", "3"


def greedy_tokens(folder, count):
    return each_alone(transformers.AutoModelForCausalLM.from_pretrained(folder), [PROMPT], count)[0]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--tp", "2")])
def test_a_server_streams_several_tokens_a_step_and_counts_its_drafts(varied_folder, flags):
    expected = greedy_tokens(varied_folder, 13)
    with serving(varied_folder, *own_draft(varied_folder), "--batch", "2", *flags) as server:
        fields = {"model": server.model, "prompt": PROMPT, "max_tokens": 13, "temperature": 0, "logprobs": 1}
        choices = [chunk.choices[0] for chunk in server.client.completions.create(**fields, stream=True)]
        assert "".join(choice.text for choice in choices).split() == [f"w{token}" for token in expected]
        assert sum(len(choice.logprobs.token_logprobs) for choice in choices if choice.logprobs) == 13
        metrics = server.metrics()
        assert metrics["spec_decode_num_draft_tokens_total"] == metrics["spec_decode_num_accepted_tokens_total"] == 9

        place = next(place for place in (2, 3, 6, 7) if expected[place] not in expected[:place])  # inside a step
        text = " ".join(f"w{token}" for token in expected[: place + 1])
        answer = server.client.completions.create(**fields, stop=text[text.index(" ") :])
        assert (answer.choices[0].text.strip(), answer.usage.completion_tokens) == (f"w{expected[0]}", place + 1)


@pytest.mark.slow
def test_the_generate_command_gives_the_plain_text(varied_folder, capsys):
    prompt = " ".join(f"w{token}" for token in PROMPT)
    assert main(["generate", varied_folder, prompt, "--raw", "--json", *own_draft(varied_folder)]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == [greedy_tokens(varied_folder, 64)]


@pytest.mark.parametrize("command", [["serve"], ["generate", "hello"]])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--draft-tokens 2", "need --speculative"),
        ("--speculative dflash", "needs a draft model"),
        ("--speculative ngram --draft-tokens 0", "draft tokens"),
        ("--speculative ngram --pp 2", "pipeline"),
        ("--speculative draft --draft ./no-such-folder", "no-such-folder"),
    ],
)
def test_wrong_flags_are_reported_before_the_model_loads(command, flags, message, tmp_path, capsys):
    assert main([command[0], str(tmp_path), *command[1:], *flags.split()]) == 2
    assert message in capsys.readouterr().err
