"""The suite's tasks and their wording: RULER's needles and variables, and facts in plain language."""

import functools
import random
import re
import string
import uuid
from collections.abc import Iterator
from importlib.resources import files
from itertools import count, product
from typing import Any, Literal

import yaml

from regraft.data.facts import Fact, Question

# By name in the results. The first eleven are RULER's.
TASKS = {
    "single_1": "A number in filler",
    "single_2": "A number in real text",
    "single_3": "A UUID in real text",
    "multikey_1": "One of four keys",
    "multikey_2": "A number among numbers",
    "multikey_3": "A UUID among UUIDs",
    "multivalue": "Four values of one key",
    "multiquery": "Four keys at once",
    "variable_tracking": "Variable tracking",
    "common_words": "Common words",
    "frequent_words": "Frequent words",
    "next_word": "The next word of a sentence",
    "quotation": "Quotation",
    "facts": "Plain facts",
}

Form = Literal["number", "UUID"]

KEYS_A_SET = 4
_HOPS = 4


class NeedleMaker:
    """Makes the facts of one context. No key recurs, and each fact has a subject of its own, such as "ticket number".

    So facts can share a haystack, and a single needle is still the only sentence of its kind.
    """

    def __init__(self, generator: random.Random) -> None:
        self.generator = generator
        self.words = _word_pairs(generator)
        self._subjects, self._facts = (self._shuffled(_words()[name]) for name in ("subjects", "facts"))

    def subject(self, form: Form) -> str:
        return f"{next(self._subjects)} {form}"

    def value(self, form: Form) -> str:
        if form == "UUID":
            return str(uuid.UUID(int=self.generator.getrandbits(128), version=4))
        return str(self.generator.randrange(1_000_000, 10_000_000))

    def single(self, task: str, form: Form) -> Fact:
        return needle(task, self.subject(form), next(self.words), self.value(form))

    def several_keys(self, asked: int) -> Fact:
        """Four keys of one subject. `asked` of them get a question each, and one more asks for all four."""
        subject, pairs = self.subject("number"), {next(self.words): self.value("number") for _ in range(KEYS_A_SET)}
        singles = [needle("multikey_1", subject, *pair) for pair in pairs.items()]
        *first, last = self._shuffled(list(pairs))
        about = f"{subject}s for {', '.join(first)} and {last}"
        together = Question("multiquery", f"What are the {about}?", tuple(pairs.values()), f"The {about} are")
        alone = [one.questions[0] for one in self.generator.sample(singles, asked)]
        return Fact([one.sentences[0] for one in singles], [*alone, together])

    def several_values(self) -> Fact:
        about = f"{self.subject('number')}s for {next(self.words)}"
        values = tuple(self.value("number") for _ in range(KEYS_A_SET))
        question = Question("multivalue", f"What are all the {about}?", values, f"The four {about} are")
        return Fact([f"One of the {about} is {value}." for value in values], [question])

    def variables(self) -> Fact:
        """A chain of assignments, each of which copies the one before."""
        names = tuple("".join(self.generator.choices(string.ascii_uppercase, k=5)) for _ in range(_HOPS + 1))
        value = self.generator.randrange(10_000, 100_000)
        sources = [value, *(f"VAR {name}" for name in names[:-1])]
        question = Question(
            "variable_tracking",
            f"Which variables have the value {value}, directly or through another variable?",
            names,
            f"Following the chain of assignments, the {len(names)} variables that have the value {value} are: VAR",
        )
        return Fact([f"VAR {name} = {source}" for name, source in zip(names, sources, strict=True)], [question])

    def plain_fact(self) -> Fact:
        statement, question = next(self._facts)
        (slot,) = re.findall(r"\{(\w+)\}", statement)
        answer = self.generator.choice(_words()["slots"][slot])
        return Fact([statement.format_map({slot: answer})], [Question("facts", question, (answer,))])

    def _shuffled(self, options: list[Any]) -> Iterator[Any]:
        return iter(self.generator.sample(options, len(options)))


def needle(task: str, subject: str, key: str, value: str) -> Fact:
    opening = f"The {subject} for {key} is"
    return Fact([f"{opening} {value}."], [Question(task, f"What is the {subject} for {key}?", (value,), opening)])


def _word_pairs(generator: random.Random) -> Iterator[str]:
    """An endless supply of different keys. Once the pairs of words run out, they are numbered."""
    pairs = list(product(_words()["adjectives"], _words()["nouns"]))
    for lap in count():
        generator.shuffle(pairs)
        yield from (f"{adjective}{lap or ''}-{noun}" for adjective, noun in pairs)


@functools.cache
def _words() -> dict[str, Any]:
    return yaml.safe_load(files(__package__).joinpath("words.yaml").read_text(encoding="utf-8"))
