"""Which one of a task's labels a reply gives, and whether it says yes or no."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import regex

from regraft.evaluation.tasks.marking.languages import language_of
from regraft.evaluation.tasks.marking.mentions import ARTICLES, NEGATORS, OR, Text, phrase_of, word_set
from regraft.evaluation.tasks.marking.replies import stated
from regraft.evaluation.tasks.marking.words import split_words

_OPPOSING = (*sorted(NEGATORS), "un", "in", "im", "ir", "il", "dis")
_JOINERS = OR | ARTICLES | word_set("and und et")
_INTRODUCERS = word_set("is s are as be say choose pick select therefore so overall ist est es")
_LAST_SENTENCE = 100  # characters
_DOUBTS = word_set("could might may maybe perhaps possibly either if")

_YES = "yes|yeah|yep|true|correct|ja|oui|sí|sì|sim|evet|да|wahr|richtig|vrai|verdadero|نعم"
_YES += "|はい|是的?|对的?|正确|네|예|ใช่(?:ครับ|ค่ะ)?"
_NO = "no|nope|false|incorrect|nein|nee|non|não|hayır|нет|falsch|faux|falso|لا"
_NO += "|いいえ|不是的?|否|不对|错误|不|아니[요오]|ไม่ใช่(?:ครับ|ค่ะ)?"
_AGREES = "absolutely|certainly|definitely|of course|indeed|sure|y"
_DISAGREES = f"(?:{_AGREES}) not|n|not at all|not really|(?:it|they) (?:is|are|does|do) not"
_TRUTH = regex.compile(rf"(?i)(?P<yes>{_YES})|{_NO}")
_TRUTH_IN_TEXT = regex.compile(
    rf"(?i)(?<![\p{{L}}\d])(?:(?P<denied>not (?:\w+ly )?)?(?:(?P<yes>yes|true)|false|untrue)\b"
    rf"|(?<=\b(?:is|s|are) )(?P<denied>not )?(?:(?P<yes>correct)|incorrect)\b"
    rf"|(?<![^\n.!?:,。] ?|\w\W)(?:{_DISAGREES}|(?P<yes>{_AGREES}))(?=[.!]|$)"
    rf"|(?:(?P<yes>{_YES})|{_NO})(?=[*_\"'”`]{{0,3}}"
    rf"(?: ?[\n.,;:!()}}—–。，、،]| -|$| (?:or|and|because|it|i|he|she|we|you|they|there|the|this|that)\b|/)))"
)
_BETWEEN_HEDGES = regex.compile(r"(?i)\W{0,5}(?:or|and|nor|/|oder|ou|o|(?:or )?maybe)\W{0,5}")


class _Mention(NamedTuple):
    place: range
    label: str


def as_truth(answer: str) -> bool | None:
    """What an answer says, if it is only a yes or a no."""
    match = _TRUTH.fullmatch(answer.strip(" .!。"))
    return match and bool(match["yes"])


def truth_given(reply: str) -> bool | None:
    """The yes or no that a reply states, or else the one that it opens with, or else the only one that it has."""
    for part in filter(None, [stated(reply), reply]):
        part = regex.sub("n['’]t", " not", part)
        found = list(_TRUTH_IN_TEXT.finditer(part))
        truths = [bool(match["yes"]) != bool(match["denied"]) for match in found]
        listed = set[int]()
        for at in range(1, len(found)):
            if truths[at - 1] != truths[at] and _BETWEEN_HEDGES.fullmatch(part, found[at - 1].end(), found[at].start()):
                listed.update((at - 1, at))
        if found and 0 not in listed and not any(map(str.isalnum, part[: found[0].start()])):
            return truths[0]
        if len(left := {truth for at, truth in enumerate(truths) if at not in listed}) == 1:
            return left.pop()
    return None


class Labels:
    """The answers from which a reply is to pick one."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._phrases = {label_key(label): phrase_of(label, "en") for label in labels if label_key(label)}
        self._opposites = opposites(list(self._phrases))
        if len(self._phrases) == 2:
            one, other = self._phrases
            self._opposites = {one: other, other: one}

    def given(self, reply: str, question: str = "") -> str | None:
        """The key of the label that the reply picks, or None if it picks none or several."""
        text, mentions = self._read(reply, question)
        return _picked(text, _unlisted(text, mentions))

    def picks(self, reply: str, label: str, question: str) -> bool | None:
        """Whether the reply picks `label`, or None if it names no label.

        To "Where does Ann live?", "Ann lives in Oslo" does not pick Ann, even if that is another question's answer.
        """
        text, mentions = self._read(reply, question)
        if not mentions:
            return None
        key, asked = label_key(label), Text(question[-_LAST_SENTENCE:], text.language)
        echoed = {each.label for each in self._mentions(asked)}
        offered = [each for each in _unlisted(text, mentions) if key in echoed or each.label not in echoed]
        return _picked(text, offered) == key

    def _read(self, reply: str, question: str) -> tuple[Text, list[_Mention]]:
        """What the reply states, if that has a label, or else all of it."""
        language = language_of(reply, question)
        text = Text(stated(reply) or "", language)
        if not self._mentions(text):
            text = Text(reply, language)
        return text, self._mentions(text)

    def outweigh(self, reply: str, label: str) -> bool:
        """Whether the reply names `label` only as a part of a longer label, or in a list of labels."""
        text = Text(reply, language_of(reply))
        is_named = bool(text.affirmed(self._phrases.get(label_key(label), [])))
        return is_named and all(each.label != label_key(label) for each in _unlisted(text, self._mentions(text), OR))

    def _mentions(self, text: Text) -> list[_Mention]:
        """Where labels overlap, the longest counts. A label that is denied stands for its opposite."""
        found = [_Mention(place, key) for key, phrase in self._phrases.items() for place in text.find(phrase)]
        for key, opposite in self._opposites.items():
            words = {prefix + key for prefix in _OPPOSING} - self._phrases.keys()
            found += [_Mention(range(at, at + 1), opposite) for at, word in enumerate(text.words) if word.text in words]
        taken, mentions = set[int](), []
        for place, key in sorted(found, key=lambda each: (-len(each.place), -len(each.label))):
            # "no" is a label only where it denies nothing, and "No, spam" is not "no spam".
            is_negator = text.text_at(place.start) in NEGATORS
            if is_negator and text.ends_clause(place[:1]) != (len(place) == 1):
                continue
            if taken.isdisjoint(place):
                taken.update(place)
                if label := self._opposites.get(key) if text.denies(place) else key:
                    mentions.append(_Mention(place, label))
        return sorted(mentions, key=lambda each: each.place.start)


def label_key(label: str) -> str:
    """What is the same in all spellings of a label, such as "card_arrival" and "Card arrival"."""
    return "".join(word.text for word in phrase_of(label, "en"))


def opposites(keys: Sequence[str]) -> Mapping[str, str]:
    """The labels that deny each other by their form, as "safe" and "unsafe" do, in both directions."""
    known = set(keys)
    pairs = [(key, prefix + key) for key in keys for prefix in _OPPOSING if prefix + key in known and len(key) > 1]
    return {one: other for pair in pairs for one, other in (pair, pair[::-1])}


def is_short(label: str) -> bool:
    words = split_words(label, "en")
    return 0 < len(words) <= 10 and any(word.value is None and word.text.isalpha() for word in words)


def _unlisted(text: Text, mentions: Sequence[_Mention], needed: frozenset[str] | None = None) -> list[_Mention]:
    """Leave out each run of different labels, as in "positive, negative or neutral".

    With `needed`, only a run that has one of those words is a list.
    """
    runs: list[list[_Mention]] = []
    for mention in mentions:
        between = text.words[runs[-1][-1].place.stop : mention.place.start] if runs else []
        is_joined = len(between) <= 2 and all(word.text in _JOINERS or word.value is not None for word in between)
        is_new_sentence = any("." in word.before for word in [*between, text.words[mention.place.start]][:1])
        if runs and is_joined and not is_new_sentence:
            runs[-1].append(mention)
        else:
            runs.append([mention])

    def is_list(run: list[_Mention]) -> bool:
        words = text.words[run[0].place.start : run[-1].place.stop]
        return len({each.label for each in run}) > 1 and (needed is None or any(word.text in needed for word in words))

    return [mention for run in runs if not is_list(run) for mention in run]


def _picked(text: Text, mentions: Sequence[_Mention]) -> str | None:
    """The label of the first sentence that has any. Of several there, it is the one that the sentence asserts."""
    if len({each.label for each in mentions}) <= 1:
        return mentions[0].label if mentions else None
    alone = [each for each in mentions if text.words[each.place.start].opens_sentence and text.ends_clause(each.place)]
    if len({each.label for each in alone}) > 1:
        return None
    if alone:
        return alone[0].label
    if any(word.text in _DOUBTS for word in text.words[: mentions[0].place.start]):
        return None
    sentence_of, count = [], 0
    for word in text.words:
        sentence_of.append(count := count + word.opens_sentence)
    by_sentence = [list(group) for _, group in groupby(mentions, lambda each: sentence_of[each.place.start])]
    asserted = [each for each in mentions if _is_asserted(text, each.place)]
    for candidates in (asserted, [each for each in asserted if each in by_sentence[0][:8]], by_sentence[0]):
        if len({each.label for each in candidates}) == 1:
            return candidates[0].label
    return None


def _is_asserted(text: Text, place: range) -> bool:
    """Whether a label is what its clause comes to, as in "the review is negative", and not "negative remarks"."""
    earlier = {text.text_at(place.start - 1), text.text_at(place.start - 2)}
    is_introduced = not place.start or ":" in text.words[place.start].before or not earlier.isdisjoint(_INTRODUCERS)
    return is_introduced and (text.ends_clause(place) or text.text_at(place.stop) in ("because", "since", "overall"))
