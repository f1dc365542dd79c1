"""What the contexts of task texts are made of: entries, each written without knowing whether it will be asked about."""

import functools
import json
import random
import re
from collections.abc import Iterator, Sequence
from itertools import count, islice, product
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from regraft.data.calibration import arbitrary_words, varied_facts
from regraft.data.documents import Document, after_trace, is_learnt
from regraft.data.facts import Question, anywhere, plant
from regraft.data.long_texts import TextSplit, built_in_documents
from regraft.data.seeds.templates import fill, sections
from regraft.data.tool_use import spelled_out

_TOKENS_A_FACT, _MOST_FACTS = 320, 16
_TOKENS_A_LABEL, _MOST_LABELS = 100, 60
_HELD_OUT_EVERY = 4  # lines of a list of subjects
_CUE_WORDS = 8  # on each side of a span, and before a quotation's answer
_OWN_TURN = 300  # the most characters of a user's own question or reply
# A sentence or a paragraph. Where neither ends soon, as in code, some lines or characters.
_SENTENCE = re.compile(
    r""".{1,400}?(?:(?<!\bMr)(?<!\bMrs)(?<!\b[DS][rt])[.?!]["”]?\s+(?=["“A-Z])|\n\n+|\Z)"""
    r"|.{1,200}\n|.{1,200}\s|.{1,200}",
    re.S,
)
_SPANS = {
    "number": re.compile(r"(?<= )\d[\d,.]*\d(?=\W*(?: |$))"),
    "name": re.compile(r"(?<=[a-z,] )(?:(?:Mrs?|Dr|St)\. )?[A-Z][a-z]{2,}(?: [A-Z][a-z]{2,})*(?=[ ,.;?!])"),
    "thing": re.compile(r"(?<= )(?:the|an?|his|her|their) ((?:[a-z]{4,} )?[a-z]{4,})(?=[,.;]| (?:of|in|on|with) )"),
}


class Entry(NamedTuple):
    text: str
    questions: Sequence[Question] = ()
    tool: dict[str, Any] | None = None
    """A schema, which the template writes in place of `text`."""
    call: dict[str, Any] | None = None
    """The name and arguments of the call that is the reply."""


def passages(split: TextSplit, generator: random.Random) -> Iterator[Entry]:
    """Real paragraphs, while they last, mixed with entries on invented subjects. All have titles."""
    real = generator.sample(_paragraphs(split), len(_paragraphs(split)))
    heading = generator.choice(sections("questions")["headings"])
    for number in count(1):
        if real and generator.random() < 0.5:
            title, paragraph = real.pop()
            first, *rest = sentences(paragraph, generator)
        else:
            title, (first, *rest) = _invented_passage(generator)
        yield first._replace(text=heading.format(number=number, title=title) + first.text)
        yield from rest


def sentences(text: str, generator: random.Random) -> Iterator[Entry]:
    return (Entry(sentence, _about_a_span(sentence, generator)) for sentence in _SENTENCE.findall(text))


def document(tokenizer: PreTrainedTokenizerBase, tokens: list[int], generator: random.Random) -> list[Entry]:
    """A long text's sentences, to be asked about or quoted, with facts planted between them."""
    entries = [
        entry._replace(questions=[*entry.questions, *_quotation(entry.text, generator)])
        for entry in sentences(tokenizer.decode(tokens, skip_special_tokens=True), generator)
    ]
    # The planter places the entries' numbers, so that it cuts no sentence.
    haystack, numbered = list(range(len(entries))), []
    facts = (fact for fact in varied_facts(tokenizer, tokens, generator) if fact.sentences)
    for fact in islice(facts, min(len(tokens) // _TOKENS_A_FACT, len(haystack) // 2, _MOST_FACTS)):
        numbered.append([[len(entries) + at] for at in range(len(fact.sentences))])
        entries += [Entry(f"\n{sentence}\n") for sentence in fact.sentences]
        entries[-1] = entries[-1]._replace(questions=fact.questions)
    order, _ = plant(haystack, anywhere(numbered, len(haystack), generator), [])
    return [entries[number] for number in order]


def own_chats(chats: Sequence[Document], split: TextSplit, generator: random.Random) -> Iterator[Entry]:
    """Each chat up to its last reply, which the end of its prompt then asks for. Passages follow if chats run out."""
    for chat in generator.sample(chats, len(chats)):
        last = max(at for at, message in enumerate(chat.messages) if is_learnt(message))
        *earlier, reply = spelled_out(chat.messages[: last + 1], chat.tools)
        transcript = "".join(f"\n{each['role'].capitalize()}: {after_trace(each['content'])}" for each in earlier)
        yield from sentences(f"\n{transcript}", generator)
        answer = after_trace(reply["content"])
        if earlier and answer:
            asked = _whole_sentences(_SENTENCE.findall(earlier[-1]["content"])[::-1])[::-1]
            answer = "".join(_whole_sentences(_SENTENCE.findall(answer))).strip()
            call = next((each["function"] for each in chat.messages[last].get("tool_calls", ())), None)
            yield Entry("\n", [Question("reply", "".join(asked), (call["name"] if call else answer,))], call=call)
    yield from passages(split, generator)


def tools(split: TextSplit, generator: random.Random) -> Iterator[Entry]:
    """Schemas, each with a request for it. Once every action on every object is taken, providers offer them again."""
    objects = [(domain, each) for domain, *names in _subjects("tools", "objects", split) for each in names]
    pairs = list(product(objects, _fields("tools", "actions")))
    for lap in count():
        provider = arbitrary_words(generator)["invented"] if lap else ""
        for (domain, target), (verbs, description, request) in generator.sample(pairs, len(pairs)):
            name = "_".join([*provider.split(), _one_of(verbs, generator), *target.split()])
            parameters, arguments, phrases = _parameters(generator)
            given = {"object": target, "domain": f"{provider} {domain}".strip()}
            function = {"name": name, "description": fill(description, generator, given), "parameters": parameters}
            asked = f"{fill(request, generator, given)} {', '.join(phrases)}."
            if provider:
                asked += f" Use {provider}."
            question = Question("call", asked, (name, *map(str, arguments.values())))
            tool, call = {"type": "function", "function": function}, {"name": name, "arguments": arguments}
            yield Entry(json.dumps(tool), [question], tool, call)


def examples(length: int, split: TextSplit, generator: random.Random) -> Iterator[Entry]:
    """Labelled messages. Each label keeps one wording for its questions, so that those are new."""
    number = min(length // _TOKENS_A_LABEL + 2, _MOST_LABELS)
    subjects = [subject for line in _subjects("examples", "subjects", split) for subject in line]
    pairs = list(product(generator.sample(subjects, number // 10 + 2), _fields("examples", "intents")))
    shown, asked = generator.choice(_fields("examples", "formats"))
    joint, labels = generator.choice("_ -"), []
    for subject, (names, *wordings) in generator.sample(pairs, number):
        label = _one_of(names, generator).format(it=subject).replace(" ", joint)
        labels.append((label, subject, generator.sample(wordings, len(wordings))))

    def message(wording: str, subject: str) -> str:
        return fill(generator.choice(sections("examples")["frames"]).replace("*", wording), generator, {"it": subject})

    while True:
        for label, subject, (unseen, *wordings) in generator.choices(labels, k=number):
            question = Question("label", asked.format(message=message(unseen, subject)), (label,))
            yield Entry(shown.format(message=message(generator.choice(wordings), subject), label=label), [question])


def table_rows(generator: random.Random) -> Iterator[Entry]:
    """The shortest entries that can be asked about: a name and a value that cannot be guessed."""
    while True:
        name, value = arbitrary_words(generator)["invented"], str(generator.randrange(1000, 10000))
        yield Entry(f"{name}: {value}\n", [Question("row", f"Value of {name}?", (value,))])


@functools.cache
def _paragraphs(split: TextSplit) -> list[tuple[str, str]]:
    """Paragraphs of the books and the manual that name something, each with its longest name as a title."""
    documents = built_in_documents("prose", split) + built_in_documents("manual", split)
    paragraphs = (" ".join(each.split()) for text in documents for each in text.split("\n\n") if each[:1].isalpha())
    named = ((_SPANS["name"].findall(each), each) for each in dict.fromkeys(paragraphs) if 250 < len(each) < 1500)
    return [(max(names, key=len), paragraph) for names, paragraph in named if names]


def _invented_passage(generator: random.Random) -> tuple[str, list[Entry]]:
    """A section is its titles, its opening and more lines of "sentence | question > answer | question > answer"."""
    titles, opening, *lines = generator.choice(list(sections("passages").values()))

    def filled(line: str, title: str) -> str:
        names = {slot: arbitrary_words(generator)["invented"].capitalize() for slot in ("place", "place2", "family")}
        year = generator.randrange(1700, 1990)
        given = names | {"title": title, "year": year, "year2": year + generator.randint(2, 30)}
        return fill(line, generator, given)

    title, entries = filled(_one_of(titles, generator), ""), []
    for line in [opening, *generator.sample(lines, generator.randint(3, 6))]:
        sentence, *asked = filled(line, title).split(" | ")
        question, answer = generator.choice(asked).split(" > ")
        entries.append(Entry(f"{sentence} ", [Question("entry", _briefly(question, generator), (answer,))]))
    return title, entries


def _about_a_span(sentence: str, generator: random.Random) -> list[Question]:
    """Ask for a number, a name or a noun phrase by the words around it, of which a short one is left out."""
    sentence = " ".join(sentence.split())
    spans = [(kind, match) for kind, pattern in _SPANS.items() for match in pattern.finditer(sentence)]
    if not spans:
        return []
    kind, match = generator.choice(spans)
    before = sentence[: match.start()].split()[-_CUE_WORDS:]
    after = sentence[match.end() :].strip(' ,.;:?!"”').split()[:_CUE_WORDS]
    answer = match[match.lastindex or 0]
    if len(before) < 3 or len(before + after) < _CUE_WORDS or answer in " ".join(before + after):
        return []
    before.remove(min(before[:-2], key=len))
    form = generator.choice(sections("questions")[kind])
    asked = form.format(before=" ".join(before), after=" ".join(after)).replace(" ?", "?")
    return [Question("sentence", _briefly(asked, generator), (answer,))]


def _quotation(sentence: str, generator: random.Random) -> list[Question]:
    words = sentence.split()
    if len(words) < _CUE_WORDS + 4:
        return []
    cue, rest = " ".join(words[:_CUE_WORDS]), " ".join(words[_CUE_WORDS : 2 * _CUE_WORDS])
    return [Question("quotation", generator.choice(sections("questions")["quotation"]).format(cue=cue), (rest,))]


def _parameters(generator: random.Random) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """Return a schema of parameters, arguments for the required ones, and the phrases that state those."""
    lines = generator.sample(_fields("tools", "parameters"), generator.randint(2, 4))
    required = generator.sample(lines, generator.randint(1, 2))
    properties, arguments, phrases = dict[str, Any](), {}, []
    for line in lines:
        names, json_type, description, phrase, values = line
        name = _one_of(names, generator)
        properties[name] = {"type": json_type, "description": description}
        if " / " in values:
            properties[name]["enum"] = values.split(" / ")
        if line in required:
            value = fill(_one_of(values, generator), generator, arbitrary_words(generator))
            arguments[name] = value if json_type == "string" else json.loads(value)
            phrases.append(phrase.replace("*", value))
    return {"type": "object", "properties": properties, "required": list(arguments)}, arguments, phrases


def _whole_sentences(parts: list[str]) -> list[str]:
    """The first of `parts` that fit in a turn, and at least one."""
    kept = parts[:1]
    for part in parts[1:]:
        if sum(map(len, kept)) + len(part) > _OWN_TURN:
            break
        kept.append(part)
    return kept


def _briefly(question: str, generator: random.Random) -> str:
    return generator.choice(sections("questions")["briefly"]).replace("*", question)


def _one_of(options: str, generator: random.Random) -> str:
    return generator.choice(options.split(" / "))


@functools.cache
def _fields(seeds: str, heading: str) -> list[list[str]]:
    return [line.split(" | ") for line in sections(seeds)[heading]]


def _subjects(seeds: str, heading: str, split: TextSplit) -> list[list[str]]:
    lines = enumerate(_fields(seeds, heading))
    return [line for number, line in lines if (number % _HELD_OUT_EVERY == 0) == (split == "held_out")]
