"""Servers of tiny models: layouts, lost ranks, images, and a long soak."""

import base64
import concurrent.futures
import functools
import io
import signal
import time

import openai
import psutil
import pytest
import torch
import transformers

from tensorcast.server.settings import MAX_IMAGES
from tests.helpers import each_alone, random_prompts
from tests.server.running import TORCHRUN, serving, wait_until
from tests.server.soak import soak
from tests.test_image_models import gemma_processor
from tests.vision_models import reference, vision_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
SLOW = pytest.mark.slow

TO_THE_END = {"ignore_eos": True, "return_token_ids": True}


@pytest.fixture
def long_folder(folder):
    config = transformers.AutoConfig.from_pretrained(folder, max_position_embeddings=8192)
    config.save_pretrained(folder)
    return folder


def endless(server, **fields):
    return server.client.completions.create(
        model=server.model, prompt="w1", max_tokens=8000, extra_body=TO_THE_END, **fields
    )


@pytest.mark.parametrize(
    ("flags", "launcher"),
    [
        ("--tp 2 --timeout 15", ()),
        pytest.param("--world-size 2", (), marks=SLOW),
        pytest.param("--world-size 2 --mlp-tp 2", (), marks=SLOW),
        pytest.param("--pp 2", (), marks=SLOW),
        pytest.param("--tp 2", TORCHRUN, marks=SLOW),
        pytest.param("--world-size 2", TORCHRUN, marks=SLOW),
    ],
)
def test_a_layout_gives_the_tokens_of_the_plain_model(long_folder, flags, launcher):
    prompts = random_prompts(3, 20, 7, 1, 12, 5)
    expected = each_alone(transformers.AutoModelForCausalLM.from_pretrained(long_folder), prompts, 6)
    with serving(long_folder, "--batch", "2", *flags.split(), launcher=launcher) as server:

        def tokens_of(prompt, **fields):
            settings = {"model": server.model, "prompt": prompt, "max_tokens": 6, "extra_body": TO_THE_END}
            return server.client.completions.create(**settings, **fields).choices[0].token_ids

        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            assert list(pool.map(tokens_of, prompts)) == expected
        with endless(server, stream=True, n=2), endless(server, stream=True, n=2):
            running = 4 if "--world-size" in flags else 2
            wait_until(lambda: server.metrics()["num_requests_running"] == running)
        for _ in range(5):  # each abort comes at about the time that its request ends
            assert tokens_of(prompts[0], stop=f"w{expected[0][4]}")[-1] == expected[0][4]
        with pytest.raises(openai.BadRequestError, match="has token 5000"):
            tokens_of([[1], [5000]])
        server.wait_until_idle()
        time.sleep(16 if "--timeout" in flags else 0)  # idle ranks wait in no collective
        assert list(map(tokens_of, prompts)) == expected

        stream = server.client.completions.create(
            model=server.model, prompt="w1", max_tokens=50, stream=True, extra_body=TO_THE_END
        )
        processes = server.descendants()
        server.process.send_signal(signal.SIGTERM)
        assert sum(len(chunk.choices[0].token_ids) for chunk in stream) == 50
        assert server.process.wait(60) == 0 or launcher  # torchrun reports its own signal
        assert not psutil.wait_procs(processes, 10)[1]


@pytest.mark.parametrize("flags", ["", *(pytest.param(flags, marks=SLOW) for flags in ("--tp 2", "--world-size 2"))])
def test_a_lost_rank_fails_the_requests_at_once_and_the_process(long_folder, flags):
    with serving(long_folder, *flags.split()) as server, concurrent.futures.ThreadPoolExecutor(1) as pool:
        whole = pool.submit(endless, server)
        stream = endless(server, stream=True)
        wait_until(lambda: server.metrics()["num_requests_running"] == 2)
        ranks = server.descendants()
        ranks[-1].kill()
        start = time.monotonic()
        with pytest.raises(openai.APIError, match="the engine has"):
            list(stream)
        assert whole.exception().status_code == 503
        assert time.monotonic() - start < 2
        assert server.process.wait(30) != 0 and "SIGKILL" in server.log()
        assert not psutil.wait_procs(ranks, 10)[1]


@SLOW
def test_an_error_in_a_step_fails_the_request_and_the_process(folder, tmp_path):
    fault = tmp_path / "fault.py"
    fault.write_text("import tensorcast\ntensorcast.Engine.step = lambda self: 1 / 0\n")
    with serving(folder, "--extension", str(fault)) as server:
        with pytest.raises(openai.InternalServerError, match="division by zero"):
            server.client.completions.create(model=server.model, prompt="w1")
        assert server.process.wait(30) != 0 and "ZeroDivisionError" in server.log()


@SLOW
def test_ranks_end_with_a_front_end_that_is_killed(folder):
    with serving(folder) as server:
        ranks = server.descendants()
        server.process.kill()
        wait_until(lambda: all(not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE for rank in ranks), 10)


def test_an_image_comes_as_a_data_url_and_in_no_other_way(tmp_path):
    pil = pytest.importorskip("PIL.Image")
    model, processor = vision_model("gemma3"), gemma_processor()
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    image = pil.fromarray(torch.randint(256, (20, 30, 3), dtype=torch.uint8).numpy())
    image.save(tmp_path / "image.png")
    expected, _ = reference(model, processor(text="<start> w5 w7", images=[image], return_tensors="pt"), 4)

    def data_url(picture, kind="PNG"):
        file = io.BytesIO()
        picture.save(file, kind)
        return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"

    with serving(tmp_path) as server:

        def ask(*urls, **fields):
            parts = [
                *({"type": "image_url", "image_url": {"url": url}} for url in urls),
                {"type": "text", "text": "w5 w7"},
            ]
            settings = {"model": server.model, "max_tokens": 4, "extra_body": TO_THE_END}
            return server.client.chat.completions.create(
                messages=[{"role": "user", "content": parts}], **settings, **fields
            )

        assert ask(data_url(image)).choices[0].token_ids == expected
        assert [chunk.choices[0].token_ids[0] for chunk in list(ask(data_url(image), stream=True))[1:]] == expected
        assert len(ask().choices[0].token_ids) == 4
        refusals = [
            ([f"{server.url}/health"], "fetches no URL"),
            ([(tmp_path / "image.png").as_uri()], "fetches no URL"),
            ([str(tmp_path / "image.png")], "fetches no URL"),
            (["data:image/png;base64,!"], "not valid base64"),
            ([data_url(image, "TIFF")], "none of PNG"),
            ([data_url(pil.new("1", (9000, 9000)))], "9000 x 9000 pixels"),
            ([data_url(image)] * (MAX_IMAGES + 1), "at most"),
        ]
        for urls, cause in refusals:
            with pytest.raises(openai.BadRequestError, match=cause):
                ask(*urls)


@SLOW
def test_a_soak_at_twice_the_capacity_keeps_memory_flat_and_leaks_no_block(long_folder):
    with serving(long_folder, "--batch", "16", "--max-queue", "16", "--cache-tokens", "256") as server:
        processes = [psutil.Process(server.process.pid), *server.descendants()]
        sizes = []
        for seed in range(3):
            statuses = soak(server, 32, num_answers=300, max_tokens=32, seed=seed)
            sizes.append([process.memory_info().rss / 2**20 for process in processes])
            print(dict(statuses), [f"{size:.1f} MiB" for size in sizes[-1]])
            assert statuses[429] and statuses[400] and statuses[None]
        assert all(last - first < 2 for first, last in zip(sizes[0], sizes[-1], strict=True))
        complete = functools.partial(server.client.completions.create, model=server.model, extra_body=TO_THE_END)
        assert len(complete(prompt=[1], n=32, max_tokens=24).choices) == 32  # that needs every place in the queue
        assert complete(prompt=[1] * 250, max_tokens=6).usage.total_tokens == 256  # and that every block
        metrics = server.metrics()
        assert metrics["num_preemptions_total"] and not metrics["request_success_total:error"]
        assert "Traceback" not in server.log()
