"""Dates, times, ordinals and ranges, rewritten in one form, so that they can be compared as words."""

from collections.abc import Iterable

import regex

_MONTHS = (
    "january jan januar janvier enero gennaio janeiro januari ocak января",
    "february feb februar février febrero febbraio fevereiro februari şubat февраля",
    "march mar märz mars marzo março maart mart марта",
    "april apr avril abril aprile nisan апреля",
    "may mai mayo maggio maio mei mayıs мая",
    "june jun juni juin junio giugno junho haziran июня",
    "july jul juli juillet julio luglio julho temmuz июля",
    "august aug août agosto augustus ağustos августа",
    "september sep sept septembre septiembre settembre setembro eylül сентября",
    "october oct oktober octobre octubre ottobre outubro ekim октября",
    "november nov novembre noviembre novembro kasım ноября",
    "december dec dezember décembre diciembre dicembre dezembro aralık декабря",
)
_NUMBER_OF = {name: number for number, names in enumerate(_MONTHS, 1) for name in names.split()}
MONTHS = [names.split()[0] for names in _MONTHS]
_ORDINALS = [
    *("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth", "eleventh"),
    *("twelfth", "thirteenth", "fourteenth", "fifteenth", "sixteenth", "seventeenth", "eighteenth", "nineteenth"),
    "twentieth",
]

_START, _END = r"(?<![0-9a-z]|\d[.,:/-])", r"(?![0-9a-z]|[.,:/]\d)"
_DAY = rf"(?P<day>[0-3]?\d(?:st|nd|rd|th|er)?|{'|'.join(_ORDINALS)})"
_NAME = rf"(?P<name>{'|'.join(sorted(_NUMBER_OF, key=len, reverse=True))})(?!\p{{L}})"
_YEAR = r"(?P<year>\d{4})"
_DATE = regex.compile(
    rf"{_START}(?:{_YEAR}[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)(?:{_END}|(?=T\d))"
    rf"|(?P<one>\d\d?)(?P<mark>[-/.])(?P<other>\d\d?)[-/.]{_YEAR}{_END}"
    rf"|(?:{_YEAR}[年년] ?)?(?P<month>\d\d?)[月월] ?(?:(?P<day>\d\d?)[日号일])?"
    rf"|{_DAY}\.?(?: of | de |[ -]){_NAME}(?:\.?(?:,? | de |-){_YEAR}{_END})?"
    rf"|{_NAME}\.? (?:the )?{_DAY}{_END}(?:,? {_YEAR}{_END})?|{_NAME}\.?,? (?:of |de )?{_YEAR}{_END})",
    regex.IGNORECASE,
)
_TIME = regex.compile(
    rf"{_START}(?P<hour>[0-2]?\d)(?:(?:[:.](?P<minute>[0-5]\d))? ?(?P<half>[ap])\.?m\b"
    rf"|:(?P<minute>[0-5]\d)(?::00)?{_END})|\b(?P<noon>noon|midnight)\b",
    regex.IGNORECASE,
)
_ORDINAL = regex.compile(rf"{_START}([1-9]|1\d|20)(?:st|nd|rd|th)\b", regex.IGNORECASE)


def with_plain_dates(text: str, day_first: bool) -> str:
    """Write "3 may 2024", "15:00", "third" and "5-10". `day_first` decides what 03/05/2024 is."""
    text = _DATE.sub(lambda match: _date(match, day_first), text)
    text = regex.sub(r"(?<=\d) to (?=\d)", "-", text)
    return _ORDINAL.sub(lambda match: _ORDINALS[int(match[1]) - 1], _TIME.sub(_time, text))


def date_orders(answers: Iterable[str]) -> set[bool]:
    """The values of `day_first` that fit all the answers such as 03/05/2024. It is empty if there is no such answer."""
    dates = [date for date in map(_DATE.fullmatch, answers) if date and date["one"] and date["mark"] != "."]
    months = {True: "other", False: "one"}
    return {order for order, month in months.items() if dates and all(int(date[month]) <= 12 for date in dates)}


def _date(match: regex.Match, day_first: bool) -> str:
    day = (match["day"] or "").lower()
    month = _NUMBER_OF.get((match["name"] or "").lower()) or int(match["month"] or 0)
    if match["one"]:
        one, other = int(match["one"]), int(match["other"])
        is_day_first = one > 12 or (other <= 12 and (day_first or match["mark"] == "."))
        day, month = (str(one), other) if is_day_first else (str(other), one)
    if not 1 <= month <= 12:
        return match[0]
    day = str(_ORDINALS.index(day) + 1) if day in _ORDINALS else regex.sub(r"^0|\D", "", day)
    return f" {' '.join(filter(None, [day, MONTHS[month - 1], match['year']]))} "


def _time(match: regex.Match) -> str:
    if match["noon"]:
        return "12:00" if match["noon"].lower() == "noon" else "0:00"
    hour = int(match["hour"])
    if match["half"]:
        hour = hour % 12 + (12 if match["half"].lower() == "p" else 0)
    return f"{hour}:{match['minute'] or '00'}"
