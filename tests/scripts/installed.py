"""The main jobs, from an installed copy. Run it as a file, from an empty folder, with that environment's Python."""

import contextlib
import importlib.metadata
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

ROOT = Path(__file__).resolve().parents[2]
DISTRIBUTION = importlib.metadata.distribution("tensorcast-compiler")


def check_files():
    """`cost` and `passes` lie outside the package's folder, and data files are listed by hand."""
    sources = [path for top in ("tensorcast", "cost", "passes") for path in (ROOT / top).rglob("*")]
    names = {path.relative_to(ROOT).as_posix() for path in sources if path.is_file() and path.suffix != ".pyc"}
    wanted = {f"tensorcast/{name.removeprefix('tensorcast/')}" for name in names}
    found = {path.as_posix() for path in DISTRIBUTION.files if path.parts[0] == "tensorcast" and path.suffix != ".pyc"}
    assert found == wanted, f"missing: {sorted(wanted - found)}, stray: {sorted(found - wanted)}"


def check_backend(model, ids):
    assert "tensorcast" not in sys.modules
    found = torch.compile(model, backend="tensorcast")(ids).logits
    torch.testing.assert_close(found, model(ids).logits)
    assert sys.modules["tensorcast"].reports()[-1].count("tensorcast.attention") == 1


def command(*args):
    """In this process, which has paid for importing torch."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert DISTRIBUTION.entry_points["tensorcast"].load()([*args, "--json"]) == 0
    return json.loads(printed.getvalue())


def check_commands(model, ids):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(101)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("model")
    model.save_pretrained("model")
    prompt = " ".join(f"w{token}" for token in ids[0].tolist())
    expected = model.generate(ids, max_new_tokens=3, do_sample=False)[:, ids.shape[1] :].tolist()
    assert command("generate", "model", prompt, "--max-new-tokens", "3")["tokens"] == expected
    estimate = "estimate", "model", "--hardware", "h100", "--context", "64"
    found = command(*estimate)
    assert found["complete"] and not found["notes"], found["notes"]  # a note would tell of a slower fallback
    script = Path(sys.executable).with_name("tensorcast")
    subprocess.run([script, *estimate, "--html", "page.html"], check=True, stdout=subprocess.DEVNULL)
    assert "tensorcast.attention" in Path("page.html").read_text(encoding="utf-8")


def check_origin():
    home = Path(sys.prefix).resolve()
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "tensorcast":
            assert Path(module.__file__).resolve().is_relative_to(home), f"{name} came from {module.__file__}"


if __name__ == "__main__":
    os.environ["TENSORCAST_CACHE_DIR"] = os.path.abspath("cache")
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    config = transformers.LlamaConfig(
        vocab_size=101, hidden_size=64, intermediate_size=96, num_hidden_layers=1, num_attention_heads=4,
        initializer_range=0.2, eos_token_id=None,
    )  # fmt: skip
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.tensor([[5, 6, 7]])
    check_files()
    with torch.no_grad():
        check_backend(model, ids)
        check_commands(model, ids)
    check_origin()
    print(f"{DISTRIBUTION.name} runs from {DISTRIBUTION.locate_file('')} on torch {torch.__version__}")
