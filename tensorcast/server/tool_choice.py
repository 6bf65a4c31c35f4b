"""Decides how a chat request's answer is constrained and parsed, from its `tool_choice` and its response format."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorcast.config.constraints import json_rule
from tensorcast.server.errors import ApiError
from tensorcast.server.message_parsers import CallLines, MessageParser, NamedCall, PlainText, TemplateParser
from tensorcast.server.model import ServedModel
from tensorcast.server.protocol import ChatRequest, Function, Tool
from tensorcast.server.sampling import read_constraint

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
FORCING_ADVICE = 'set tool_choice to "required" or to one function'


class AnswerFormat(NamedTuple):
    constraint: dict[str, Any]  # a field of `SamplingParams`, or nothing
    new_parser: Callable[[], MessageParser]
    kept_ids: frozenset[int] = frozenset()  # the special tokens that the parser must see


def _arguments_schema(function: Function) -> dict[str, Any]:
    return {"type": "object"} | (function.parameters or NO_PARAMETERS)


def _calls_grammar(tools: list[Tool], allows_several: bool) -> str:
    """Return a Lark grammar for a call of any tool on each line. Each schema keeps its own root for `$ref`."""
    calls = []
    rules = []
    for index, tool in enumerate(tools):
        header = f'{{"name": "{tool.function.name}", "arguments": '
        calls.append(f'{json.dumps(header, ensure_ascii=False)} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {json_rule(_arguments_schema(tool.function))}")
    start = 'start: call ("\\n" call)*' if allows_several else "start: call"
    return "\n".join([start, f"call: {' | '.join(calls)}", *rules])


def _forced_format(request: ChatRequest) -> AnswerFormat:
    if not request.tools:
        raise ApiError("tool_choice forces a call, but there are no tools", "tool_choice")
    if not isinstance(request.tool_choice, Tool):
        return AnswerFormat({"grammar": _calls_grammar(request.tools, request.parallel_tool_calls)}, CallLines)
    name = request.tool_choice.function.name
    for tool in request.tools:
        if tool.function.name == name:
            return AnswerFormat({"json_schema": _arguments_schema(tool.function)}, lambda: NamedCall(name))
    raise ApiError(f"tool_choice names {name}, which is not among the tools", "tool_choice")


def _check_free_choice(request: ChatRequest, model: ServedModel) -> None:
    """Raise unless the model can be shown its tools, and its own calls of them can be read."""
    if not model.encoder.renders_tools:
        raise ApiError(f"the model's chat template cannot show it tools; {FORCING_ADVICE}", "tool_choice")
    if "tool_calls" not in (model.response_template or {}).get("fields", ()):
        cause = "the format of this model's tool calls is unknown"
        raise ApiError(f"{cause}; {FORCING_ADVICE}, or serve it with --response-template", "tool_choice")
    if any(tool.function.strict for tool in request.tools):
        raise ApiError(f"a strict tool's schema is enforced only in a forced call; {FORCING_ADVICE}", "tools")


def choose_format(request: ChatRequest, model: ServedModel, prompt_ids: list[int]) -> AnswerFormat:
    constraint = read_constraint(request)
    if request.tool_choice not in ("none", "auto"):
        if constraint:
            raise ApiError("a forced tool call cannot go with another constraint on the answer", "tool_choice")
        return _forced_format(request)

    may_call = bool(request.tools) and request.tool_choice == "auto"
    is_json = "json_schema" in constraint or "json_object" in constraint
    if may_call and is_json:
        raise ApiError('an answer in JSON leaves no way to call a tool; set tool_choice to "none"', "tool_choice")
    if may_call:
        _check_free_choice(request, model)
    if model.response_template is None or is_json:
        return AnswerFormat(constraint, PlainText)

    fields = {
        name: field for name, field in model.response_template["fields"].items() if may_call or name != "tool_calls"
    }
    if not fields:
        return AnswerFormat(constraint, PlainText)
    template = model.response_template | {"fields": fields}
    # A constraint holds from the first token, even if the prompt has opened the reasoning.
    prefix = "" if constraint else model.vocabulary.decode(prompt_ids)
    tools = {"tools": [tool.model_dump(exclude_none=True) for tool in request.tools]} if may_call else {}
    keeps_edges = bool(constraint) or request.continue_final_message

    def new_parser() -> MessageParser:
        try:
            parser = model.tokenizer.get_response_parser(template, prefix=prefix, **tools)
        except ValueError:  # the message that is continued has a malformed call
            return PlainText()
        return TemplateParser(parser, keeps_edges)

    return AnswerFormat(constraint, new_parser, model.delimiter_ids)
