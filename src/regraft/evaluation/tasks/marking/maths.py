"""Maths answers. Plain numbers are compared here, and anything else by Math-Verify, in a process of its own."""

import atexit
import json
import subprocess
import sys
import threading
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from pathlib import Path

import regex

from regraft.evaluation.tasks.marking.mentions import Text
from regraft.evaluation.tasks.marking.replies import boxed, stated

_LONGEST = 400  # characters of an expression
_PLAIN_NUMBER = regex.compile(r"-?(?:[1-9]\d{0,2}(?:,\d{3}){1,9}|\d{1,30})(?:\.\d{1,30})?")
_DECORATION = regex.compile(r"\\?[$%]|\\[!,]|\^\{?\\circ\}?|°|\.$")
_LATEX = regex.compile(
    r"\\(?:[dt]?frac|sqrt|pi|left|begin|infty|cdot|times|log|sin|cos|pm|cup|circ)(?![a-z])|\w\^[\w{(]"
)
_ALGEBRA = regex.compile(r"(?=.*\d)(?=.*[a-z])(?=.*[\w)] ?(?:[+=]| -) ?[\w(])(?:[\d +\-*/=().]|[a-z](?![a-z]))+")
_FORMULA = regex.compile(r"(?r)\$\$?([^$\n]{1,400})\$|\\[(\[]([^\n]{1,400}?)\\[)\]]")
_WORD = regex.compile(r"(?<![\\\p{L}{])\p{L}{3}")


def is_maths(answer: str) -> bool:
    return len(answer) <= _LONGEST and bool(_LATEX.search(answer) or _ALGEBRA.fullmatch(answer))


def solves(reply: str, result: str) -> bool:
    """Whether the final answer of a worked solution equals `result`."""
    given, result = _plain(_final_answer(reply, result)), _plain(result)
    if not given or len(given) > _LONGEST:
        return False
    if _PLAIN_NUMBER.fullmatch(given) and _PLAIN_NUMBER.fullmatch(result):
        return Fraction(given.replace(",", "")) == Fraction(result.replace(",", ""))
    return given.replace(" ", "") == result.replace(" ", "") or _is_equivalent(given, result)


def _final_answer(reply: str, result: str) -> str:
    """The last box. Else, of what the reply states or of all of it, the last formula or the last number."""
    if (box := boxed(reply)) is not None:
        return box
    statement = stated(reply)
    for part in filter(None, [statement, reply]):
        formula = _FORMULA.search(part)
        if formula and not _WORD.search(formula[formula.lastindex]) and (is_maths(result) or is_maths(formula[0])):
            return formula[formula.lastindex]
        if is_maths(part) and not _WORD.search(part):
            return part
        if is_maths(result) and (tail := regex.split(r"\p{L}{2,}:? ", part[-_LONGEST:])[-1]) and is_maths(tail):
            return tail
        numbers = [word for word in Text(part.rpartition("=")[2], "en", True).words if word.value is not None]
        if numbers := [word for word in numbers if word.written[-1].isdigit()] or numbers:
            return numbers[0 if part is statement else -1].text
    return statement or ""


def _plain(text: str) -> str:
    return _DECORATION.sub("", text.strip().replace("−", "-").replace("{,}", ",")).strip()


class _Checker:
    """The process that runs `algebra.py`. It ends itself if an expression takes too long, and is then started again."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def __call__(self, given: str, result: str) -> bool:
        with self._lock:
            try:
                verdict = self._ask(json.dumps([given, result]))
            except BaseException:  # or the next question would get this one's verdict
                self._stop()
                raise
            if not verdict:
                self._stop()
            return verdict.strip() == "True"

    def _ask(self, line: str) -> str:
        is_new = self._process is None
        command = [sys.executable, "-P", str(Path(__file__).with_name("algebra.py"))]
        pipe = subprocess.PIPE
        process = self._process = self._process or subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        assert process.stdin and process.stdout
        if is_new and not process.stdout.readline():
            raise RuntimeError("Math-Verify did not start. Its error is above.")
        print(line, file=process.stdin, flush=True)
        return process.stdout.readline()

    def _stop(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process as process:
                process.kill()
        self._process = None


_is_equivalent = lru_cache(maxsize=4096)(_Checker())
