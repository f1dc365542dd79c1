"""Text that stays text in Markdown, as GitHub and the Hub read it."""

import re

from regraft.terminal import printable

# Marks of emphasis, code, links, HTML, tables and maths, and the places where a bare address becomes a link.
_INLINE = re.compile(r"[\\`*_\[\]<>&|~$#@]|:(?=//)|(?<=www)\.", re.IGNORECASE)
_OPENS_A_LIST = re.compile(r"^(?=[-+])|^\d+(?=[.)](?: |$))")


class Verbatim(str):
    """Markdown that is already as it should be."""


def escape(value: object) -> str:
    """`value` on one line, fit for a heading, a sentence or a table's cell."""
    if isinstance(value, Verbatim):
        return value
    line = " ".join(printable(str(value)).split())
    return _OPENS_A_LIST.sub(r"\g<0>\\", _INLINE.sub(r"\\\g<0>", line))


def fenced(text: str, language: str = "text") -> Verbatim:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return Verbatim(f"{fence}{language}\n{printable(text)}\n{fence}")
