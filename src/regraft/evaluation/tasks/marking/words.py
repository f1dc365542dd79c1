"""A text as words and numbers, whatever its case, accents, punctuation and separators."""

import unicodedata
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

import regex

from regraft.evaluation.tasks.marking.languages import has_decimal_comma

Unit = Mapping[str, Fraction]
"""A unit's size in each dimension that it could measure. "Pounds" are a mass or money."""

# These scripts are written without spaces, so each character stands for a word.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_LETTER = rf"[[\p{{L}}\p{{M}}]--[{UNSPACED}\p{{Katakana}}ー\p{{Hangul}}]]"
_ALNUM = rf"[{_LETTER}0-9]"
_SIGN = rf"(?<![{_ALNUM})\]%.-])-"
_DIGITS = (
    r"[1-9]\d{0,2}(?:[ ']\d{3}){1,9}(?![\d/:])(?:[.,]\d+)?|\d{1,3} \d{1,2}/\d{1,2}(?![\d/])|"
    rf"(?:(?<![{_ALNUM}{UNSPACED}.)\]])\.)?\d+(?:[.,:/]\d+)*"
)
_POWER = r"(?:[eE]| ?[×x*] ?10\^)(?P<power>[-+]?\d{1,2})(?![0-9a-zA-Z])"
_WORD = regex.compile(
    rf"(?P<sign>{_SIGN})?(?P<digits>{_DIGITS})(?:{_POWER})?(?P<tail>{_ALNUM}*)"
    rf"|(?:[A-FO]|AB)[+-](?![{_ALNUM}+-])|{_LETTER}{_ALNUM}*(?:(?<=\d)\.\d+)*(?:\+\+|#)?"  # A+, v1.2, C++ and C#
    rf"|[\p{{Katakana}}ー]+|\p{{Hangul}}+|[[{UNSPACED}]--\p{{P}}]\p{{M}}*|[[\p{{Sm}}\p{{Sc}}\p{{So}}%‰&]--[|~]]",
    regex.V1,
)
_SPELLINGS = [
    (regex.compile(pattern, regex.V1), replacement)
    for pattern, replacement in (
        (r"[\p{Cf}\ufe0f\u0640]", ""),
        (r"(?<=\d)[’ʼ](?=\d)", "'"),
        (r"(?i)n['’]t\b|(?<=\bcan)not\b", " not"),
        (r"\\(?:text|textbf|mathrm|mathbf|boxed|left|right)\b|\\(?=[$%()\[\]])|\\[,;!]", ""),
        (r"\{,\}|٬", ","),
        (r"(?<=\d[천만억])(?=\p{Hangul})", " "),
        ("零下", "负"),
        ("٫", "."),
        ("٪", "%"),
        ("⁄", "/"),
        (r"(?<![\w)] )− (?=\d)|[−‐‑‒–](?! )", "-"),
        (rf"(?:{_SIGN})((?:[A-Z]{{0,2}}\p{{Sc}}|USD|EUR|GBP|CHF) ?)(?=\.?\d)", r"\1 -"),
        (r"^\((\p{Sc})([\d.,]+)\)\.?$", r"\1-\2"),  # as accounts write a loss
        (r"(?<=[(\[]-?\d{1,9}),(?=-?\d{1,2}[)\]])", ", "),  # a pair, not a decimal comma
    )
]
_ACCENTS = regex.compile(r"(?<=[\p{Latin}\p{Greek}\p{Arabic}\p{Hebrew}])\p{Mn}+")
_VARIANTS = str.maketrans("ıёةىøłđ", "iеهيold")
_POINT = (r"([1-9]\d{0,2}(?:,\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3}|[1-9]\d*|0?)(?:\.(\d+))?", ",")
_COMMA = (r"([1-9]\d{0,2}(?:\.\d{3})+|[1-9]\d*|0)(?:,(\d+))?", ".")
_FRACTION = regex.compile(r"(?:(\d+) )?(0|[1-9]\d*)/([1-9]\d*)")
_LONGEST_NUMBER = 40  # characters; more digits than that are a code
_CLAUSE = regex.compile(r"[,;:()\[\]{}.!?…—–。、，،؟\n]|\s-")
_SENTENCE = regex.compile(r"[.!?][*\"')]{0,3}\s|[。؟\n]")


class Word(NamedTuple):
    text: str  # folded
    written: str
    before: str  # the space and punctuation since the last word
    value: Fraction | None = None
    unit: Unit | None = None

    @property
    def opens_clause(self) -> bool:
        return _CLAUSE.search(self.before) is not None

    @property
    def opens_sentence(self) -> bool:
        return _SENTENCE.search(self.before) is not None


def split_words(text: str, language: str) -> list[Word]:
    """The words of a text. A number is one word, so that 17, 7.5, -7 and 7:30 do not contain 7."""
    text, words, end = _normal(text), list[Word](), 0
    for match in _WORD.finditer(text):
        before, end = text[end : match.start()] if words else "\n", match.end()
        if match["digits"]:
            words += _numbers(match, before, language)
        else:
            words.append(Word("and" if match[0] == "&" else folded(match[0]), match[0], before))
    return words


def folded(word: str) -> str:
    """A word in lower case, without the accents and vowel signs that writers often leave out."""
    if word.isascii():
        return word.lower()
    bare = _ACCENTS.sub("", unicodedata.normalize("NFD", word.casefold()))
    return unicodedata.normalize("NFC", bare).translate(_VARIANTS)


def _normal(text: str) -> str:
    # NFKC alone would turn 6½ into 61/2, and 10² into 102.
    text = regex.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)
    text = regex.sub(r"(?<=\d)(?=[⁰¹²³⁴-⁹⁻])", "^", text)
    text = regex.sub(r"(?V1)[\d--0-9]", lambda digit: str(unicodedata.digit(digit[0], 0)), text)
    text = unicodedata.normalize("NFKC", text.strip())
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text


def _numbers(match: regex.Match, before: str, language: str) -> Iterator[Word]:
    """A number and the letters that follow it. Digits that are no number stay a word, as in 007 and 1.2.3."""
    sign, digits, tail = match["sign"] or "", match["digits"], match["tail"]
    written = match[0].removesuffix(tail)
    value = _value(digits, language)
    if value is None and "," in digits:  # a list with no spaces
        for at, item in enumerate(digits.split(",")):
            item_value, item_sign = _value(item, language), "" if at else sign
            signed = -item_value if item_value and item_sign else item_value
            yield Word(item_sign + item, item_sign + item, "," if at else before, signed)
    elif value is None:
        yield Word(folded(written), written, before)
    else:
        value *= Fraction(10) ** int(match["power"] or 0) * (-1 if sign else 1)
        yield Word(str(value), written, before, value)
    if tail:
        yield Word(folded(tail), tail, "")


def _value(digits: str, language: str) -> Fraction | None:
    """The language decides only what could be read in two ways, as 1,234 and 1.234 can."""
    if len(digits) > _LONGEST_NUMBER:
        return None
    if fraction := _FRACTION.fullmatch(digits):
        return int(fraction[1] or 0) + Fraction(int(fraction[2]), int(fraction[3]))
    digits = digits.replace(" ", "").replace("'", "")
    for pattern, separator in (_COMMA, _POINT) if has_decimal_comma(language) else (_POINT, _COMMA):
        if parts := regex.fullmatch(pattern, digits):
            return Fraction(f"{parts[1].replace(separator, '') or 0}.{parts[2] or 0}")
    return None
