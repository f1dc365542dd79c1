"""Reading and merging configs. A document remembers the line of each key, for error messages."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from regraft.errors import UserError
from regraft.schema.strict import Config, Invalid, KeyPath, validated

MAX_BYTES = 2**20
MAX_VALUES = 100_000
MAX_DEPTH = 32


@dataclass(frozen=True)
class Document:
    data: Any
    origin: str
    lines: Mapping[KeyPath, int] = field(default_factory=dict)

    def parse(self, cls: type[Config]) -> Config:
        with self.blamed():
            return validated(cls, self.data)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Report an `Invalid` from inside the block as a mistake in this document."""
        try:
            yield
        except Invalid as fault:
            # A key that is missing has no line, so the nearest key above it stands in.
            paths = (fault.path[:depth] for depth in range(len(fault.path), 0, -1))
            line = next((self.lines[path] for path in paths if path in self.lines), None)
            place = f"{self.origin}, line {line}" if line else self.origin
            key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault.path)
            raise UserError(": ".join(filter(None, [place, key.removeprefix("."), fault.problem]))) from None


Settings = Mapping[str, Any] | Document | str | Path
"""Keys and values, or the YAML file that holds them."""


def as_document(settings: Settings, origin: str) -> Document:
    """Read a file, or wrap a mapping. Errors in a mapping are reported under the name `origin`."""
    if isinstance(settings, str | Path):
        return read_document(settings)
    return settings if isinstance(settings, Document) else Document(settings, origin)


def load_config(cls: type[Config], path: str | Path) -> Config:
    return read_document(path).parse(cls)


def parse_config(cls: type[Config], data: Any, origin: str) -> Config:
    return Document(data, origin).parse(cls)


def read_document(path: str | Path) -> Document:
    """Read a YAML or JSON file. Every key becomes a string."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES:,} bytes, too large for a config.")
    try:
        loader = _Loader(content)
        root = loader.get_single_node()
        if root is None:
            raise UserError(f"{path} is empty.")
        document = Document(None, str(path), loader.lines)
        with document.blamed():
            return Document(loader.unfold(root, ()), str(path), loader.lines)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces." if "'\\t'" in str(error.problem) else ""
        if "\N{NO-BREAK SPACE}".encode() in content:
            hint += " The file has non-breaking spaces, as text pasted from a web page may. Retype them."
        raise UserError(f"{path}{line}: not valid YAML: {error.problem}.{hint}") from None
    except yaml.reader.ReaderError:
        raise UserError(f"{path} is not text. Save it as UTF-8.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply for a config.") from None


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Lay `changes` over `base`. Mappings merge by key, null removes a key, and any other value replaces the old."""
    result = dict(base)
    for key, value in changes.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, Mapping):
            result[key] = merged(base[key] if isinstance(base.get(key), Mapping) else {}, value)
        else:
            result[key] = value
    return result


class _Loader(yaml.SafeLoader):
    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self.lines: dict[KeyPath, int] = {}
        self._values = 0

    def unfold(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> Any:
        """Return the plain value of `node`, with each alias written out as a copy."""
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            limit = f"{MAX_DEPTH} levels" if depth > MAX_DEPTH else f"{MAX_VALUES:,} values"
            raise Invalid(f"expands to over {limit}. Remove the alias (*name) that repeats itself.", *path[:4])
        if isinstance(node, yaml.MappingNode):
            return self._unfold_mapping(node, path, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            self.lines.update({(*path, index): item.start_mark.line + 1 for index, item in enumerate(node.value)})
            return [self.unfold(item, (*path, index), depth + 1) for index, item in enumerate(node.value)]
        if node.tag.endswith(":timestamp"):
            return node.value
        try:
            # YAML 1.1 would read 0256 as octal.
            if node.tag.endswith(":int") and node.value.isdecimal():
                return int(node.value)
            return self.construct_object(node)
        except (ValueError, LookupError, AttributeError):
            raise Invalid("cannot read this value.", *path) from None

    def _unfold_mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            if key.tag.endswith(":merge"):
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(base, yaml.MappingNode):
                        raise Invalid("'<<' takes keys and values.", *path)
                    merged = self.unfold(base, path, depth) | merged
        for key, value in node.value:
            if key.tag.endswith(":merge"):
                continue
            if not isinstance(key, yaml.ScalarNode):
                raise Invalid("a key should be plain text, without brackets.", *path)
            here = (*path, key.value)
            earlier, self.lines[here] = self.lines.get(here), key.start_mark.line + 1
            if key.value in own:
                raise Invalid(f"duplicate key, also on line {earlier}. Keep one of them.", *here)
            own[key.value] = self.unfold(value, here, depth)
        return merged | own


# YAML 1.1 takes 1e-4 for a string, since it has no decimal point.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
