"""Where a text names a phrase, and whether it denies it there."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import regex

from regraft.evaluation.tasks.marking.languages import may_join, stems
from regraft.evaluation.tasks.marking.quantities import same_quantity, with_quantities
from regraft.evaluation.tasks.marking.words import Word, split_words


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


ARTICLES = word_set("a an the")
NEGATORS = word_set(
    "not no non never neither nor nicht kein keine keinen niet geen pas nao не 不 非 没 无 ليس ليست غير لا"
)
OR = word_set("or oder ou o veya или 或 vs versus أو 또는")
# Names that are spelled like common words, and are told from those by their capitals.
_NEED_CAPITALS = word_set("a i us it who may will can am in on or no so as be he me march")
# What may stand between a negator and the phrase that it denies.
_FILLERS = ARTICLES | word_set(
    "be is it s this that i really very actually quite at all in on of as to think believe say seem appear look like "
    "considered classified entirely particularly un une ein eine es e 是 在 有 属 于"
)
_LONGEST_DENIAL = 8  # words
_DENIAL_AFTER = regex.compile(
    r"(?:is|was) (?:not (?:the (?:right |correct )?answer|correct|right|it)|wrong|incorrect)\b|degil|"
    r"(?:で は|じ ゃ|で) (?:な [いく]|あ り ま せ ん)|아[니닙닌]"
)
_SHORTEST_CODE = 7  # digits, as of a telephone number, which may be grouped in any way
_LONGEST_AFFIXES = 40  # letters


class Text:
    """A text's words. With `quantities`, a number takes in its sign, scale and unit, and may be spelled."""

    def __init__(self, text: str, language: str, quantities: bool = False) -> None:
        words = split_words(text, language)
        self.language, self.words = language, with_quantities(words, language) if quantities else words
        self._letters = "".join(word.text for word in self.words)
        self._starts = list(accumulate((len(word.text) for word in self.words), initial=0))

    def find(self, phrase: Sequence[Word]) -> list[range]:
        """The words of each place that names `phrase`, in order."""
        numbers = [word for word in phrase if word.value is not None]
        places = set(self._word_by_word(phrase)) if numbers else set()
        is_code = sum(len(word.text) for word in phrase) >= _SHORTEST_CODE
        is_code = is_code and all(word.written.isdigit() and not word.before.strip("-() \n") for word in phrase)
        if phrase and not any(word.unit for word in numbers) and (len(numbers) < len(phrase) or is_code):
            found = self._letter_by_letter(phrase)
            places.update(place for place in found if not (is_code and self._has_comma(place)))
        if len(phrase) == 1 and phrase[0].text in _NEED_CAPITALS and not phrase[0].written.islower():
            places = {place for place in places if len(place) > 1 or self._is_name(place.start, phrase[0])}
        return sorted(places, key=lambda place: place.start)

    def affirmed(self, phrase: Sequence[Word]) -> list[range]:
        return [place for place in self.find(phrase) if not self.denies(place)]

    def denies(self, place: range) -> bool:
        """Whether the phrase at `place` is denied, as in "it is not really spam" and "Lyon is wrong"."""
        after = self.clause_from(place.stop, _LONGEST_DENIAL)
        denied = _DENIAL_AFTER.match(" ".join(word.text for word in after)) is not None
        for at in range(place.start - 1, max(place.start - _LONGEST_DENIAL, 0) - 1, -1):
            word, pair = self.words[at].text, (self.text_at(at - 1), self.words[at].text)
            if self.words[at + 1].opens_clause:
                break
            is_negator = word in NEGATORS and (word, self.language) != ("no", "pt")  # where it is "in the"
            if is_negator or pair in (("rather", "than"), ("instead", "of")):
                return not denied
            if word not in _FILLERS:
                break
        return denied

    def text_at(self, at: int) -> str:
        return self.words[at].text if 0 <= at < len(self.words) else ""

    def ends_clause(self, place: range) -> bool:
        return place.stop == len(self.words) or self.words[place.stop].opens_clause

    def clause_from(self, start: int, most: int) -> list[Word]:
        words = self.words[start : start + most]
        return words[: next((at for at, word in enumerate(words) if word.opens_clause), most)]

    def _has_comma(self, place: range) -> bool:
        return any("," in self.words[at].before for at in place[1:])

    def _is_name(self, at: int, name: Word) -> bool:
        word = self.words[at]
        is_article = word.text == "a" and word.opens_sentence and not self.ends_clause(range(at, at + 1))
        return len(self.words) == 1 or (word.written == name.written and not is_article)

    def _word_by_word(self, phrase: Sequence[Word]) -> Iterator[range]:
        for start in range(len(self.words) - len(phrase) + 1):
            if all(same_word(self.words[start + at], wanted) for at, wanted in enumerate(phrase)):
                yield range(start, start + len(phrase))

    def _letter_by_letter(self, phrase: Sequence[Word]) -> Iterator[range]:
        """Spaces and hyphens do not count, so "e-mail" names "email". A word may have what its language joins to it."""
        letters = "".join(word.text for word in phrase)
        is_noun = phrase[-1].written.islower() and len(phrase[-1].text) > 2 and phrase[-1].text.isascii()
        singular = [letters[:-1]] if is_noun and len(letters) > 4 and regex.search("[^su]s$", letters[-2:]) else []
        for stem in (*stems(letters, self.language), *singular):
            start = self._letters.find(stem)
            while start >= 0:
                stop = start + len(stem)
                first, end = bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop)
                if self._starts[end] - self._starts[first] <= len(stem) + _LONGEST_AFFIXES:
                    before, after = self._letters[self._starts[first] : start], self._letters[stop : self._starts[end]]
                    is_plural = is_noun and not before and after in ("s", "es")
                    is_whole = not before and not after
                    may_inflect = end - first <= len(phrase)
                    if is_whole or (may_inflect and (is_plural or may_join(before, stem, after, self.language))):
                        yield range(first, end)
                start = self._letters.find(stem, start + 1)


def same_word(given: Word, wanted: Word) -> bool:
    return given.text == wanted.text if wanted.value is None else same_quantity(given, wanted)


def phrase_of(answer: str, language: str, quantities: bool = False) -> list[Word]:
    """The words of an answer, without an article that opens it."""
    words = Text(answer, language, quantities).words
    has_article = len(words) > 1 and words[0].text in ARTICLES and words[1].before.isspace()
    return words[1:] if has_article else words
