"""The terminal's side of `regraft generate`."""

import sys
from collections.abc import Iterator
from itertools import chain

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from regraft.cli.output import show
from regraft.execution.replies import ReplyText
from regraft.terminal import printable, say

STANDARD_INPUT = "standard input"


def typed_lines() -> Iterator[bytes]:
    if typed := sys.stdin.isatty():
        say("Each line is a turn. Ctrl-D ends the chat.")
    while True:
        print("> " * typed, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline()):
            return
        yield line


def show_replies(pieces: Iterator[ReplyText], chat: bool) -> None:
    """A chat's replies come with their line ends."""
    silent = True
    for piece in pieces if chat else chain(pieces, [ReplyText("\n", ends_reply=True)]):
        if piece.ends_reply and silent:
            say("The reply has no text.")
        silent = piece.ends_reply
        show(piece, end="")


def show_beside(pieces: Iterator[ReplyText], *names: str) -> None:
    """In two columns on a terminal. Elsewhere one reply follows the other, so that no line is broken."""
    for first in pieces:
        turn = _one_turn(chain([first], pieces))
        (_in_columns if sys.stdout.isatty() else _in_sequence)(turn, names)


def _one_turn(pieces: Iterator[ReplyText]) -> Iterator[ReplyText]:
    for piece in pieces:
        yield piece
        if piece.ends_reply and piece.from_teacher:
            return


def _in_sequence(turn: Iterator[ReplyText], names: tuple[str, ...]) -> None:
    begins = True
    for piece in turn:
        if begins:
            show(f"==> {names[piece.from_teacher]} <==")
        begins = piece.ends_reply
        show(piece, end="")


def _in_columns(turn: Iterator[ReplyText], names: tuple[str, ...]) -> None:
    columns = (Column(Text(printable(name)), ratio=1, overflow="fold") for name in names)
    table, replies = Table(*columns, box=box.MINIMAL, expand=True, show_edge=False), (Text(), Text())
    table.add_row(*replies)
    with Live(table, console=Console(), auto_refresh=False) as live:
        for piece in turn:
            if not piece.ends_reply:
                replies[piece.from_teacher].append(printable(piece))
                live.refresh()
