"""References that are sentences or longer, which no reply repeats word for word.

A reply is right if it has the reference's key words: those that are not function words and not in the question.
Names and numbers are its facts. This ignores word order, so it cannot tell "A beat B" from "B beat A".
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import regex

from regraft.evaluation.tasks.marking.dates import with_plain_dates
from regraft.evaluation.tasks.marking.labels import as_truth, truth_given
from regraft.evaluation.tasks.marking.languages import language_of
from regraft.evaluation.tasks.marking.mentions import NEGATORS, Text, word_set
from regraft.evaluation.tasks.marking.quantities import same_quantity
from regraft.evaluation.tasks.marking.words import UNSPACED, Word

_FUNCTION_WORDS = NEGATORS | word_set(
    "a an the of in on at to for from by with as and or but if then than so that this these those it its is are was "
    "were be been being has have had do does did will wo would can ca could may might must should i you your we our "
    "they their them he she his her s there which who what when where how also about into such yes please "
    "der die das den dem des ein eine und ist sind im zu von mit fur auf le la les de du un une et est en el los las "
    "y es del que il di e o os da"
)
_UNSPACED = regex.compile(f"[{UNSPACED}]")
_SENTENCE_END = regex.compile(r"[.!。]\W{0,3}$|\b(?:is|are|was|were)\b")
_STEM = 5  # letters
_SENTENCE, _PAGE = 30, 100  # words
_REACH_OF_DENIAL = 3  # words
_FEW_WORDS = 2  # beside its facts, so few key words only frame them, as "located" does


class _Key(NamedTuple):
    stem: str
    is_fact: bool
    is_denied: bool
    number: Word | None = None


def is_prose(answer: str) -> bool:
    words = Text(answer, "en").words
    return sum(0.5 if _UNSPACED.match(word.text) else 1 for word in words) >= 5


def covers(reply: str, reference: str, question: str) -> bool:
    language = language_of(reference, question)
    given, wanted, asked = (
        Text(with_plain_dates(each, True), language, True).words for each in (reply, reference, question)
    )
    truth = as_truth(wanted[0].written) if wanted[1:] and wanted[1].opens_clause else None
    if truth is not None and (said := truth_given(reply)) is not None and (said != truth or len(given) == 1):
        return said == truth

    keys, offered, known = _keys(wanted), _keys(given), {key.stem for key in _keys(asked)}
    stems = {key.stem for key in offered if not key.number}
    numbers_offered = {(key.stem, str(key.number.unit)): key.number for key in offered if key.number}.values()
    stems |= {
        key.stem for key in keys if key.number and any(same_quantity(each, key.number) for each in numbers_offered)
    }
    new = [key for key in keys if key.stem not in known] or keys
    facts, others = ({key.stem for key in new if key.is_fact == is_fact} for is_fact in (True, False))
    if len(wanted) > _SENTENCE:
        is_dump = len(given) > 4 * len(wanted) + _PAGE  # a copy of the documents would have every key word
        least = 1 / 2 if len(wanted) <= _PAGE else 1 / 3
        return not is_dump and _share(facts, stems) >= least and _share(facts | others, stems) >= least
    if not keys or _contradicts(offered, keys):
        return False
    if not _SENTENCE_END.search(reference):  # a phrase has no words that only frame its facts
        return facts <= stems and _share(facts | others, stems) > 2 / 3
    if not facts:
        return _share(others, stems) >= 0.6
    numbers = {stem for stem in facts if not stem[-1].isalpha()}
    # A reply may leave out a name or number that only adds detail, but may not put another in its place.
    has_others = any(key.is_fact and key.stem not in known and key.stem not in facts | others for key in offered)
    has_facts = facts <= stems or (_share(facts, stems) >= 2 / 3 and numbers <= stems and not has_others)
    return has_facts and (len(others) <= _FEW_WORDS or _share(others, stems) >= 1 / 3)


def _keys(words: Sequence[Word]) -> list[_Key]:
    """Where a script has no spaces, each two neighbouring characters are a key."""
    keys, denied_until = [], -1
    for at, (word, following) in enumerate(pairwise([*words, Word("", "", "\n")])):
        if word.opens_clause:
            denied_until = -1
        if word.text in NEGATORS:
            denied_until = at + _REACH_OF_DENIAL
        if word.value is not None:
            keys.append(_Key(word.text, True, at <= denied_until, word))
        elif _UNSPACED.match(word.text):
            if not following.before and _UNSPACED.match(following.text):
                keys.append(_Key(word.text + following.text, False, at <= denied_until))
        elif word.text not in _FUNCTION_WORDS:
            is_code = any(map(str.isdigit, word.text))
            is_name = word.written[0].isupper() and (
                not word.opens_sentence or following.text in ("is", "was") or following.written.istitle()
            )
            stem = word.text if is_code else regex.sub("(?<=...)(?:ing|ed|es|e|s)$", "", word.text[:20])[:_STEM]
            keys.append(_Key(stem, is_code or is_name, at <= denied_until))
    return keys


def _contradicts(offered: Sequence[_Key], wanted: Sequence[_Key]) -> bool:
    """Whether only one of the two texts denies anything, and it denies a word that they share."""
    for one, other in ((offered, wanted), (wanted, offered)):
        denied = {key.stem for key in one if key.is_denied} - {key.stem for key in one if not key.is_denied}
        if not any(key.is_denied for key in other) and any(key.stem in denied for key in other):
            return True
    return False


def _share(wanted: set[str], found: set[str]) -> float:
    return len(wanted & found) / len(wanted) if wanted else 1
