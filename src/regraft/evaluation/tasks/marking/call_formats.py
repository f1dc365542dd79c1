"""The tool calls in a reply, in the formats that chat templates teach."""

import ast
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import regex
from transformers.utils.chat_parsing import parse_response

from regraft.evaluation.tasks.marking.calls import Call, Untyped

_NAME = r"(?P<name>[\w.-]{1,100})"
# A name, and then its arguments in JSON: Mistral, DeepSeek, Llama, gpt-oss and Kimi.
_HEADER = regex.compile(
    rf"(?:\[TOOL_CALLS\] ?{_NAME}(?:\[CALL_ID\]\w{{1,40}})?(?:\[ARGS\])?|<｜tool▁sep｜>{_NAME}\s```json"
    rf"|<｜tool▁call▁begin｜>{_NAME}<｜tool▁sep｜>|<function={_NAME}>"
    rf"|functions\.{_NAME}(?::\d+)? ?(?:<\|\w+\|>|commentary|json| ){{0,8}})\s{{0,8}}(?=\{{)"
)
# A name, and then each argument in tags: Qwen 3.5, Seed, MiniMax and GLM.
_TAG = regex.compile(
    rf'<function={_NAME}>|<(?:｜DSML｜)?invoke name="{_NAME}">|<tool_call>{_NAME}(?=\s?<(?:arg_key|/tool_call)>)'
    r'|<parameter=(?P<key>[^<>]{1,100})>|<(?:｜DSML｜)?parameter name="(?P<key>[^"<>]{1,100})"[^<>]{0,40}>'
    r"|<arg_key>(?P<key>[^<>]{1,100})</arg_key>\s{0,8}<arg_value>|(?P<end></(?:(?:｜DSML｜)?parameter|arg_value)>)"
)
_GEMMA_HEADER = regex.compile(rf"(?:<\|tool_call>|<start_function_call>)call:{_NAME}")
_GEMMA_QUOTE = regex.compile(r'<\|"\|>|<escape>')
_AROUND_PYTHON = regex.compile(r"<\|\w+\|>|</?(?:function_calls|tool_call)>|```\w*")
_ATTEMPT = regex.compile(r"<\|?tool_call|<function=|\[TOOL_CALLS\]|<｜tool▁call|<\|python_tag\|>")
_OPENING = regex.compile(r"[{\[]")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_MOST_FAILURES = 64  # each may cost a pass over the reply
_LONGEST_PARSED = 20_000  # characters for a parser that is not ours, and may not be linear
_DECODER = json.JSONDecoder(strict=False)
_UNREADABLE = (ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError)

BROKEN = Call("", None)
"""A call that was begun and cannot be read."""


def calls_in(reply: str, tools: Sequence[Any] = (), response_template: Mapping[str, Any] | None = None) -> list[Call]:
    """The calls in a reply that has no trace. A tokenizer's own `response_template` is asked first."""
    names = {tool["function"]["name"] for tool in tools}
    readers = (
        _by_template(reply, tools, response_template),
        _after_headers(reply),
        _in_tags(reply),
        _in_gemmas_form(reply),
        _in_python(reply, names),
        _in_json(reply, names),
    )
    calls = next(filter(None, map(list, readers)), [])
    is_cut_short = len(calls) < reply.count("<tool_call>") or (not calls and _ATTEMPT.search(reply))
    return [*calls, BROKEN] if is_cut_short else calls


def json_values(text: str) -> Iterator[Any]:
    """The outermost objects and arrays in a text."""
    at, failures = 0, 0
    while failures < _MOST_FAILURES and (opening := _OPENING.search(text, at)):
        try:
            value, at = _DECODER.raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            at, failures = opening.end(), failures + 1
        else:
            yield value


def _by_template(reply: str, tools: Sequence[Any], template: Mapping[str, Any] | None) -> Iterator[Call]:
    if template and len(reply) <= _LONGEST_PARSED:
        with suppress(*_UNREADABLE):
            message = parse_response(reply, template, prefix="", tools=list(tools) or None)
            yield from [_call(each["function"]) for each in message.get("tool_calls") or ()]


def _after_headers(reply: str) -> Iterator[Call]:
    for header in _HEADER.finditer(reply):
        try:
            yield Call(header["name"], _DECODER.raw_decode(reply, header.end())[0])
        except (ValueError, RecursionError):
            yield BROKEN
            return


def _in_tags(reply: str) -> Iterator[Call]:
    calls, opened = list[Call](), None
    for tag in _TAG.finditer(reply):
        if tag["name"]:
            calls.append(Call(tag["name"], {}))
        elif tag["key"]:
            opened = tag
        elif opened and calls:
            calls[-1].arguments[opened["key"]] = Untyped(reply[opened.end() : tag.start()].strip())
            opened = None
    yield from [*calls, BROKEN] if opened and calls else calls


def _in_gemmas_form(reply: str) -> Iterator[Call]:
    """JSON whose keys are bare, and whose strings stand between two marks."""
    _, *parts = _GEMMA_HEADER.split(reply)
    for name, rest in zip(parts[::2], parts[1::2], strict=True):
        pieces = _GEMMA_QUOTE.split(rest)
        pieces[::2] = [regex.sub(r"(?<=[{,] ?)(\w+):", r'"\1":', piece) for piece in pieces[::2]]
        pieces[1::2] = map(json.dumps, pieces[1::2])
        yield Call(name, next(json_values("".join(pieces)), None))


def _in_python(reply: str, names: set[str]) -> Iterator[Call]:
    """Calls such as [f(a=1), g(b=2)], which are parsed and never run."""
    for part in _AROUND_PYTHON.split(reply) if len(reply) <= _LONGEST_PARSED else ():
        with suppress(*_UNREADABLE), warnings.catch_warnings(action="ignore"):
            values = [line.value for line in ast.parse(part.strip()).body if isinstance(line, ast.Expr)]
            nodes = [node for value in values for node in (value.elts if isinstance(value, ast.List) else [value])]
            for node in nodes:
                if isinstance(node, ast.Call) and (name := ast.unparse(node.func).removesuffix(".call")) in names:
                    arguments = {each.arg: _literal(each.value) for each in node.keywords}
                    yield Call(name, None if node.args else arguments)


def _literal(node: ast.expr) -> Any:
    return Untyped(node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)  # as in true and null


def _in_json(reply: str, names: set[str]) -> Iterator[Call]:
    """Objects with a name and arguments, alone or in a list: Hermes, Qwen, Granite, Llama, Phi and older Mistral."""
    for value in json_values(reply):
        value = value.get("tool_calls", value) if isinstance(value, dict) else value
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, dict):
                function = each["function"] if isinstance(each.get("function"), dict) else each
                name = function.get("name")
                if isinstance(name, str) and (name in names or function.keys() & _ARGUMENTS[:2]):
                    yield _call(function)


def _call(function: Mapping[str, Any]) -> Call:
    arguments = next((function[key] for key in _ARGUMENTS if key in function), None) or {}
    return Call(function["name"], next(json_values(arguments), None) if isinstance(arguments, str) else arguments)
