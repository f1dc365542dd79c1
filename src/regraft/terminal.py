"""What a person sees while a job runs. It all goes to standard error, from the first rank alone."""

import functools
import io
import os
import re
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bars
from rich.table import Table
from rich.text import Text

# Control characters but for tab and line feed, the marks that reorder a line, and bytes that were not UTF-8.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECONDS_BETWEEN_LOG_LINES = 20
_SHARE_BEFORE_AN_ESTIMATE = 0.002

Item = TypeVar("Item")

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_hushed = ContextVar("hushed", default=False)
_running: list["Progress"] = []


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a file or a model cannot drive the terminal."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def format_table(rows: Iterable[Sequence[str]], right: Collection[int] = ()) -> str:
    """Lay out `rows` as plain text, with two spaces between columns. A header is simply the first row.

    The columns whose indices are in `right` are aligned to the right. Short rows are filled with empty cells. A cell
    is never wrapped, cut or read as markup, and a line feed in it starts a new line within its column.
    """
    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(printable(cell).expandtabs()) for cell in row))
    for index, column in enumerate(table.columns):
        column.justify = "right" if index in right else "left"
    page = io.StringIO()
    Console(file=page, width=sys.maxsize, force_terminal=False, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if _is_first_rank() and not _hushed.get():
        _console.print(printable(message))


@functools.cache
def say_once(message: str) -> None:
    if _is_first_rank():
        _console.print(printable(message))


@contextmanager
def hushed() -> Iterator[None]:
    """Silence a job that is one small step of another, which shows progress of its own. `say_once` is still heard."""
    token = _hushed.set(True)
    try:
        yield
    finally:
        _hushed.reset(token)


class Progress:
    """A bar on a terminal. In a log, where a bar cannot redraw, a line every so often."""

    def __init__(self, label: str, total: int, unit: str, done: int, bars: Bars) -> None:
        self._label, self._total, self._unit, self._bars = label, total, unit, bars
        self._done = self._done_at_start = done
        self._started = self._logged = self._advanced = time.monotonic()
        self._note = self._part = ""
        self._task = bars.add_task(label, total=total, completed=done, status="")

    def advance(self, amount: int = 1, note: str | None = None) -> None:
        self._done += amount
        self._advanced = time.monotonic() if amount else self._advanced
        self._note = self._note if note is None else printable(note)
        self._bars.update(self._task, completed=self._done, status=self._status())
        if self._bars.disable and time.monotonic() - self._logged > _SECONDS_BETWEEN_LOG_LINES:
            self._logged = time.monotonic()
            say(f"{self._label}: {self._status()}{self._time_left()}")

    def show_part(self, part: str) -> None:
        """Say what is under way, beside the note, while no unit gets done."""
        self._part = printable(part)
        self.advance(0)

    def extend(self, amount: int) -> None:
        """Add work that was not foreseen."""
        self._total += amount
        self._bars.update(self._task, total=self._total)

    def reach(self, done: int) -> None:
        self.advance(done - self._done)

    def finish(self) -> None:
        say(f"{self._label}: {self._status()}, took {timedelta(seconds=round(time.monotonic() - self._started))}")

    def _rate(self) -> float:
        """It stands still once all units are done, while replies are still being written."""
        end = self._advanced if self._done >= self._total else time.monotonic()
        return (self._done - self._done_at_start) / max(end - self._started, 1e-9)

    def _time_left(self) -> str:
        """The first units bear the time of loading, and replies go on after their prompts are all read."""
        if self._done - self._done_at_start <= _SHARE_BEFORE_AN_ESTIMATE * self._total or self._done >= self._total:
            return ""
        return f", {timedelta(seconds=round((self._total - self._done) / self._rate()))} left"

    def _status(self) -> str:
        rate = self._rate()
        pace = f"{rate:,.0f}/s" if rate >= 10 else f"{rate:.2g}/s"
        return ", ".join(filter(None, [f"{self._done:,}/{self._total:,} {self._unit}", pace, self._note, self._part]))


@contextmanager
def progress(label: str, total: int, unit: str, done: int = 0) -> Iterator[Progress]:
    """Show the progress of `total` units of work, `done` of which an earlier run has finished."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TextColumn("{task.fields[status]}", markup=False),
        TimeRemainingColumn(),
    )
    live = sys.stderr.isatty() and _is_first_rank() and not _hushed.get()
    with Bars(*columns, console=_console, transient=True, redirect_stdout=False, disable=not live) as bars:
        shown = Progress(printable(label), total, unit, done, bars)
        _running.append(shown)
        try:
            yield shown
        finally:
            _running.remove(shown)
    shown.finish()


def noting(items: Sequence[Item], noun: str) -> Iterator[Item]:
    """Yield the items, and note on the latest bar which is under way. One unit of that bar's work may take an hour."""
    bars = _running[-1:]
    for number, item in enumerate(items, 1):
        for bar in bars:
            bar.show_part(f"{noun} {number} of {len(items)}")
        yield item
    for bar in bars:
        bar.show_part("")
