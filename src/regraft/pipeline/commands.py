"""Command lines for a report: as the user gave them, and as they may be published."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from regraft.data.sources import DataSource
from regraft.perf.goal import AIMS
from regraft.recipes.recipe import SHIPPED

_PLACEHOLDERS = {"--data": "DATA", "--reuse": "RUN", "--recipe": "RECIPE.yaml", "--config": "CONFIG.yaml"}
_PLACEHOLDERS["--task"] = "NAME=FILE"


@dataclass(frozen=True)
class Command:
    """`regraft NAME MODEL OUT --FLAG VALUE ...`"""

    name: str
    model: str
    out: str
    options: tuple[tuple[str, str], ...]
    """Flags and their values. A flag may repeat."""

    @classmethod
    def of(cls, name: str, model: object, out: object, flags: Mapping[str, Any], data: Sequence[DataSource]) -> Self:
        """Spell out a call. `flags` are its keyword arguments, with None for one that was not given."""
        flags = dict(flags)
        template_options = flags.pop("template_options", None) or ()
        if isinstance(template_options, str):
            template_options = [template_options]
        elif isinstance(template_options, Mapping):
            template_options = [f"{key}={json.dumps(value)}" for key, value in template_options.items()]
        options = [("--task", task) for task in flags.pop("task", ())]
        options += [(_flag(key), str(value)) for key, value in flags.items() if value is not None]
        options += [("--template-option", option) for option in template_options]
        options += [("--data", str(source)) for source in data]
        return cls(name, str(model), str(out), tuple(options))

    @classmethod
    def parse_all(cls, text: str) -> list[Self]:
        """Read back the commands of a report."""
        words, commands = shlex.split(text), []
        while words:
            _, name, model, out, *words = words
            options = []
            while words and words[0].startswith("--"):
                flag, value, *words = words
                options.append((flag, value))
            commands.append(cls(name, model, out, tuple(options)))
        return commands

    def __str__(self) -> str:
        options = [word for option in self.options for word in option]
        return shlex.join(["regraft", self.name, self.model, self.out, *options])

    def published(self, teacher: str) -> Self:
        """Put a placeholder in place of every path. `teacher` is the name that the teacher is published under."""
        placeholders = _PLACEHOLDERS | {"--teacher": teacher}
        options = []
        for flag, value in self.options:
            is_shipped_recipe = flag == "--recipe" and value.lower() in SHIPPED
            options.append((flag, value if is_shipped_recipe else placeholders.get(flag, value)))
        model = teacher if self.name == "retrofit" else "HYBRID"
        return replace(self, model=model, out="OUT", options=tuple(options))

    def reusing(self, run: str, out: str, cache: float) -> Self:
        """Return the command that keeps the share `cache` of the KV cache, from the search in the folder `run`."""
        replaced = {"--reuse", *map(_flag, AIMS)}
        options = [(flag, value) for flag, value in self.options if flag not in replaced]
        return replace(self, out=out, options=(*options, ("--reuse", run), ("--cache", f"{cache:g}")))


def _flag(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"
