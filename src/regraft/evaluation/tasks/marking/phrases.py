"""Short answers: a name, a number, a date or a few words."""

from collections.abc import Iterator, Sequence

import regex

from regraft.evaluation.tasks.marking.dates import MONTHS, with_plain_dates
from regraft.evaluation.tasks.marking.languages import has_decimal_comma, language_of
from regraft.evaluation.tasks.marking.mentions import NEGATORS, OR, Text, phrase_of, same_word
from regraft.evaluation.tasks.marking.quantities import same_quantity
from regraft.evaluation.tasks.marking.replies import sentences, stated
from regraft.evaluation.tasks.marking.words import Word, split_words

_LIST_NUMBER = regex.compile(r"(?m)^ {0,8}\d{1,2}[.)] (?=\S)")
_CITATION = regex.compile(r"(?<=[\p{L}.] ?)\[\d{1,2}\]")
_RATING = regex.compile(r"(?i)(?<=\d)(?: ?/ ?(?:5|10|100)\b)|\b[01] ?(?:to|-|–) ?(?:5|10|100)\b")
_ASKS_RATING = regex.compile(r"(?i)\b(?:rate|rating|scale|stars)\b")
_ASKS_ORDER = regex.compile(r"(?i)\b(?:order|sort|rank|sequence|respectively)")
_ASKS_NEGATIVE = regex.compile(r"(?i)\b(?:what|which|who)\b[^.?,:]*(?:\bnot|n['’]t|\blacks?|\bnever)\b[^.?]*\?\s*$")
_CONCLUDES = regex.compile(r"\W{0,3}(?:So|Therefore|Thus|Hence|Now|In total|Altogether|That leaves)\b")
_UMLAUTS = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "Ä": "Ae", "Ö": "Oe", "Ü": "Ue"})
_AND = regex.compile(r",? (?:and|&|und|et) ")
_LIST = 4  # numbers in a row that only count or guess
_BRIEF = 4  # words beside the answer, in a statement that is still only an answer


def same_words(one: str, other: str) -> bool:
    """Whether two texts differ only in case, spacing, punctuation and the separators in their numbers."""
    language = language_of(one, other)
    ours, theirs = ([word.text for word in split_words(text, language)] for text in (one, other))
    return ours == theirs if ours else one == other


def is_exactly(reply: str, answer: str) -> bool:
    """Whether the reply is the answer and no more. It may differ in an opening article and in how it writes numbers."""
    language = language_of(reply, answer)
    given, wanted = (phrase_of(text, language, quantities=True) for text in (reply, answer))
    return len(given) == len(wanted) and all(map(same_word, given, wanted)) if wanted else reply == answer


def names(reply: str, answer: str, question: str = "") -> bool:
    """Whether the reply names the answer anywhere, without denying it."""
    if not split_words(answer, ""):
        return answer in reply
    return any(text.affirmed(phrase) for text, phrase in _readings(reply, answer, question))


def gives(reply: str, answer: str, question: str) -> bool:
    """Whether the reply offers the answer as its own, and not as a step, an alternative or a rejected guess."""
    wanted = phrase_of(answer, language_of(answer, question), quantities=True)
    if not wanted:
        return answer in reply
    if len(wanted) == 1 and wanted[0].value is not None:
        reply = _results(reply, question)
    elif (statement := stated(reply)) and len(split_words(statement, "")) <= len(wanted) + _BRIEF:
        reply = statement
    if any(_offers(text, phrase, question) for text, phrase in _readings(reply, answer, question)):
        return True
    is_set = _AND.search(answer) is not None and not _ASKS_ORDER.search(question)
    return is_set and all(names(reply, item, question) for part in _AND.split(answer) for item in part.split(", "))


def _readings(reply: str, answer: str, question: str) -> Iterator[tuple[Text, list[Word]]]:
    """The reply and the answer under each convention for dates and decimals that they could follow."""
    language = language_of(reply, question, answer)
    pairs = [(reply, answer), (reply.translate(_UMLAUTS), answer.translate(_UMLAUTS))]
    if any(map(str.isdigit, answer)) or any(map(str.isdigit, reply)):
        pairs += [(with_plain_dates(reply, order), with_plain_dates(answer, order)) for order in (True, False)]
    for reply_form, answer_form in dict.fromkeys(pairs):
        phrase = phrase_of(answer_form, language, quantities=True)
        if not any(word.value is not None for word in phrase):
            yield Text(reply_form, language), phrase_of(answer_form, language)
            continue
        text = Text(reply_form, language, quantities=True)
        yield text, phrase
        if has_decimal_comma(language) and regex.fullmatch(r"-?\d+\.\d+", answer):  # as JSON writes it
            yield text, phrase_of(answer_form, "en", quantities=True)


def _results(reply: str, question: str) -> str:
    """The part of a reply whose numbers are its answer: what it states, or else all but its working."""
    if (statement := stated(reply)) and any(word.value is not None for word in Text(statement, "en", True).words):
        reply = statement
    if len(_LIST_NUMBER.findall(reply)) > 1:
        reply = _LIST_NUMBER.sub("", reply)
    if _ASKS_RATING.search(question):
        reply = _RATING.sub("", reply)
    reply = _CITATION.sub("", reply)
    steps = [sentence for sentence in sentences(reply) if any(map(str.isdigit, sentence))]
    if len(steps) > 2 and _CONCLUDES.match(steps[-1]):
        return steps[-1].rpartition("=")[2]
    working, equals, result = reply.rpartition("=")
    if not equals or not regex.search(r"\d\)? ?[-+*/×÷x−] ?\(?\p{Sc}?\d|\\times|\\frac", working):
        return reply
    opening = regex.split(r"[(,]\s|\(| because | since ", sentences(reply)[0], maxsplit=1)[0]
    return result if "=" in opening else f"{opening}\n{result}"


def _offers(text: Text, phrase: Sequence[Word], question: str) -> bool:
    is_compared = " or " in question  # "Lyon is older than Paris" does not choose Paris
    # To "What do they not have?", "They have no tentacles" is an answer.
    for place in text.find(phrase) if _ASKS_NEGATIVE.search(question[-200:]) else text.affirmed(phrase):
        is_loser = is_compared and text.text_at(place.start - 1) == "than"
        if not (is_loser or _is_hedged(text, place) or (len(phrase) == 1 and _is_aside(text, place.start))):
            return True
    if len(phrase) > 1 and phrase[0].text in NEGATORS:
        return any(map(text.denies, text.find(phrase[1:])))
    # "3" gives the answer "3 goals".
    counts = len(phrase) == 2 and phrase[0].value is not None and phrase[1].value is None
    if counts and phrase[1].written.islower() and phrase[1].text not in (*MONTHS, "am", "pm"):
        return any(text.ends_clause(place) and not _is_hedged(text, place) for place in text.affirmed(phrase[:1]))
    return False


def _is_hedged(text: Text, place: range) -> bool:
    """Whether another name or number is offered beside it, as in "Paris or Lyon" and "7 or 8"."""
    words = text.words
    for own, joiner, other in (
        (place.start, place.start - 1, place.start - 2),
        (place.stop - 1, place.stop, place.stop + 1),
    ):
        if not 0 <= other < len(words):
            continue
        ours, theirs = words[own], words[other]
        is_range = words[joiner].text == "and" and text.text_at(min(own, other) - 1) == "between"
        if words[joiner].text not in OR and not is_range:
            continue
        if ours.value is not None and theirs.value is not None:
            is_conversion = bool(ours.unit and theirs.unit and ours.unit != theirs.unit)
            if not is_conversion and not same_quantity(ours, theirs) and not (ours.unit and words[joiner].opens_clause):
                return True
        is_alternative = words[joiner].text == "or" and not words[joiner].opens_clause  # not "Mumbai, or Bombay"
        if is_alternative and ours.written.istitle() and theirs.written.istitle():
            return True
    return False


def _is_aside(text: Text, at: int) -> bool:
    """Whether a number is not what the reply counts, as in "4 out of 5", "one of the 12" and "5, 6, 7, 8"."""
    word = text.words[at]
    if word.value is None:
        return False
    nearby = text.words[max(at - _LIST + 1, 0) : at + _LIST]
    if "n" * _LIST in "".join("-" if each.value is None else "n" for each in nearby if each.text not in OR):
        return True
    if (text.text_at(at - 2), text.text_at(at - 1)) == ("out", "of") and at > 2:
        return text.words[at - 3].value is not None
    is_pronoun = (
        word.value == 1 and not word.written[0].isdigit() and not word.unit and not text.ends_clause(range(at, at + 1))
    )
    return is_pronoun and (
        text.text_at(at + 1) == "of"
        or any(other.value not in (None, 1) for other in text.words[max(at - 30, 0) : at + 30])
    )
