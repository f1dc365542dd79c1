"""Laying a partial config over a whole one."""

from collections.abc import Mapping
from typing import Any


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Mappings merge key by key, null removes a key, and anything else (a list too) replaces."""
    result = dict(base)
    for key, value in changes.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, Mapping):
            result[key] = merged(base[key] if isinstance(base.get(key), Mapping) else {}, value)
        else:
            result[key] = value
    return result
