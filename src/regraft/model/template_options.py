"""Options of a chat template, such as `enable_thinking`."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from regraft.checkpoint.chat_templates import saved_options, with_defaults
from regraft.errors import UserError, suggest
from regraft.model.tokenizer import load_tokenizer
from regraft.surgery.blueprint import Blueprint

TemplateOptions = Mapping[str, Any] | Iterable[str]
"""A mapping, or `NAME=VALUE` strings as on the command line."""


def with_options(tokenizer: PreTrainedTokenizerBase, options: TemplateOptions) -> PreTrainedTokenizerBase:
    """Make the options the defaults of this tokenizer's template, so that lm-eval's chats have them too."""
    named = _parse(options)
    if named:
        _check_names(named, tokenizer)
        tokenizer.chat_template = with_defaults(tokenizer.get_chat_template(), named)
    return tokenizer


def with_template_options(model: Blueprint, options: TemplateOptions) -> Blueprint:
    """Return the model with the options saved in its chat templates.

    They pass to its tokenizer, to every blueprint that is made from it, and to every checkpoint that those write.
    """
    named = _parse(options)
    if not named:
        return model
    tokenizer = load_tokenizer(model)
    _check_names(named, tokenizer)
    templates = model.chat_templates or tokenizer.chat_template
    if isinstance(templates, str):
        templates = {"default": templates}
    return replace(model, chat_templates={name: with_defaults(text, named) for name, text in templates.items()})


def share_options(source: PreTrainedTokenizerBase, target: PreTrainedTokenizerBase) -> None:
    """Give `target` the options that are saved in the template of `source`, so that both chat in one mode."""
    if source.chat_template and target.chat_template:
        target.chat_template = with_defaults(target.get_chat_template(), saved_options(source.get_chat_template()))


def _check_names(names: Iterable[str], tokenizer: PreTrainedTokenizerBase) -> None:
    if not tokenizer.chat_template:
        raise UserError("--template-option needs a chat template, and this is a base model.")
    template = tokenizer.get_chat_template()
    code = " ".join(re.findall(r"\{[%{].*?[%}]\}", template, re.DOTALL))
    words = set(re.findall(r"[a-z_]\w*", code))
    for name in names:
        if name not in words:
            tested = set(re.findall(r"(\w+) is (?:not |un)?defined", template))
            likely = tested | {word for word in words if "_" in word}
            raise UserError(f"The chat template has no option '{name}'. {suggest(name, sorted(likely))}")


def _parse(options: TemplateOptions) -> Mapping[str, Any]:
    if isinstance(options, Mapping):
        return options
    named = {}
    for option in [options] if isinstance(options, str) else options:
        name, equals, value = (part.strip() for part in option.partition("="))
        if not equals:
            raise UserError(f"--template-option takes NAME=VALUE, such as enable_thinking=false, not '{option}'.")
        try:
            named[name] = json.loads(value.lower() if value.lower() in ("true", "false") else value)
        except ValueError:
            named[name] = value
    return named
