"""Lists and objects inside a table's cells, as JSON, Python and NumPy print them."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from regraft.data.documents import BadRow
from regraft.data.fields import shown

# NumPy puts no commas between an array's items, and Python would join two such strings into one.
_ITEM = re.compile(r"""('(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|\)(?=\s+array))(\s+(?=['"]|array))?""")
_UNREADABLE = (ValueError, SyntaxError, TypeError, IndexError, RecursionError, MemoryError)


def unpacked(value: Any) -> Any:
    """The list or object that a string spells, or else the value as it is."""
    if not isinstance(value, str) or not (text := value.strip()).startswith(("[", "{")) or text[-1] not in "]}":
        return value
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # which neither parser takes between items
    with suppress(*_UNREADABLE):
        return json.loads(text, strict=False)
    with suppress(*_UNREADABLE), warnings.catch_warnings(action="ignore"):
        separated = _ITEM.sub(lambda item: item[1] + (", " if item[2] else ""), text)
        if isinstance(parsed := ast.literal_eval(_Arrays().visit(ast.parse(separated, mode="eval"))), list | dict):
            return parsed
    return value


def as_list(value: Any) -> Any:
    """As `unpacked`, for a column of lists. There a plain string has | between its items."""
    value = unpacked(value)
    return value.split("|") if isinstance(value, str) else value


def scalar_text(value: Any) -> str:
    if isinstance(value, list | dict | set | bytes) or value is None:
        raise BadRow(f"expected text or a number, not {shown(value)}")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():  # as a spreadsheet or a data frame stores 7
        value = int(value)
    return str(value).replace("\r\n", "\n").strip()


class _Arrays(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        return self.visit(node.args[0]) if ast.unparse(node.func) == "array" else node
