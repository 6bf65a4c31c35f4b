"""`tensorcast serve`: serves a model over the OpenAI API."""

import argparse
import json
import os
from pathlib import Path

from tensorcast.cli import common
from tensorcast.config.engine_defaults import MAX_BATCH, MAX_REQUESTS
from tensorcast.hf.fields import find_fields
from tensorcast.hf.hub import split_revision
from tensorcast.server.settings import MAX_QUEUE, EngineSettings, ServerSettings, is_loopback
from tensorcast.utils.errors import TensorcastError, require_count
from tensorcast.utils.files import read_json, read_text

SUMMARY = "serve a model over the OpenAI API"
KEY_VARIABLE = "TENSORCAST_API_KEY"


def add_flags(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser, needs_weights=True)
    add = parser.add_argument_group("server").add_argument
    add("--host", default=ServerSettings.host, help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=ServerSettings.port, help="0 takes any free port (default: %(default)s)")
    add("--api-key", metavar="KEY", help=f"the key that every route but /health asks for; by default ${KEY_VARIABLE}")
    add("--allow-no-key", action="store_true", help="listen on an address other than loopback without a key")
    add("--served-model-name", action="append", metavar="NAME", help="the model's name; by default MODEL; may repeat")
    add(
        "--max-queue",
        type=int,
        default=MAX_QUEUE,
        metavar="N",
        help="the most sequences that wait; a request beyond them gets a 429 (default: %(default)s)",
    )
    add("--chat-template", metavar="FILE", help="a Jinja template to use in place of the tokenizer's")
    add("--response-template", metavar="FILE", help="a JSON template by which transformers parses tool calls")
    add("--no-images", action="store_true", help="leave out the model's vision tower")

    add = parser.add_argument_group("engine").add_argument
    add(
        "--batch",
        type=int,
        default=MAX_BATCH,
        metavar="N",
        help="the most sequences that run at once on each data-parallel rank (default: %(default)s)",
    )
    common.add_engine_limits(add)
    add("--no-prefix-cache", action="store_true", help="compute every prompt in full")
    common.add_speculation(parser, estimates=False)
    common.add_quantization(parser)
    common.add_parallelism(parser)


def _engine_settings(args: argparse.Namespace) -> EngineSettings:
    require_count("--batch", args.batch, most=MAX_REQUESTS)
    for name in "prefill_chunk", "cache_tokens":
        if getattr(args, name) is not None:
            require_count(name, getattr(args, name))
    parallel = common.read_parallelism(args)
    return EngineSettings(
        args.model,
        common.read_quantization(args),
        parallel,
        max_batch=args.batch,
        cache_tokens=args.cache_tokens,
        prefill_chunk=args.prefill_chunk,
        prefix_cache=not args.no_prefix_cache,
        images=not args.no_images,
        speculative=common.read_drafter(args, parallel),
    )


def _api_key(args: argparse.Namespace) -> str | None:
    key = args.api_key or os.environ.get(KEY_VARIABLE)
    if key is not None and not (key.strip() and key.strip().isascii() and key.strip().isprintable()):
        raise TensorcastError(f"the API key, from --api-key or {KEY_VARIABLE}, must be printable ASCII and not empty")
    if key is None and not is_loopback(args.host) and not args.allow_no_key:
        raise TensorcastError(
            f"anyone who can reach {args.host} could use the model; give a key with --api-key or {KEY_VARIABLE}, or "
            "pass --allow-no-key if that is meant"
        )
    return key and key.strip()


def read_settings(args: argparse.Namespace) -> ServerSettings:
    require_count("--port", args.port, 0, 65535)
    require_count("--max-queue", args.max_queue, 0)
    return ServerSettings(
        _engine_settings(args),
        tuple(args.served_model_name or [split_revision(args.model)[0]]),
        args.host,
        args.port,
        _api_key(args),
        args.max_queue,
        args.chat_template and read_text(Path(args.chat_template), "chat template"),
        args.response_template and read_json(Path(args.response_template), "response template"),
    )


def run(args: argparse.Namespace) -> int:
    from tensorcast.server import processes

    if processes.is_engine_process():
        from tensorcast.server.worker import run_rank

        run_rank(_engine_settings(args))
        return 0

    settings = read_settings(args)
    find_fields(args.model, built_in=False)  # reports a wrong name before torch loads

    def announce(url: str) -> None:
        name = settings.model_names[0]
        print(json.dumps({"model": name, "url": url}) if args.json else f"Serving {name} at {url}/v1", flush=True)

    return processes.run_server(settings, args.argv, announce)
