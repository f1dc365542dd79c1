"""What a model card says of its teacher: whether it is on the Hub, and the licence that its own card states."""

import re
from typing import Any, NamedTuple

import yaml

from regraft.checkpoint.adapter import locate_base, read_adapter
from regraft.checkpoint.location import Location
from regraft.checkpoint.reader import locate
from regraft.terminal import say

TEACHER = "TEACHER"
"""Stands for a teacher that is not on the Hub, in every file that may be published."""

_KEYS = ("license", "license_name", "license_link")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)


class Licence(NamedTuple):
    metadata: dict[str, str | list[str]]
    """In the Hub's keys. Empty if the teacher states none, or if its card could not be read."""
    was_read: bool = True

    @property
    def name(self) -> str | None:
        """The Hub calls a licence that it does not know "other", and has its name under a second key."""
        stated = self.metadata.get("license_name") or self.metadata.get("license")
        return ", ".join(stated) if isinstance(stated, list) else stated


def teacher_licence(teacher: str) -> Licence:
    """Read the licence of a folder or a Hub id. An adapter that states none has its base's."""
    try:
        location = locate(teacher)
        metadata = _stated(location)
        if not metadata and (adapter := read_adapter(location)):
            metadata = _stated(locate_base(location, adapter))
    except Exception as error:  # whatever the network or a stranger's YAML does, it must not cost a finished run
        reason = " ".join(str(error).split())
        say(f"The model card will name no licence, since the teacher's README.md could not be read: {reason}")
        return Licence({}, was_read=False)
    return Licence(metadata)


def _stated(location: Location) -> dict[str, str | list[str]]:
    path = location.file("README.md")
    match = path and _FRONT_MATTER.match(path.read_text(encoding="utf-8-sig", errors="replace"))
    fields = yaml.safe_load(match[1]) if match else None
    return {key: fields[key] for key in _KEYS if isinstance(fields, dict) and _is_text(fields.get(key))}


def _is_text(value: Any) -> bool:
    """Whether `value` is a string or, as for a model under several licences, a list of strings."""
    texts = value if isinstance(value, list) else [value]
    return bool(value) and all(isinstance(text, str) for text in texts)
