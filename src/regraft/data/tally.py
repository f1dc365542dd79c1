"""What was read of a source, and what was not."""

from collections import Counter
from collections.abc import Collection, Hashable

from pydantic import Field, PrivateAttr

from regraft.data.documents import BadRow, SkippedRow, at_place
from regraft.schema import Record
from regraft.terminal import say

_EXAMPLES = 3
_MOST_FILES, _MOST_FIELDS = 8, 40  # that are listed by name
_MOST_REASONS = 12  # a reason can quote its row, so there may be as many as there are rows


class Tally(Record):
    source: str
    files: list[str] = Field(default_factory=list)
    files_left_out: list[str] = Field(default_factory=list)
    fields: set[str] = Field(default_factory=set)
    fields_ignored: set[str] = Field(default_factory=set)
    rows: int = 0
    """The number of rows that were checked at the start."""
    checked_all: bool = True
    skipped: Counter[str] = Field(default_factory=Counter)
    """The number of rows that are not used at all, by reason."""
    shortened: Counter[str] = Field(default_factory=Counter)
    """The number of rows that are used only in part, by reason."""
    _counted: set[Hashable] = PrivateAttr(default_factory=set)  # each epoch meets a row again

    def skip(self, place: Hashable, error: BadRow) -> None:
        """Count a row once. Only the first few are named, since finding a row's line scans its file."""
        if place in self._counted:
            return
        self._counted.add(place)
        reason = str(error)
        if reason not in self.skipped and len(self.skipped) >= _MOST_REASONS:
            reason = "other reasons"
        self.skipped[reason] += 1
        if self.skipped[reason] <= _EXAMPLES and len(self.skipped) <= _EXAMPLES and not isinstance(error, SkippedRow):
            say(f"Skipping {at_place(place, error)}")

    def shorten(self, place: Hashable, reason: str) -> None:
        """Count a row once for each reason, and name the first."""
        if (place, reason) in self._counted:
            return
        self._counted.add((place, reason))
        self.shortened[reason] += 1
        if self.shortened[reason] == 1:
            say(f"Shortening {at_place(place, reason)}")

    def __str__(self) -> str:
        lines = [f"Data from {self.source}"]
        if self.rows:
            lines[0] += f": {self.rows:,} rows" if self.checked_all else f": {self.rows:,} rows checked so far"
        if len(self.files) > 1 or self.files_left_out:
            lines.append(f"files read: {_listed(self.files, _MOST_FILES)}")
        if self.files_left_out:
            lines.append(f"files left out: {_listed(self.files_left_out, _MOST_FILES)}")
        if self.fields:
            lines.append(f"fields read: {_listed(self.fields, _MOST_FIELDS)}")
        if self.fields_ignored:
            lines.append(f"fields ignored: {_listed(self.fields_ignored, _MOST_FIELDS)}")
        if self.rows or self.skipped:
            lines.append(f"rows skipped: {by_reason(self.skipped)}")
        if self.shortened:
            lines.append(f"rows shortened: {by_reason(self.shortened)}")
        return "\n  ".join(lines)


def by_reason(counts: Counter[str]) -> str:
    """A total and its parts, as in "3 (2 since it is blank; 1 since all its replies are masked)"."""
    reasons = "; ".join(f"{count:,} since {reason}" for reason, count in counts.most_common())
    return f"{counts.total():,} ({reasons})" if reasons else "0"


def _listed(names: Collection[str], most: int) -> str:
    first = ", ".join(sorted(names)[:most])
    return f"{first} and {len(names) - most:,} more" if len(names) > most else first
