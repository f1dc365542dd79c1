"""Questions whose options have letters."""

from collections.abc import Mapping
from string import ascii_uppercase

import regex

from regraft.evaluation.tasks.marking.labels import Labels, label_key
from regraft.evaluation.tasks.marking.replies import sentences, stated

_OPTION = regex.compile(r"(?<![^\s(])\(?([A-Za-z])[.):] +")
_LETTER = regex.compile(r"\(?([A-Za-z])[.):]?")
_LETTER_AND_TEXT = regex.compile(r"\(?([A-Za-z])[.):] +(\S.*)", regex.DOTALL)
_MARKUP = regex.compile(r"[*_`\"“”$]|\\(?:text|mathrm|textbf)")
_VERBS = "is|was|would|seems|because|since|or|and|as"
# "A" and "I" are also words, and a small letter counts only where it is marked as one.
_OPENING = regex.compile(
    rf"(?i:(?:option|choice|letter) )?[(\[{{]?(?:([A-Za-z])(?=[)\]}}:,\n]|\.(?!\w)| [-–—(]|$)"
    rf"|([B-HJ-Z]|A(?= (?:{_VERBS})\b))\b(?!['’.]))"
)
_NAMED = regex.compile(
    rf"(?<![\p{{Latin}}\d'’./-])(?:([B-HJ-Z])|(?<![.!?\n] ?|^)(A)|([AI])(?! \p{{L}})|(A)(?= (?:{_VERBS})\b)"
    r"|(?<=\(|(?i:option|choice) )([a-z]))(?![\p{Latin}\d'’+#-]|\.\w)"
)
_AS_OPTION = regex.compile(r"(?i)(?<=option \(?|choice \(?)")
_DENIED_BEFORE = regex.compile(r"(?i)(?<=(?:not|n['’]t|nor|than|out|eliminate) (?:be )?(?:option |choice )?\(?)")
_DENIED_AFTER = regex.compile(r"(?i)[).]?(?: [^.,;\n]{0,40}?)? (?:is|are) (?:not\b|wrong|incorrect|false)|\)? isn")
_ALTERNATIVE = regex.compile(
    r"[).]?(?: ?[,/&] ?| | [^.,\n]{1,40} (?=or ))(?:(?:or|and|maybe) ){0,2}"
    r"\(?([A-Z])(?![\w'’])(?<![AI](?= (?!or|and|is|are)\p{Ll}))"
)


def options_in(question: str) -> dict[str, str]:
    """The last options that a question lists from A on, by their capital letters."""
    marks: list[regex.Match] = []
    for mark in _OPTION.finditer(question):
        if mark[1] in "Aa":
            marks = [mark]
        elif marks and ord(mark[1]) == ord(marks[-1][1]) + 1:
            marks.append(mark)
    if len(marks) < 2:
        return {}
    ends = [*(mark.start() for mark in marks[1:]), len(question)]
    texts = (question[mark.end() : end].partition("\n")[0].strip(" ,;") for mark, end in zip(marks, ends, strict=True))
    return dict(zip(ascii_uppercase, texts, strict=False))


def bare_letter(answer: str) -> str | None:
    return match[1].upper() if (match := _LETTER.fullmatch(answer)) else None


def letter_and_text(answer: str) -> tuple[str, str] | None:
    """The parts of an answer such as "B. Lisbon"."""
    return (match[1].upper(), match[2]) if (match := _LETTER_AND_TEXT.fullmatch(answer)) else None


def letter_of(answer: str, options: Mapping[str, str]) -> str | None:
    """The option that an answer names by its letter, its text or both."""
    if (letter := bare_letter(answer)) in options:
        return letter
    if (parts := letter_and_text(answer)) and parts[0] in options:
        return parts[0]
    return next((letter for letter, text in options.items() if label_key(text) == label_key(answer) != ""), None)


def letter_given(reply: str, options: Mapping[str, str]) -> str | None:
    """The letter that a reply states or opens with, or else the only one that it names, or else that of its text.

    An option's text is empty if it is not known.
    """
    for part in filter(None, [stated(reply), reply]):
        part = _MARKUP.sub("", part).strip()
        named = [match for match in _NAMED.finditer(part) if match[0].upper() in options]
        affirmed = {match[0].upper() for match in named if not _is_denied(part, match)}
        opening = _OPENING.match(part)
        if opening and (letter := opening[opening.lastindex].upper()) in options:
            if _is_list(part, opening.end(), letter, options):
                return None
            if not _DENIED_AFTER.match(part, opening.end()) or affirmed <= {letter}:
                return _unless_contradicted(letter, sentences(part[opening.end() :].lstrip(").:] "))[0], options)
        if len(affirmed) > 1:
            chosen = {each[0].upper() for each in named if _is_chosen(part, each)}
            as_options = {each[0].upper() for each in named if _AS_OPTION.match(part, each.start())}
            affirmed = chosen or as_options & affirmed or affirmed
        if affirmed:
            return affirmed.pop() if len(affirmed) == 1 else None
        if key := Labels(list(options.values())).given(part):
            return next(letter for letter, text in options.items() if label_key(text) == key)
    return None


def _is_denied(text: str, letter: regex.Match) -> bool:
    return bool(_DENIED_BEFORE.match(text, letter.start()) or _DENIED_AFTER.match(text, letter.end()))


def _is_chosen(text: str, letter: regex.Match) -> bool:
    before, after = text[max(letter.start() - 30, 0) : letter.start()], text[letter.end() : letter.end() + 30]
    is_picked = regex.search(r"(?i)(?:choose|pick|select|go with|so|therefore,?|leaves) (?:option )?\(?$", before)
    return bool(is_picked or regex.match(r"\)? is (?:the )?(?:correct|right|best|answer)", after))


def _is_list(text: str, end: int, letter: str, options: Mapping[str, str]) -> bool:
    """Whether a reply goes on from its first letter to offer others, as "A or B" does, or to repeat the options."""
    other = _ALTERNATIVE.match(text, end)
    if other and other[1] != letter and other[1] in options:
        return True
    repeated = options_in(text)
    return letter == "A" and bool(repeated) and not regex.search(r"(?i)\b(?:wrong|incorrect|not)\b", text)


def _unless_contradicted(letter: str, rest: str, options: Mapping[str, str]) -> str | None:
    """A letter that is followed by another option's text is no answer."""
    key = label_key(rest)
    others = {label_key(text) for text in options.values()} - {label_key(options[letter]), ""}
    return None if key in others else letter
