"""`quantize` reads texts as users save them, reports what it wrote, and `quality` knows the calibration text."""

import json
import random
import warnings

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import tensorcast as tc
from tensorcast.calibration.journal import Journal
from tensorcast.cli import main
from tensorcast.cli.documents import read_documents
from tensorcast.tools.documents import encode_documents, equal_windows, hold_out_windows
from tensorcast.utils.text_fingerprint import TextFingerprint
from tests.helpers import tiny_model

CHAT = [{"role": "user", "content": "w1 w2"}, {"role": "assistant", "content": "w3"}]


def words(count, seed=0):
    return " ".join(f"w{index}" for index in random.Random(seed).choices(range(101), k=count))


def written(path, text):
    path.write_text(text)
    return str(path)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "one\r\n\r\n[two]", ["one\n\n[two]"]),
        ("a.jsonl", json.dumps({"id": 1, "Messages": CHAT}) + "\r\n\r\n" + json.dumps(CHAT), [CHAT, CHAT]),
        ("a.jsonl", json.dumps(CHAT), [CHAT]),
        ("pipe", '{"text": "a"}\n{"prompt": "b", "completion": "c"}', ["a", "b\nc"]),
        ("a.jsonl", json.dumps({"prompt": CHAT[:1], "completion": CHAT[1:]}), [CHAT]),
        ("a.JSON", json.dumps([{"messages": CHAT}, "b"], indent=2), [CHAT, "b"]),
        ("a.jsonl", '{"conversations": [{"from": "human", "value": "w1 w2"}, {"from": "gpt", "value": "w3"}]}', [CHAT]),
    ],
)
def test_texts_and_chats_are_read_in_their_usual_forms(name, text, expected, tmp_path):
    (tmp_path / name).write_bytes(text.encode("utf-8-sig"))
    assert read_documents(tmp_path / name, "text") == expected


def test_a_chat_goes_through_the_template_or_else_is_plain_text(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with pytest.warns(UserWarning, match="no chat template"):
        assert encode_documents(tokenizer, [CHAT, "w4"], 10).tolist() == [1, 2, 3, 4]
    tokenizer.chat_template = (
        "{% for m in messages %}w9 {{ m.content }} {% endfor %}{{ 'w8' if add_generation_prompt }}"
    )
    assert encode_documents(tokenizer, [CHAT, CHAT], 7).tolist() == [9, 1, 2, 9, 3, 9, 1]


@given(st.integers(16, 3000), st.integers(2, 600))
def test_held_out_windows_are_a_small_part_that_calibration_does_not_get(count, length):
    tokenizer = type("Tokenizer", (), {"bos_token_id": 0})
    fitted, held_out = hold_out_windows(equal_windows(torch.arange(count), length, tokenizer))
    assert set(fitted.flatten().tolist()) & set(held_out.flatten().tolist()) == {0} == set(fitted[:, 0].tolist())
    assert 1 <= len(held_out) <= len(fitted) / 7 and fitted.shape[1] <= length


@pytest.mark.parametrize("shared", [0, 0.5, 1])
def test_a_fingerprint_tells_how_much_of_a_text_it_has_seen(shared):
    seen, other = torch.randint(101, (2, 20_000)).tolist()
    fingerprint = TextFingerprint.from_json(TextFingerprint.of([seen])._asdict())
    cut = int(8000 * shared)
    assert fingerprint.share_in([seen[777 : 777 + cut] + other[cut:8000]]) == pytest.approx(shared, abs=0.12)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--quant", "w4a16", "--calibration", "short.txt"], "152 tokens, and the calibration text has 20"),
        (["--quant", "w4a16", "--calibration", "empty.jsonl"], "needs at least 152 tokens"),
        (["--max-divergence", "0.1", "--calibration", "short.txt"], "needs at least 200 tokens"),
        (["--quant", "w4a16", "--calibration", "bad.jsonl"], "line 2 of bad.jsonl must be"),
        (["--quant", "w4a16", "--calibration", "missing.txt"], "cannot read the calibration text"),
        (["--quant", "w4a16", "--method", "awq"], "--method needs --calibration"),
        (["--max-divergence", "0.1"], "--max-divergence needs --calibration"),
        (["--quant", "w4a16", "--hardware", "h100"], "--hardware needs --max-divergence"),
        (["--calibration", "short.txt", "--max-divergence", "-1"], "--max-divergence"),
        (["--calibration", "short.txt", "--max-divergence", "1", "--html", "short.txt"], "would replace the input"),
        (["--module", "*.down_proj"], "GLOB=SCHEME"),
        (["--calibration", "short.txt"], "name a scheme"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(flags, message, folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    written(tmp_path / "short.txt", words(20))
    written(tmp_path / "empty.jsonl", "\n")
    written(tmp_path / "bad.jsonl", '{"text": "w1"}\n{"body": "w2"}')
    assert main(["quantize", folder, "out", *flags]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.glob("out*"))


def test_modules_get_their_own_schemes_and_the_rest_is_listed(folder, tmp_path, capsys):
    flags = ["--quant", "w4a16", "--module", "*.down_proj=FP8", "--exclude", "*.o_proj", "--json"]
    assert main(["quantize", folder, str(tmp_path / "out"), *flags]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["schemes"] == {"w4a16": 10, "fp8": 2} and found["quality"] is None
    assert found["bytes"] == (tmp_path / "out" / "model.safetensors").stat().st_size < found["original_bytes"]
    left = {entry["module"]: (entry["weights"], entry["bytes"]) for entry in found["left_alone"]}
    table = 1, 101 * 64 * 4
    assert left == {
        "model.layers.*.self_attn.o_proj": (2, 2 * 64 * 64 * 4),
        "model.embed_tokens": table,
        "lm_head": table,
    }


def quality_warnings(*arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert main(["quality", *arguments, "--json"]) == 0
    return [str(warning.message) for warning in caught if "calibration text" in str(warning.message)]


@pytest.mark.slow
def test_an_interrupted_calibration_resumes_and_quality_knows_its_text(folder, tmp_path, monkeypatch, capsys):
    tiny_model("qwen3", num_hidden_layers=1).save_pretrained(folder)
    out = str(tmp_path / "out")
    text, other = written(tmp_path / "text.txt", words(1024)), written(tmp_path / "other.txt", words(128, seed=1))
    command = ["quantize", folder, out, "--quant", "w4a16", "--calibration", text, "--evaluation", other, "--json"]
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "close", lambda self: (_ for _ in ()).throw(KeyboardInterrupt))
        assert main(command) == 130
    steps = {path: path.stat().st_mtime_ns for path in (tmp_path / "out.tensorcast-resume").iterdir()}
    close = Journal.close

    def close_if_resumed(journal):
        assert steps and steps == {path: path.stat().st_mtime_ns for path in journal.folder.iterdir()}
        close(journal)

    monkeypatch.setattr(Journal, "close", close_if_resumed)
    assert main(command) == 0 and [path.name for path in tmp_path.glob("out*")] == ["out"]
    promised = json.loads(capsys.readouterr().out)["quality"]["kl_divergence"]

    assert not quality_warnings(out, other, "--reference", folder)
    assert json.loads(capsys.readouterr().out)["kl_divergence"] == pytest.approx(promised, rel=1e-4)
    assert quality_warnings(out, text, "--reference", folder, "--max-tokens", "128")[0].startswith("this is")
    excerpt = written(tmp_path / "excerpt.txt", " ".join(words(1024).split()[300:428]))
    assert quality_warnings(out, excerpt, "--reference", folder)[0].startswith("about")


@pytest.mark.slow
def test_a_limit_writes_a_mix_with_its_frontier(folder, tmp_path, capsys):
    tiny_model("qwen3", num_hidden_layers=1).bfloat16().save_pretrained(folder)
    lines = "\n".join(json.dumps({"text": words(100, seed)}) for seed in range(10))
    flags = ["--calibration", written(tmp_path / "text.jsonl", lines), "--html", str(tmp_path / "frontier.html")]
    flags += ["--quant", "w4a16", "--max-divergence", "0.003", "--objective", "size"]
    assert main(["quantize", folder, str(tmp_path / "out"), *flags]) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("chosen", "x w4a16", "x w8a16", "left alone", "Quality on a held-out"))
    assert "<svg" in (tmp_path / "frontier.html").read_text()


@pytest.mark.slow
def test_static_cache_scales_reach_transformers_and_survive_another_save(tmp_path):
    pytest.importorskip("compressed_tensors")
    ids = torch.randint(101, (4, 64))
    quant = tc.QuantConfig("w8a16", kv_cache="fp8")
    model = tc.calibrate_model(tiny_model("qwen3", num_hidden_layers=1), ids, quant, "rtn")
    keys, values = model._tensorcast.cache_scales["model.layers.0.self_attn"]
    tc.save(model, tmp_path / "first")
    tc.save(tc.load(tmp_path / "first", device="cpu"), tmp_path / "second")
    theirs, problems = type(model).from_pretrained(tmp_path / "second", output_loading_info=True)
    attention = theirs.model.layers[0].self_attn
    assert not any(problems.values()) and (attention.k_scale, attention.v_scale) == (keys, values)
    exact = model(ids, use_cache=False).logits
    assert 0 < (theirs(ids).logits - exact).norm() / exact.norm() < 0.1
