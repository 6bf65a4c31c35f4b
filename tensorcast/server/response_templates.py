"""Response templates, which tell transformers' parser where a model's reasoning and tool calls lie in its text.

Many tokenizers have none. For those, the markers in the chat template show which common format the model has learned.
"""

from typing import Any

from transformers import PreTrainedTokenizerBase

from tensorcast.utils.errors import TensorcastError, first_line

Template = dict[str, Any]

THINK_TAGS = {"open": "<think>", "close": "</think>"}
# <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>
JSON_IN_TAGS = {
    "open": "<tool_call>",
    "close": "</tool_call>",
    "content": "json",
    "transform": {"type": "function", "function": "{content}"},
}
NAME_AND_CONTENT = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
# <tool_call><function=f><parameter=x>1</parameter></function></tool_call>
PARAMETER_TAGS = {
    "open_pattern": r"<tool_call>\s*<function=(?P<name>[^<>\s]+)>",
    "close": "</tool_call>",
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<parameter=(?P<key>[^<>]+)>\n?(?P<value>.*?)\n?</parameter>"},
    "transform": NAME_AND_CONTENT,
}
# {"name": "f", "parameters": {"x": 1}}, up to the end of the answer
BARE_JSON = {
    "open_pattern": r'\{(?:"type": "function", )?"name": "(?P<name>[^"]+)", "parameters":',
    "close_pattern": r"\}\s*\Z",
    "content": "json",
    "transform": NAME_AND_CONTENT,
}
# A format of tool calls applies if the chat template has all its markers. The first that does is taken.
TOOL_CALL_FORMATS: list[tuple[tuple[str, ...], Template]] = [
    (("<tool_call>", "<function=", "<parameter="), PARAMETER_TAGS),
    (("<tool_call>", '"name"', '"arguments"'), JSON_IN_TAGS),
    (('{"name": "', '"parameters": '), BARE_JSON),
]
PROBE = "a question to find the end of"


def _start_anchor(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """Return what the chat template puts between a question and its answer, without any reasoning that it opens."""
    try:
        messages = [{"role": "user", "content": PROBE}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception:  # a request then gets the template's error
        return None
    return text.partition(PROBE)[2].partition(THINK_TAGS["open"])[0].strip().rpartition("\n")[2] or None


def infer_response_template(tokenizer: PreTrainedTokenizerBase, chat_template: str) -> Template | None:
    """Return a template for the formats that a chat template shows, or None if it shows none."""
    source = chat_template.replace('\\"', '"')
    fields = {"reasoning_content": THINK_TAGS} if "<think>" in source or "</think>" in source else {}
    for markers, calls in TOOL_CALL_FORMATS:
        if all(marker in source for marker in markers):
            fields["tool_calls"] = calls | {"repeats": True}
            break
    anchor = _start_anchor(tokenizer) if fields and hasattr(tokenizer, "get_response_parser") else None
    return {"start_anchor": anchor, "fields": fields | {"content": {}}} if anchor else None


def check_response_template(tokenizer: PreTrainedTokenizerBase) -> None:
    """Raise if a tokenizer has a response template that transformers cannot use."""
    try:
        if getattr(tokenizer, "response_template", None) is not None:
            tokenizer.get_response_parser(prefix="")
    except Exception as error:
        raise TensorcastError(f"the response template is not valid: {first_line(error)}") from error
