"""The base of what a command returns."""

from typing import Any

from pydantic import BaseModel


class Record(BaseModel):
    def to_json(self) -> dict[str, Any]:
        """What the command prints with `--json`."""
        return self.model_dump(mode="json")
