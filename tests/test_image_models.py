"""Vision-language models outside the engine's loop: loading, saving, sharding, estimates and the command line."""

import copy
import json

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import tensorcast as tc
from tensorcast.cli import main
from tensorcast.cli.images import read_image
from tensorcast.testing import run_ranks
from tests.helpers import layout, tiny_model
from tests.vision_models import END, IMAGE, START, image_prompt, reference, vision_model

SLOW = pytest.mark.slow
TEMPLATE = "{% for part in messages[0].content %}{{ '<start>' if part.type == 'image' else part.text }} {% endfor %}"


def estimated_flops(model, prompt):
    estimate = tc.estimate(model, kwargs=prompt, hardware="h100")
    assert estimate.complete
    assert estimate.memory.weights == pytest.approx(sum(x.nbytes for x in model.parameters()), rel=0.01)
    return estimate.flops


@SLOW
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "gemma4"])
def test_an_estimate_adds_the_tower_to_the_text(family):
    model, prompt = vision_model(family), image_prompt(family, 3, (2, 3), 2, (1, 2))
    products = []
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and "language_model" not in name and name != "lm_head":
            module.register_forward_hook(
                lambda linear, inputs, out: products.append(2 * out.numel() * linear.in_features)
            )
    unhooked = vision_model(family)
    with torch.no_grad():
        model(**prompt)
    tower = estimated_flops(unhooked, prompt) - estimated_flops(unhooked, {"input_ids": prompt["input_ids"]})
    assert sum(products) < tower < 1.6 * sum(products)  # the rest is attention and the patches' convolution


@SLOW
def test_an_estimate_gives_the_tower_every_tensor_that_the_decoder_does_not_take():
    model = vision_model("lfm2_vl")
    prompts = image_prompt("lfm2_vl", 6, (1, 2)), image_prompt("lfm2_vl", 2, (2, 3))  # of one length
    small, large = (tc.estimate(model, kwargs=prompt, hardware="h100").flops for prompt in prompts)
    assert small < large


def test_an_estimate_needs_the_values_of_the_grid():
    prompt = {name: value.to("meta") for name, value in image_prompt("qwen3_vl", (2, 2)).items()}
    with pytest.raises(tc.TensorcastError, match="decides the sizes of the images"):
        tc.estimate(vision_model("qwen3_vl"), kwargs=prompt, hardware="h100")


def test_load_builds_the_tower_when_it_is_asked_to_or_must(tmp_path):
    for family, by_default in ("gemma3", False), ("qwen3_vl", True):
        model = vision_model(family)
        model.save_pretrained(tmp_path / family)
        assert isinstance(tc.load(tmp_path / family, device="cpu"), type(model)) == by_default
        loaded = tc.load(tmp_path / family, device="cpu", images=True)
        torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    tiny_model().save_pretrained(tmp_path / "text")
    with pytest.raises(tc.TensorcastError, match="needs a checkpoint with a vision tower"):
        tc.load(tmp_path / "text", images=True)


@SLOW
def test_a_quantized_model_sees_its_images_and_is_saved_with_its_tower(tmp_path):
    model, prompt = vision_model("qwen3_vl"), image_prompt("qwen3_vl", 3, (2, 3), 1)
    model.save_pretrained(tmp_path / "plain")
    quantized = tc.load(tmp_path / "plain", device="cpu", quant="w8a16")
    (result,) = tc.generate(quantized, [prompt], 1, logprobs=0)
    (token,), (logprob,) = reference(model, prompt, 1)
    assert result.logprobs == [{token: pytest.approx(logprob, abs=0.05)}]
    tc.save(quantized, tmp_path / "saved")
    assert (
        tc.generate(tc.load(tmp_path / "saved", device="cpu"), [prompt], 1, logprobs=0)[0].logprobs == result.logprobs
    )


@SLOW
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_the_first_rank_sends_its_images_to_the_others(family):
    model, prompt = vision_model(family), image_prompt(family, 3, (2, 3), 2)
    expected, _ = reference(model, prompt, 4)
    copies = [copy.deepcopy(model) for _ in range(2)]

    def work(rank):
        engine = tc.Engine(tc.prepare(copies[rank], parallel=layout(2, 2)), max_batch=2, cache_tokens=64)
        if rank == 0:
            engine.add(prompt, tc.SamplingParams(max_new_tokens=4, temperature=0))
        tokens = []
        while engine.has_work():
            tokens += [token for output in engine.step() for token in output.tokens]
        return tokens

    assert run_ranks(2, work) == [expected] * 2


def gemma_processor():
    special = {"boi_token": "<start>", "image_token": "<image>", "eoi_token": "<end>"}
    words = {f"w{number}": number for number in range(END)} | {"<end>": END, "<start>": START, "<image>": IMAGE}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=special)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 8, "width": 8})
    return transformers.Gemma3Processor(images, tokenizer, chat_template=TEMPLATE, image_seq_length=4)


@SLOW
def test_the_command_answers_about_an_image_with_the_models_processor(tmp_path, capsys, monkeypatch):
    pil = pytest.importorskip("PIL.Image")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    model, processor = vision_model("gemma3"), gemma_processor()
    model.save_pretrained(tmp_path / "model")
    processor.save_pretrained(tmp_path / "model")
    image = pil.fromarray(torch.randint(256, (20, 30, 3), dtype=torch.uint8).numpy())
    image.save(tmp_path / "image.png")
    tc.save(tc.load(tmp_path / "model", images=True), tmp_path / "saved")
    flags = "--image", str(tmp_path / "image.png"), "--max-new-tokens", "4", "--json"
    assert main(["generate", str(tmp_path / "saved"), "w5 w7", *flags]) == 0
    expected, _ = reference(model, processor(text="<start> w5 w7", images=[image], return_tensors="pt"), 4)
    assert json.loads(capsys.readouterr().out)["tokens"] == [expected]


def test_the_command_names_an_image_that_it_cannot_read(tmp_path, capsys):
    pytest.importorskip("PIL")
    (tmp_path / "notes.png").write_text("no image")
    assert main(["generate", str(tmp_path), "What is this?", "--image", str(tmp_path / "notes.png")]) != 0
    assert "cannot read the image" in capsys.readouterr().err


GREYS = np.array([[0, 64, 128, 255]], np.uint8)
INK = np.stack([0 * GREYS, 0 * GREYS, 0 * GREYS, 255 - GREYS], -1)  # black, and clear in places
UPSIDE_DOWN = b"Exif\0\0II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x03\0\0\0\0\0\0\0"


@pytest.mark.parametrize(
    ("name", "pixels", "mode", "settings"),
    [
        ("deep.png", GREYS * np.uint16(257), None, {}),
        ("deep.pgm", GREYS * np.uint16(257), None, {}),
        ("deep.tif", (GREYS * np.uint16(257)).astype(">u2"), None, {}),
        ("keyed.png", np.array([[0, 0x4040, 0x8080, 1]], np.uint16), None, {"transparency": 1}),
        ("clear.png", INK, None, {}),
        ("palette.png", INK, "P", {}),
        ("print.tif", GREYS, "CMYK", {}),
        ("turned.png", GREYS[:, ::-1], None, {"exif": UPSIDE_DOWN}),
    ],
)
def test_an_image_file_is_read_as_a_viewer_shows_it(tmp_path, name, pixels, mode, settings):
    image = pytest.importorskip("PIL.Image").fromarray(pixels)
    (image.convert(mode) if mode else image).save(tmp_path / name, **settings)
    assert np.array_equal(read_image(str(tmp_path / name)), np.stack([GREYS] * 3, -1))


def test_an_image_without_a_fixed_range_or_with_a_damaged_chunk_is_refused(tmp_path):
    pil = pytest.importorskip("PIL.Image")
    pil.fromarray(GREYS / np.float32(255)).save(tmp_path / "floats.tif")
    with pytest.raises(tc.TensorcastError, match="have no fixed range"):
        read_image(str(tmp_path / "floats.tif"))
    pil.fromarray(torch.randint(256, (40, 40), dtype=torch.uint8).numpy()).save(tmp_path / "damaged.png")
    data = bytearray((tmp_path / "damaged.png").read_bytes())
    data[data.index(b"IDAT") - 2] = 1  # of the chunk's length
    (tmp_path / "damaged.png").write_bytes(data)
    with pytest.raises(tc.TensorcastError, match=r"cannot read the image .* broken PNG"):
        read_image(str(tmp_path / "damaged.png"))
