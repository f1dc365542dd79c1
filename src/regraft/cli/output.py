"""How results reach standard output."""

import json
from collections.abc import Mapping
from typing import Any


def print_json(figures: Mapping[str, Any]) -> None:
    """In ASCII, so that no terminal or locale can change it."""
    print(json.dumps(figures, indent=2))
