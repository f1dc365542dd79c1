"""Options that are saved in a chat template, and the files that hold a model's templates.

An option is saved as a default at the top of the template:

    {% set enable_thinking = enable_thinking | default(False) %}{{ '' }}...

So whatever renders the template has the option, and a caller who passes another value still overrides it.
"""

import ast
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from regraft.checkpoint.location import read_json
from regraft.checkpoint.writer import write_json

_LITERAL = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^'"%])+"""
_DEFAULT = re.compile(rf"\{{% set (\w+) = \1 \| default\(({_LITERAL})\) %\}}")
# Under trim_blocks, the last default's tag would swallow a line end that opens the template. This ends the defaults.
_END = "{{ '' }}"


def saved_options(template: str) -> dict[str, Any]:
    """Return the options that `with_defaults` saved in this template."""
    return _split(template)[0]


def with_defaults(template: str, options: Mapping[str, Any]) -> str:
    """Return the template with these options saved in it. They replace any saved options of the same names."""
    saved, body = _split(template)
    merged = sorted({**saved, **options}.items())
    if not merged:
        return template
    # Jinja reads Python's literals, in llama.cpp too.
    return "".join(f"{{% set {name} = {name} | default({value!r}) %}}" for name, value in merged) + _END + body


def write_templates(folder: Path, templates: Mapping[str, str]) -> None:
    """Replace the chat templates of the tokenizer in `folder`. They are given by name, and one is "default"."""
    for name, template in templates.items():
        file_name = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{Path(name).name}.jinja"
        (folder / file_name).parent.mkdir(exist_ok=True)
        (folder / file_name).write_text(template, encoding="utf-8")

    # llama.cpp's converter prefers a template in tokenizer_config.json to the files above.
    path = folder / "tokenizer_config.json"
    if path.is_file():
        settings = read_json(path)
        settings.pop("chat_template", None)
        write_json(path, settings)

    # An image processor may have a template of its own.
    path = folder / "chat_template.json"
    if path.is_file() and isinstance(own := read_json(path).get("chat_template"), str):
        write_json(path, {"chat_template": with_defaults(own, saved_options(templates["default"]))})


def _split(template: str) -> tuple[dict[str, Any], str]:
    """Return the saved options, and the template without them."""
    options, position = {}, 0
    while match := _DEFAULT.match(template, position):
        try:
            options[match[1]] = ast.literal_eval(match[2])
        except (ValueError, SyntaxError):  # the template's author wrote this default
            break
        position = match.end()
    if options and template.startswith(_END, position):
        return options, template[position + len(_END) :]
    return {}, template
