"""Numbers with their signs, scales and units, whether they are written in digits or in words."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import lru_cache

import regex
from text_to_num import text2num

from regraft.evaluation.tasks.marking.languages import SPELL_NUMBERS, UNKNOWN
from regraft.evaluation.tasks.marking.units import BEFORE_NUMBER, UNITS
from regraft.evaluation.tasks.marking.words import Unit, Word

_SCALES = {
    name: size
    for size, names in {
        12: "dozen",
        10**2: "hundred",
        10**3: "thousand tausend mille mil 千 천",
        10**4: "万 萬 만",
        10**5: "lakh lakhs",
        10**6: "million millions millionen mio mn millones milioni",
        10**7: "crore crores",
        10**8: "亿 億 억",
        10**9: "billion bn milliarde milliarden mrd milliard milliards",
        10**12: "trillion",
    }.items()
    for name in names.split()
}
_MONEY_SCALES = {"k": 10**3, "m": 10**6, "b": 10**9}
_MINUS = ("minus", "negative", "moins", "menos", "负", "マイナス", "마이너스")
_ORDINAL = ("st", "nd", "rd", "th", "er", "eme")
_JOINERS = ("and", "und", "et", "y", "e", "en")
_OTHER_NUMBERS = {"none": Fraction(0), "half": Fraction(1, 2), "dozen": Fraction(12)}
_NOT_NUMBERS = ("o", "ones", "tens", "hundreds", "thousands", "millions", "billions")
_LONGEST_SPELLING, _LONGEST_UNIT = 16, 4  # words
_HAN_DIGITS = dict(zip("零〇一二两三四五六七八九", (0, 0, 1, 2, 2, 3, 4, 5, 6, 7, 8, 9), strict=True))
_HAN_SIZES = {"十": 10, "百": 100, "千": 1000, "万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8}
_DIGIT = "[一二两三四五六七八九]"
_HAN_GROUP = f"(?=[^零])(?:{_DIGIT}?千)?(?:零?{_DIGIT}?百)?(?:零?{_DIGIT}?十)?(?:零?{_DIGIT})?"
_HAN_NUMBER = regex.compile(
    f"[〇零一二三四五六七八九]{{4}}|(?:{_HAN_GROUP}[亿億]零?)?(?:{_HAN_GROUP}[万萬]零?)?(?:{_HAN_GROUP})?"
)


def with_quantities(words: Sequence[Word], language: str) -> list[Word]:
    """Make one word of each quantity, such as "minus two and a half million dollars"."""
    merged, at = list[Word](), 0
    while at < len(words):
        first = words[at]
        value, end = (first.value, at + 1) if first.value is not None else _spelled(words, at, language)
        if value is None or _is_code(words, at):
            merged.append(first._replace(value=None))
            at += 1
            continue
        before, written = first.before, " ".join(word.written for word in words[at:end])
        unit, taken = _unit_before(merged, first)
        if taken:
            before = merged[-taken].before
            del merged[-taken:]
        if _follows_minus(merged, first):
            value, before = -value, merged.pop().before
        value, at = _scaled(words, end, value, is_money=unit is not None)
        after, at = _unit_after(words, at)
        unit = after if unit is None or (after and after.keys() <= unit.keys()) else unit
        if [word.text for word in words[at : at + 2]] == ["below", "zero"]:
            value, at = -value, at + 2
        quantity = Word(str(value), written, before, value, unit)
        back = 2 if len(merged) > 1 and merged[-1].text == "and" else 1
        if merged and (total := _added(merged[-back], quantity)):
            merged[-back:] = [total]
        else:
            merged.append(quantity)
    return merged


def same_quantity(given: Word, wanted: Word) -> bool:
    """Whether two numbers agree. One with no unit takes the other's, and a percentage is also its share."""
    if given.value is None or wanted.value is None:
        return False
    if given.unit and wanted.unit:
        shared = given.unit.keys() & wanted.unit.keys()
        return any(given.value * given.unit[each] == wanted.value * wanted.unit[each] for each in shared)
    if given.value == wanted.value or _share(given) == _share(wanted):
        return True
    return _is_rounded(given, wanted) or _is_rounded(wanted, given)


def _share(number: Word) -> Fraction:
    return (number.value or Fraction()) * (number.unit or {}).get("share", 1)


def _is_rounded(decimal: Word, fraction: Word) -> bool:
    """Whether `decimal` is `fraction` to two places or more, as 0.33 is 1/3."""
    places = regex.search(r"[.,](\d{2,})$", decimal.written)
    return bool(places and "/" in fraction.written and round(_share(fraction), len(places[1])) == decimal.value)


def _is_code(words: Sequence[Word], at: int) -> bool:
    """Whether letters that are no unit are joined to a number, as in 4B, 3D and the 1990s."""
    if at + 1 == len(words) or words[at + 1].before or not words[at].written[-1].isdigit():
        return False
    tail = words[at + 1]
    if tail.text == "s":
        return regex.fullmatch(r"\d{3}0", words[at].written) is not None
    is_known = tail.text in (*_ORDINAL, "k", "x", "am", "pm") or tail.text in UNITS or tail.text in _SCALES
    is_money = at > 0 and words[at - 1].text in BEFORE_NUMBER
    return tail.text.isascii() and tail.text.isalnum() and not (is_known or is_money or tail.written in UNITS)


def _spelled(words: Sequence[Word], at: int, language: str) -> tuple[Fraction | None, int]:
    """The number that is spelled from `at` on, if any, and where it ends."""
    if words[at].text in _HAN_DIGITS or words[at].text == "十":
        return _han_number(words, at)
    if words[at].text in _NOT_NUMBERS or words[at].text in _JOINERS:
        return None, at
    if [word.text for word in words[at : at + 3]] == ["half", "a", "dozen"]:
        return Fraction(6), at + 3
    if words[at].text in _OTHER_NUMBERS:
        return _OTHER_NUMBERS[words[at].text], at + 1
    value, end, phrase = None, at, ""
    for stop, word in enumerate(words[at : at + _LONGEST_SPELLING], at + 1):
        if phrase and word.opens_clause:
            break
        phrase = f"{phrase} {word.written.lower()}".lstrip()
        if word.text not in _JOINERS:
            if (number := _number(phrase, language)) is None:
                break
            value, end = Fraction(number), stop
    if value is not None and end + 1 < len(words) and words[end].text == "point":
        for place, word in enumerate(words[end + 1 : end + _LONGEST_SPELLING], 1):
            if (digit := _number(word.text, "en")) is None or digit > 9:
                break
            value, end = value + Fraction(digit, 10**place), end + (2 if place == 1 else 1)
    return value, end


@lru_cache(maxsize=1 << 14)
def _number(phrase: str, language: str) -> int | None:
    for each in SPELL_NUMBERS if language == UNKNOWN else {language, "en"}.intersection(SPELL_NUMBERS):
        try:
            return text2num(phrase, each)
        except ValueError:
            continue
    return None


def _han_number(words: Sequence[Word], at: int) -> tuple[Fraction, int]:
    ahead = "".join(word.before[:1] + word.text[0] for word in words[at + 1 : at + _LONGEST_SPELLING])
    numeral = _HAN_NUMBER.match(words[at].text + ahead)[0] or words[at].text
    total = group = digits = 0
    for character in numeral:
        size = _HAN_SIZES.get(character)
        if size is None:
            digits = 10 * digits + _HAN_DIGITS[character]
        elif size < 10**4:
            group, digits = group + (digits or 1) * size, 0
        else:
            total, group, digits = total + (group + digits) * size, 0, 0
    return Fraction(total + group + digits), at + len(numeral)


def _unit_before(earlier: Sequence[Word], number: Word) -> tuple[Unit | None, int]:
    """The currency that the last words name, and how many they are."""
    for count in (2, 1):
        name = "".join(word.text for word in earlier[-count:])
        if len(earlier) >= count and name in BEFORE_NUMBER and not number.opens_clause:
            return BEFORE_NUMBER[name], count
    return None, 0


def _follows_minus(earlier: Sequence[Word], number: Word) -> bool:
    """Whether the last word is a sign. After another number, "minus" subtracts."""
    is_subtraction = len(earlier) > 1 and earlier[-2].value is not None and not earlier[-1].opens_clause
    return bool(earlier) and earlier[-1].text in _MINUS and not number.opens_clause and not is_subtraction


def _scaled(words: Sequence[Word], at: int, value: Fraction, is_money: bool) -> tuple[Fraction, int]:
    """Take in what follows a number and is part of it."""
    if [word.text for word in words[at : at + 3]] == ["and", "a", "half"]:
        value, at = value + Fraction(1, 2), at + 3
    for word in words[at : at + 2]:
        scales: Mapping[str, int] = _SCALES
        if not word.before:
            scales = {**_SCALES, **dict.fromkeys(_ORDINAL, 1), **(_MONEY_SCALES if is_money else {"k": 1000})}
        is_kilo = word.text == "千" and _unit_after(words, at)[0]
        if word.text not in scales or word.opens_clause or is_kilo:
            break
        value, at = value * scales[word.text], at + 1
    return value, at


def _unit_after(words: Sequence[Word], at: int) -> tuple[Unit | None, int]:
    """The longest unit that is named from `at` on, and where it ends."""
    unit, end, name = None, at, ""
    for stop, word in enumerate(words[at : at + _LONGEST_UNIT], at + 1):
        if word.opens_clause or "'" in word.before:
            break
        name += f"per{word.text}" if name and "/" in word.before else word.text
        if found := (UNITS.get(word.written) if stop == at + 1 else None) or UNITS.get(name):
            unit, end = found, stop
    return unit, end


def _added(larger: Word, smaller: Word) -> Word | None:
    """One quantity for two such as "1 hour 30 minutes" or "1万2000"."""
    if larger.value is None or smaller.value is None or smaller.opens_clause:
        return None
    if not smaller.before and not larger.unit and larger.value % 1000 == 0 and 0 < smaller.value < larger.value:
        value = larger.value + smaller.value
        return larger._replace(text=str(value), value=value, unit=smaller.unit)
    if not (larger.unit and smaller.unit):
        return None
    for dimension in larger.unit.keys() & smaller.unit.keys():
        ratio = smaller.unit[dimension] / larger.unit[dimension]
        if ratio < 1 and 0 < smaller.value * ratio < 1:
            value = larger.value + smaller.value * ratio
            return larger._replace(text=str(value), value=value)
    return None
