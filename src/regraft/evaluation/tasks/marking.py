"""Whether a reply gives an answer.

A reply and an answer are compared as words and numbers, whatever their case and punctuation.
"""

import re
import unicodedata
from collections.abc import Callable

from regraft.data.documents import after_trace

# Thai, Lao, kana and Chinese characters are written without spaces, so each stands for a word.
_UNSPACED = r"\u0e00-\u0eff\u3041-\u30fa\u30fc\u3400-\u9fff"
# `\w` leaves out combining marks, without which an Indic word would fall apart.
_LETTER = rf"(?:(?![{_UNSPACED}])[^\W_]|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff])"
_SIGN = r"(?:(?<![0-9a-z).])-?\.?(?=\d))?"
_WITHIN_NUMBER = r"(?<=\d)(?:[.:/](?=\d)|,(?=\d{3}(?!\d)))"  # 7.5, 7:30, 7/8 and 7,000 do not contain 7
_SUFFIX = r"(?:(?<=[a-z])(?:\+\+|#))?"  # nor do C++ and C# contain C
_WORD = re.compile(rf"{_SIGN}{_LETTER}+(?:{_WITHIN_NUMBER}{_LETTER}+)*{_SUFFIX}|\S")
_NUMBER = re.compile(r"(-?)([\d,]*)(?:\.(\d+))?")
_IGNORED = ("P", "Sc", "Sk", "Cf")  # Unicode's punctuation, currency signs, backticks and invisible marks
_ARTICLES = ("a", "an", "the")


def same_reply(reply: str, other: str) -> bool:
    """Whether two replies give the same answer, after any reasoning trace."""
    return is_exactly(after_trace(reply), after_trace(other))


def is_exactly(reply: str, answer: str) -> bool:
    wanted = _words(answer)
    return _words(reply) == wanted if wanted else reply.strip() == answer


def contains(reply: str, answer: str) -> bool:
    wanted = _words(answer)
    return f" {' '.join(wanted)} " in f" {' '.join(_words(reply, whole=True))} " if wanted else answer in reply


MATCHERS: dict[str, Callable[[str, str], bool]] = {"exact": is_exactly, "contains": contains}


def _words(text: str, whole: bool = False) -> list[str]:
    """The words and numbers of a text. An article that opens it is dropped, unless `whole` is set."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("−", "-")
    found = [word for word in _WORD.findall(text) if word[1:] or not unicodedata.category(word).startswith(_IGNORED)]
    if not whole and len(found) > 1 and found[0] in _ARTICLES:
        del found[0]
    return [*map(_plain_number, found)]


def _plain_number(word: str) -> str:
    """Write 1,250.50 as 1250.5. Leading zeros stay, since they belong to a code."""
    if not (number := _NUMBER.fullmatch(word)):
        return word
    sign, integer, decimals = number.groups("")
    return f"{sign}{integer.replace(',', '') or 0}.{decimals.rstrip('0')}".removesuffix(".")
