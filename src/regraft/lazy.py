"""Names that a package offers, each imported when it is first used."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any


def lazy_attributes(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """The package's `__getattr__`. A home is "module:name", within the package."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module '{package}' has no attribute '{name}'")
        return pkgutil.resolve_name(f"{package}.{homes[name]}")

    return find
