"""A marker for each of a task's questions, by the kind of its answer and by what the other answers show."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from string import ascii_uppercase
from typing import Any

import regex

from regraft.evaluation.tasks.marking.call_formats import BROKEN, calls_in, json_values
from regraft.evaluation.tasks.marking.calls import Call, same_calls, same_value
from regraft.evaluation.tasks.marking.dates import date_orders, with_plain_dates
from regraft.evaluation.tasks.marking.labels import Labels, as_truth, is_short, label_key, opposites, truth_given
from regraft.evaluation.tasks.marking.maths import is_maths, solves
from regraft.evaluation.tasks.marking.options import bare_letter, letter_and_text, letter_given, letter_of, options_in
from regraft.evaluation.tasks.marking.phrases import gives, is_exactly, names, same_words
from regraft.evaluation.tasks.marking.prose import covers, is_prose
from regraft.evaluation.tasks.marking.replies import after_reasoning, boxed
from regraft.evaluation.tasks.questions import Marker

MATCHES = ("auto", "exact", "contains", "choice")
UNANSWERABLE = "unanswerable"

_FEW_ANSWERS = 20
_QUESTION_CHARACTERS = 4000  # at the end of a long prompt
_ABSTAINS = regex.compile(
    r"(?i)unanswerable|not answerable|\bno (?:answer|information|mention)|not enough information|^\W{0,3}unknown\b"
    r"|(?:not|n['’]t|cannot|unable to|impossible to) (?:\w+ly )?(?:be )?"
    r"(?:say|said|state|mention|specif|provide|give|contain|answer|determine"
    r"|know|tell|find|found|in the (?:text|passage|context))"
)


@dataclass
class Reference:
    """What a right reply to one question has."""

    question: str
    answers: list[str] = field(default_factory=list)
    needs_all: bool = False  # or else any one of the answers will do
    labels: list[str] = field(default_factory=list)  # from which the answer is to be picked, if the row lists them
    is_label: bool = False  # whether its column says that the answer is a class
    has_documents: bool = False
    is_quoted: bool = False  # whether its documents have an answer, word for word
    calls: list[Call] | None = None  # an empty list wants no call
    tools: list[Any] = field(default_factory=list)


def markers(
    references: Sequence[Reference], match: str = "auto", response_template: Mapping[str, Any] | None = None
) -> list[Marker | None]:
    """Make the markers of a whole task at once, since its answers together show its labels."""
    kinds = _Kinds(references)

    def marker(reference: Reference) -> Marker | None:
        if not reference.answers and reference.calls is None:
            return None
        if match == "choice":
            return reference.answers.__contains__
        strict: dict[str, Callable[[str, str], bool]] = {"exact": _is_exactly, "contains": contains}
        judge = partial(kinds.is_right, reference) if match == "auto" else strict[match]
        return partial(_mark, reference, judge, response_template)

    return [*map(marker, references)]


def contains(reply: str, answer: str) -> bool:
    """Whether a reply names the answer, in whole words and numbers, and does not deny it."""
    truth = as_truth(answer)
    return names(reply, answer) if truth is None else truth_given(reply) == truth


def same_reply(reply: str, other: str) -> bool:
    """Whether two replies make the same calls, or are the same but for traces, case, spacing and punctuation."""
    one, two = after_reasoning(reply), after_reasoning(other)
    if not one or not two or one == two:
        return bool(one and two) or reply == other
    calls, other_calls = calls_in(one), calls_in(two)
    if (calls or other_calls) and BROKEN not in calls + other_calls:
        return same_calls(calls, other_calls)
    return same_words(one, two)


def _is_exactly(reply: str, answer: str) -> bool:
    return is_exactly(reply, answer) or as_truth(reply) is as_truth(answer) is not None


def _mark(
    reference: Reference, judge: Callable[[str, str], bool], response_template: Mapping[str, Any] | None, reply: str
) -> bool:
    if not (reply := after_reasoning(reply)):
        return False
    if reference.calls is not None or reference.tools:
        calls = calls_in(reply, reference.tools, response_template)
        if calls or not reference.answers:
            return reference.calls is not None and same_calls(calls, reference.calls, reference.tools)
    return (all if reference.needs_all else any)(judge(reply, answer) for answer in reference.answers)


class _Kinds:
    """What a task's answers show of their kind: letters, ones and zeros for yes and no, or a set of labels."""

    def __init__(self, references: Sequence[Reference]) -> None:
        answered = [each for each in references if each.answers and not each.needs_all]
        counts = Counter(answer for each in answered for answer in dict.fromkeys(each.answers))
        self._are_letters = all(bare_letter(answer) or letter_and_text(answer) for answer in counts)
        self._are_bits = counts.keys() == {"0", "1"}
        self._date_orders = date_orders(counts)
        self._labels = self._rivals = None
        if any(len(set(each.answers)) > 1 for each in answered) or not all(map(is_short, counts)):
            return
        keys = list(dict.fromkeys(map(label_key, counts)))
        are_named = any(each.is_label for each in answered)
        are_quoted = 2 * sum(each.is_quoted for each in answered) > len(answered)
        are_words = not any(is_prose(answer) or any(map(str.isdigit, answer)) for answer in counts)
        are_repeated = 2 * len(keys) <= len(answered) and are_words and not are_quoted
        if len(keys) > 1 and (are_named or are_repeated or (len(keys) <= _FEW_ANSWERS and opposites(keys))):
            self._labels = Labels(list(counts))
        elif len(keys) <= _FEW_ANSWERS and not any(each.has_documents for each in answered):
            self._rivals = Labels([answer for answer in counts if "," not in answer])

    def is_right(self, reference: Reference, reply: str, answer: str) -> bool:
        question = reference.question[-_QUESTION_CHARACTERS:]
        if reference.needs_all:
            return names(reply, answer, question)
        if reply.rstrip(".") == answer.rstrip("."):
            return True
        if len(self._date_orders) == 1 and date_orders([answer]):
            reply, answer = (with_plain_dates(text, *self._date_orders) for text in (reply, answer))
        elif reference.labels:
            return Labels([*reference.labels, answer]).given(reply, question) == label_key(answer)
        if options := self._options(question, answer):
            letter = letter_given(reply, options)
            if letter or bare_letter(answer) or letter_and_text(answer):
                return letter == letter_of(answer, options)
        if answer.lower().rstrip(".") == UNANSWERABLE:
            return _ABSTAINS.search(reply) is not None
        truth = {"0": False, "1": True}[answer] if self._are_bits else as_truth(answer)
        if truth is not None and ((given := truth_given(reply)) is not None or not self._are_bits):
            return given == truth
        if answer.startswith(("{", "[")) and (values := [*json_values(answer)]) and _is_json(answer):
            if offered := [*json_values(reply)]:
                return same_value(offered[-1], values[0])
            if isinstance(values[0], dict):
                return False
        if is_maths(answer) or (boxed(reply) and regex.fullmatch(r"-?[\d.,/]+", answer)):
            return solves(reply, answer)
        if self._labels and (picks := self._labels.picks(reply, answer, question)) is not None:
            return picks
        if self._rivals and self._rivals.outweigh(reply, answer):
            return False
        return gives(reply, answer, question) or (is_prose(answer) and covers(reply, answer, question))

    def _options(self, question: str, answer: str) -> dict[str, str]:
        """The options of which the answer names one. Where the question lists none, only their letters are known."""
        if (options := options_in(question)) and letter_of(answer, options):
            return options
        if not self._are_letters:
            return {}
        letter, text = letter_and_text(answer) or (bare_letter(answer) or "", "")
        return dict.fromkeys(ascii_uppercase[:10], "") | {letter: text}


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
