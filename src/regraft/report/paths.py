"""The hybrid and its teacher as printed commands name them, which depends on where the reader will be."""

import os
import re
from pathlib import Path
from typing import NamedTuple


class Paths(NamedTuple):
    model: str
    teacher: str
    export_prefix: str
    """With a format's name after it, a path beside the model's folder. No export may be written inside that."""

    @classmethod
    def from_anywhere(cls, folder: Path, teacher: str) -> "Paths":
        model = str(folder.resolve())
        return cls(model, teacher if is_hub_id(teacher) else str(Path(teacher).expanduser().resolve()), model)

    @classmethod
    def from_inside(cls, folder: Path, teacher: str) -> "Paths":
        """A card may be published, so these tell no more about the machine than the user's own command did."""
        if not (is_hub_id(teacher) or Path(teacher).expanduser().is_absolute()):
            teacher = os.path.relpath(Path(teacher).resolve(), folder.resolve())
        return cls(".", teacher, f"../{folder.resolve().name}")


def is_hub_id(source: str) -> bool:
    """As when a model is opened: a folder of that name comes first."""
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@.+)?", source)) and not Path(source).exists()
