"""What the front end holds of a model: its names, its tokenizer and templates, and the link to its engines."""

import json
import warnings
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from tensorcast.hf.configs import parse_config, takes_images
from tensorcast.hf.fields import find_fields
from tensorcast.hf.hub import pinned
from tensorcast.hf.processor import load_processor
from tensorcast.hf.tokenizer import has_tokenizer, load_tokenizer
from tensorcast.server.detokenizer import Vocabulary
from tensorcast.server.engine_client import EngineClient
from tensorcast.server.errors import ApiError
from tensorcast.server.link import EngineInfo
from tensorcast.server.prompts import PromptEncoder
from tensorcast.server.response_templates import check_response_template, infer_response_template
from tensorcast.server.settings import ServerSettings
from tensorcast.utils.errors import TensorcastError


class TextTools(NamedTuple):
    tokenizer: PreTrainedTokenizerBase
    processor: Any = None
    why_no_images: str = "the model has no vision tower"


def load_text_tools(settings: ServerSettings) -> TextTools:
    """Open a model's tokenizer with the templates that the user has given, and its processor if it takes images."""
    name = pinned(settings.engine.model)
    whole_config, _ = parse_config(find_fields(name, built_in=False))
    if not has_tokenizer(name):
        raise TensorcastError(f"{name} has no tokenizer; put the model's tokenizer.json beside its weights")
    tokenizer = load_tokenizer(name)
    if settings.chat_template is not None:
        tokenizer.chat_template = settings.chat_template
    if settings.response_template is not None:
        tokenizer.response_template = settings.response_template
    check_response_template(tokenizer)
    if not takes_images(whole_config):
        return TextTools(tokenizer)
    if not settings.engine.images:
        return TextTools(tokenizer, why_no_images="it was started with --no-images")
    try:
        processor = load_processor(name)
    except TensorcastError as error:
        warnings.warn(f"the server takes no images: {error}", stacklevel=2)
        return TextTools(tokenizer, why_no_images="it cannot load the model's processor")
    processor.chat_template = settings.chat_template or processor.chat_template
    return TextTools(tokenizer, processor)


class ServedModel:
    """Everything that a route needs."""

    def __init__(self, names: tuple[str, ...], tools: TextTools, engine: EngineInfo, client: EngineClient) -> None:
        self.names = names
        self.engine = engine
        self.client = client
        self.tokenizer = tools.tokenizer
        self.vocabulary = Vocabulary(tools.tokenizer)
        self.encoder = PromptEncoder(*tools, engine.max_length)
        own_template = getattr(tools.tokenizer, "response_template", None)
        self.response_template = own_template or infer_response_template(tools.tokenizer, self.encoder.template_text)
        # The parser must see the special tokens that its template names, in a literal or in a pattern.
        delimiters = json.dumps(self.response_template or {}, ensure_ascii=False).replace("\\", "")
        special_tokens = self.vocabulary.special_tokens
        self.special_ids = frozenset(special_tokens)
        self.delimiter_ids = frozenset(token for token, text in special_tokens.items() if text in delimiters)

    def check_name(self, name: str | None) -> None:
        if name and name not in self.names:
            raise ApiError(f"the model {name!r} does not exist; this server has {self.names[0]!r}", "model", 404)
