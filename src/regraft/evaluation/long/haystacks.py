"""The suite's eight kinds of context, and the tasks that share each.

The synthetic tasks have the parameters of RULER (Hsieh et al., 2024), in our own words. `density` multiplies the
needles of a context. A real text makes up its `questions` with some about its own, ordinary sentences.
"""

import math
import random
import re
import string
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count, islice, repeat

from regraft.data.chat import opening_tokens
from regraft.data.facts import Fact, Question, letters
from regraft.data.long_texts import KINDS, Kind, built_in_text
from regraft.evaluation.long.contexts import Context, ContextWriter
from regraft.evaluation.long.questions import KEYS_A_SET, Form, NeedleMaker, needle

_INSTRUCTION = "Read the following text and remember its details. I will ask you about it afterwards."
_FILLER = "The road is long. The day is warm. The wind is still. On we walk. Up the hill and down."
_CHAT_TURNS = 6
# A reply opens with the cue and a little more: given the cue alone, models take the quotation to be finished.
_CUE_WORDS, _SHORT_CUE_WORDS, _LEAD_WORDS, _QUOTED_WORDS = 6, 4, 3, 8
_WORDS = r"\S+(?:\s+\S+){%d}"
_QUOTE_ATTEMPTS = 50
_QUOTATION_SHARE = 0.2  # of the questions about ordinary sentences; a small model manages few
_LEAST_LETTERS = 5  # of a word that is asked for
_COMMON_WORDS = 10
_SAMPLED_WORDS = 50  # to estimate an entry's tokens
_FREQUENT_WORDS, _ZETA = 3, 2.0


def needle_questions(haystack: str, density: int) -> int:
    """Return the number of questions about what is planted in a context, if all of it fits."""
    if haystack in KINDS:
        return 5 * density + 2 * math.ceil(density / KEYS_A_SET)
    return {"numbers": 3 * density, "uuids": 3 * density, "filler": 3 * density + 1}.get(haystack, 1)


def _real_text(kind: Kind, writer: ContextWriter, maker: NeedleMaker, density: int, questions: int) -> Context:
    """Built-in text with needles. In code they are comments, and the manual is sent over several turns."""
    facts = [maker.plain_fact() for _ in range(2 * density)]
    facts += [maker.single("single_2", "number") for _ in range(density)]
    facts += [maker.single("single_3", "UUID") for _ in range(density)]
    for asked in range(density, 0, -KEYS_A_SET):
        facts += [maker.several_keys(min(asked, KEYS_A_SET)), maker.several_values()]
    if kind == "code":
        facts = [each._replace(sentences=[f"# {sentence}" for sentence in each.sentences]) for each in facts]

    skipped, seed = len(opening_tokens(writer.tokenizer)), maker.generator.getrandbits(32)
    text = built_in_text(writer.tokenizer, kind, skipped + writer.room, "test", seed)[skipped:]
    context = writer.write(_INSTRUCTION, text, facts, maker.generator, turns=_CHAT_TURNS if kind == "manual" else 1)
    stretches = [writer.tokenizer.decode(context.tokens[each.start : each.stop]) for each in context.stretches]
    spare = max(questions - len(context.queries), 0)
    quotations = writer.queries(_quotations(stretches, maker.generator))[: math.ceil(spare * _QUOTATION_SHARE)]
    words = writer.queries(islice(_next_words(stretches, maker.generator), 4 * spare))[: spare - len(quotations)]
    return replace(context, queries=context.queries + quotations + words)


def _next_words(stretches: list[str], generator: random.Random) -> Iterator[Question]:
    """Ask for a word by those before it. The rarest words come first, since they are the hardest to guess."""
    cue, lead = (_WORDS % (size - 1) for size in (_SHORT_CUE_WORDS, _LEAD_WORDS))
    passage = re.compile(rf"(?<!\S)({cue})(\s+{lead}) ([^\W\d_]{{{_LEAST_LETTERS},}})\b")
    passages = [match.groups() for stretch in stretches for match in passage.finditer(stretch)]
    whole, counts = letters("".join(stretches)), Counter(re.findall(r"\w+", " ".join(stretches).casefold()))
    generator.shuffle(passages)
    for cue, lead, word in sorted(passages, key=lambda each: counts[each[2].casefold()]):
        text, opening = f'Go on from "{cue}".', f"{cue}{lead}"
        if whole.count(letters(cue)) == 1 and word.casefold() not in opening.casefold():
            yield Question("next_word", text, (word,), opening)


def _quotations(stretches: list[str], generator: random.Random) -> Iterator[Question]:
    """Passages that are asked for by their first words. None overlaps another, and no cue stands twice in the text."""
    cue, lead, rest = (_WORDS % (size - 1) for size in (_CUE_WORDS, _LEAD_WORDS, _QUOTED_WORDS))
    passage = re.compile(rf"(?<!\S)({cue})(\s+{lead}) ({rest})(?=\s)")
    passages = [match.groups() for stretch in stretches for match in passage.finditer(stretch)]
    whole = letters("".join(stretches))
    for cue, lead, rest in generator.sample(passages, min(len(passages), _QUOTE_ATTEMPTS)):
        if whole.count(letters(cue)) == 1 and len(letters(rest)) >= 3 * _QUOTED_WORDS:
            text = f'Copy out, word for word, the passage of the text that begins "{cue}".'
            yield Question("quotation", text, (rest,), f"The whole passage reads:\n\n{cue}{lead}")


def _filler(writer: ContextWriter, maker: NeedleMaker, density: int, questions: int) -> Context:
    facts = [maker.variables(), *(maker.single("single_1", "number") for _ in range(3 * density))]
    return writer.write(_INSTRUCTION, writer.lines(repeat(_FILLER)), facts, maker.generator)


def _only_needles(
    task: str, form: Form, writer: ContextWriter, maker: NeedleMaker, density: int, questions: int
) -> Context:
    """Every line is a needle of one subject. A number's key is a word, and a UUID's is a UUID."""
    subject = maker.subject(form)
    keys = maker.words if form == "number" else (maker.value(form) for _ in count())
    needles = (needle(task, subject, key, maker.value(form)) for key in keys)
    asked = list(islice(needles, 3 * density))
    others = writer.lines(each.sentences[0] for each in needles)
    # Blank lines set a hidden needle apart from the text around it, which here would give it away.
    return writer.write(_INSTRUCTION, others, asked, maker.generator, apart=False)


def _common_words(writer: ContextWriter, maker: NeedleMaker, density: int, questions: int) -> Context:
    """Ten words stand 30 times in a list, and the others three times. In a short list it is six times and once."""
    common = tuple(islice(maker.words, _COMMON_WORDS))
    sample = list(islice(maker.words, _SAMPLED_WORDS))
    middle = writer.room // 16  # about the number of the middle entry
    entries = writer.room * len(sample) // len(writer.encode(_numbered(sample, middle)))
    often, seldom = (30, 3) if entries >= 40 * _COMMON_WORDS else (6, 1)
    if entries < (often + 1) * _COMMON_WORDS:
        return Context([], [], [])
    words = [*common * often, *[*islice(maker.words, (entries - often * len(common)) // seldom)] * seldom]
    maker.generator.shuffle(words)
    question = Question(
        "common_words", "Which ten words stand most often in the list?", common, "The ten most common words are:"
    )
    haystack = writer.encode(_numbered(words, 1))
    instruction = "Here is a list of words. Some stand in it far more often than others. Remember which."
    return writer.write(instruction, haystack, [Fact([], [question])], maker.generator)


def _numbered(words: list[str], first: int) -> str:
    return "".join(f"{number}. {word}\n" for number, word in enumerate(words, first))


def _frequent_words(writer: ContextWriter, maker: NeedleMaker, density: int, questions: int) -> Context:
    """The word of rank k has a probability in proportion to k^−2. The likeliest is "...", which does not count."""
    generator = maker.generator
    codes = ["...", *("".join(generator.choices(string.ascii_lowercase, k=6)) for _ in range(writer.room // 50 + 8))]
    odds = [rank**-_ZETA for rank in range(1, len(codes) + 1)]
    haystack = writer.lines(" ".join(generator.choices(codes, odds, k=20)) for _ in count())
    instruction = "Here is a text of coded words. Keep count of how often each stands in it, and ignore the dots."
    context = writer.write(instruction, haystack, [], generator)
    (stretch,) = context.stretches
    counts = Counter(re.findall("[a-z]{6}", writer.tokenizer.decode(context.tokens[stretch.start :])))
    ranked = counts.most_common(_FREQUENT_WORDS + 1)
    if len(ranked) <= _FREQUENT_WORDS or ranked[-1][1] == ranked[-2][1]:  # no three words are the most frequent
        return context
    question = Question(
        "frequent_words",
        "Which three coded words, other than the dots, stand most often in the text?",
        tuple(word for word, _ in ranked[:-1]),
        "Leaving out the dots, the three most frequent coded words in the text are",
    )
    return replace(context, queries=writer.queries([question]))


# A small suite takes the first few.
HAYSTACKS: dict[str, Callable[[ContextWriter, NeedleMaker, int, int], Context]] = {
    **{kind: partial(_real_text, kind) for kind in KINDS},
    "numbers": partial(_only_needles, "multikey_2", "number"),
    "filler": _filler,
    "uuids": partial(_only_needles, "multikey_3", "UUID"),
    "frequent_words": _frequent_words,
    "common_words": _common_words,
}
