"""Numbers of bytes, as people write them."""

import re

from regraft.errors import UserError


def parse_size(text: str) -> int:
    """Parse a size. `5GB` is 5·10⁹ bytes and `5GiB` 5·2³⁰. A bare number counts bytes."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?(?:e\d\d?)?) *(?:([kmgt])(i?))?b?", text.strip().lower().replace("_", ""))
    if match:
        number, prefix, binary = match.groups()
        if size := int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " ")):
            return size
    raise UserError(f"'{text}' is not a size. Give bytes, or a number and a unit such as 500MB or 5GiB.")


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} TB"
