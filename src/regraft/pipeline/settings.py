"""Compares a run's settings with those that an earlier run stored.

Settings are JSON. Under "contents" they map the name of each input to a digest of its content.
"""

import json
from collections.abc import Iterator
from typing import Any

Stored = dict[str, Any]

TEACHER_KEY, STUDENT_KEY, TOKENIZER_KEY = "the teacher", "the student", "the tokenizer or its chat template"
TASKS_KEY = "a task, its --match, its --limit or its --answer-tokens"
_SHOWN_CHANGES = 5


def describe_changes(old: Stored, new: Stored) -> str:
    """Say in one line how the settings differ. The line is empty if they do not.

    An input is compared only if both name it, so deleting its line under "contents" accepts a repaired file.
    """
    changed = list(_changes(old | {"contents": None}, new | {"contents": None}, key=""))
    before = old["contents"]
    changed += [f"{name} has changed" for name, now in new["contents"].items() if before.get(name, now) != now]
    if len(changed) > _SHOWN_CHANGES:
        changed[_SHOWN_CHANGES:] = [f"and {len(changed) - _SHOWN_CHANGES} more"]
    return "; ".join(changed)


def relocated(old: Stored, contents: dict[str, Any]) -> Stored:
    """Return `old` with today's path for each input that has only been moved or copied."""
    text = json.dumps(old)
    arrived = [name for name in contents if name not in old["contents"]]
    for gone, digest in old["contents"].items():
        found = next((name for name in arrived if contents[name] == digest), None)
        if gone in contents or found is None:
            continue
        arrived.remove(found)
        for start in '"=':  # a path stands alone, or ends a task's NAME=PATH
            text = text.replace(start + json.dumps(gone)[1:], start + json.dumps(found)[1:])
    return json.loads(text)


def _changes(old: Any, new: Any, key: str) -> Iterator[str]:
    if isinstance(old, list) and isinstance(new, list):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            inner = f"{key}[{name}]" if isinstance(name, int) else f"{key}.{name}".lstrip(".")
            yield from _changes(old.get(name), new.get(name), inner)
    elif isinstance(old, dict) or isinstance(new, dict):
        yield f"{key} was {'added' if old is None else 'removed' if new is None else 'changed'}"
    elif old != new:
        before, now = ("not given" if value is None else json.dumps(value) for value in (old, new))
        yield f"{key} was {before} and is {now}"
