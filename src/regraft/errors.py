"""Mistakes that a user can put right. The command line prints them without a traceback and exits with status 2."""

import difflib
import importlib
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType


class UserError(Exception):
    """Bad input or an impossible request. The message names the cause and, where it can, the fix."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return the sentence that follows "unknown `word`": the likely fix, or else every choice."""
    known = list(choices)
    if close := difflib.get_close_matches(word.lower(), known, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(known)}." if known else "There are none to choose from."


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        missing = f"{purpose} needs the '{extra}' extra ({error.name} is missing)."
        raise UserError(f"{missing} Run: {install_command(extra)}") from error


def install_command(extra: str) -> str:
    """Return the command that installs an extra here. pip finds it in the installed regraft."""
    return shlex.join([sys.executable, "-m", "pip", "install", f"regraft[{extra}]"])


@contextmanager
def out_of_memory(remedy: str) -> Iterator[None]:
    """Report a failed allocation with the setting that would avoid it. It also serves as a decorator."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # On a CPU, torch raises a plain RuntimeError.
        if isinstance(error, MemoryError) or re.search("out of memory|allocate memory|bad_alloc", str(error)):
            raise UserError(f"There is not enough memory. {remedy}") from None
        raise


@contextmanager
def never_missing_interrupts() -> Iterator[None]:
    """Make Ctrl-C stop the block even if it lands in a weakref callback or a `__del__`, where Python would drop it."""
    usual_hook = sys.unraisablehook

    def interrupt(frame: FrameType, event: str, argument: object) -> None:
        if frame.f_code is not hook.__code__:
            raise KeyboardInterrupt  # Python then removes this profiler

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        if issubclass(unraisable.exc_type, KeyboardInterrupt):
            sys.setprofile(interrupt)  # a hook cannot raise, but a profiler can, at the next call or return
        else:
            usual_hook(unraisable)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = usual_hook


def check_name(path: object) -> None:
    """Refuse a name that is not UTF-8. Python can carry one, but JSON, safetensors and tokenizers cannot."""
    if re.search("[\ud800-\udfff]", str(path)):
        raise UserError(f"The name {str(path)!a} is not UTF-8. Rename it.")


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise UserError(f"--seed must be from 0 to {2**32 - 1}, not {seed}.")
