"""Seeds are lines under `[headings]`. A `{slot}` takes a word from words.yaml, and `{slot2}` a different one."""

import functools
import random
import re
from collections.abc import Mapping, Sequence
from importlib.resources import files

import yaml

_SLOT = re.compile(r"\{(([a-z]+)2?)\}")
_NUMBERS = {"small": range(2, 13), "number": range(13, 100), "large": range(100, 2000)}
_FOLLOW_UPS = "follow-ups"


@functools.cache
def words() -> dict[str, Sequence[str | int]]:
    return yaml.safe_load(_read("words.yaml")) | _NUMBERS


@functools.cache
def sections(name: str) -> dict[str, list[str]]:
    _, *parts = re.split(r"(?m)^\[(.+)\]$", _read(f"{name}.txt"))
    return {
        heading: [line.replace("\\n", "\n") for line in body.splitlines() if line]
        for heading, body in zip(parts[::2], parts[1::2], strict=True)
    }


def fill(template: str, generator: random.Random, given: Mapping[str, object] | None = None) -> str:
    """A slot that occurs twice is filled alike, and those in `given` as given."""
    chosen = dict(given or {})

    def word(match: re.Match[str]) -> str:
        slot, kind = match.groups()
        if slot not in chosen:
            chosen[slot] = next(word for word in generator.sample(words()[kind], 2) if word not in _twins(chosen, kind))
        return str(chosen[slot])

    return _SLOT.sub(word, template)


def chat_prompt(index: int, seed: int) -> str:
    return _nth({name: lines for name, lines in sections("chats").items() if name != _FOLLOW_UPS}, index, seed)


def follow_up(index: int, seed: int) -> str:
    return _nth({_FOLLOW_UPS: sections("chats")[_FOLLOW_UPS]}, index, seed)


def hard_problem(index: int, seed: int) -> str:
    return _nth(sections("problems"), index, seed)


def prose_opening(index: int, seed: int) -> str:
    return _nth(sections("prose"), index, seed)


def _nth(groups: Mapping[str, list[str]], index: int, seed: int) -> str:
    """The groups take turns, so that even a few seeds are varied, and each runs through its lines before any recurs."""
    turn, group = divmod(index, len(groups))
    heading, lines = list(groups.items())[group]
    lap, line = divmod(turn, len(lines))
    order = random.Random(f"{seed} {heading} {lap}").sample(lines, len(lines))
    return fill(order[line], random.Random(f"{seed} {index}"))


def _twins(chosen: Mapping[str, object], kind: str) -> tuple[object, object]:
    return chosen.get(kind), chosen.get(f"{kind}2")


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
