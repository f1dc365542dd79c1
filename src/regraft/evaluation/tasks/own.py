"""A user's own task."""

import random
import re
from collections import Counter
from collections.abc import Callable, Sequence

from transformers import PreTrainedTokenizerBase

from regraft.data.chat import ChatFormat
from regraft.data.documents import BadRow, SkippedRow, located
from regraft.data.readers.files import data_files, is_dataset
from regraft.data.sources import split_columns
from regraft.data.tally import Tally
from regraft.errors import UserError, check_name, suggest
from regraft.evaluation.tasks.catalogue import scored_files
from regraft.evaluation.tasks.marking import MATCHES, markers
from regraft.evaluation.tasks.marking.dates import date_orders
from regraft.evaluation.tasks.marking.markers import UNANSWERABLE
from regraft.evaluation.tasks.questions import Marker, Question, Task
from regraft.evaluation.tasks.reading.choices import spelled_out
from regraft.evaluation.tasks.reading.columns import Columns, Record
from regraft.evaluation.tasks.reading.entries import Entry, parse_entry
from regraft.evaluation.tasks.reading.expected_calls import tools_for
from regraft.evaluation.tasks.reading.records import read_records
from regraft.evaluation.tasks.reading.suites import MAY_ABSTAIN
from regraft.terminal import say, say_once

_CLASSIFY = "Give the text below one of these labels, and reply with the label alone:"
_MOST_LABELS = 300
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
_SERIAL_DATE = re.compile(r"[34]\d{4}|5[0-4]\d{3}")  # a spreadsheet's count of days, from 1982 to 2050
_ASKS_FOR_DATE = re.compile(r"\b(when|dates?|day)\b", re.IGNORECASE)


def load_own_task(
    name: str,
    source: str,
    tokenizer: PreTrainedTokenizerBase,
    *,
    match: str | None = None,
    limit: int | None = None,
    reply_tokens: int = 512,
    seed: int = 0,
    select: Callable[[list[Question]], list[Question]] = list,
) -> Task:
    """Read the questions in `source`, which may end in a mapping of its columns, and say what was read.

    If `select` leaves over `limit`, draw that many and keep them in their order.
    """
    if match not in (None, *MATCHES):
        raise UserError(f"Unknown --match '{match}'. {suggest(str(match), MATCHES)}")
    check_name(source)
    source, mapping = split_columns(source)
    columns, present = Columns(mapping), {} if is_dataset(source) else data_files(source)
    files = scored_files(present)
    left_out = [inside for inside in present if inside not in files]
    tally = Tally(source=f"{source}, for the task {name}", files=list(files), files_left_out=left_out)
    records = read_records(source, files.values(), columns)
    if not (entries := _entries(records, tally)):
        raise UserError(f"{source} holds no questions.")
    _complete(entries)
    say("\n  ".join([str(tally), *_remarks(records, entries, tally)]))

    match = match or ("choice" if all(each.choices.texts for each in entries) else "auto")
    if match == "choice" and (bare := next((each for each in entries if not each.choices.texts), None)):
        raise UserError(f"{bare.place}: it has no 'choices', which --match choice needs.")
    marked = markers([each.reference for each in entries], match, tokenizer.response_template)
    questions = select([_question(at + 1, entry, marked[at], match) for at, entry in enumerate(entries)])
    if limit is not None and len(questions) > limit:
        say_once(f"{name}: asking {limit:,} of its {len(questions):,} questions. Raise --limit for more.")
        questions = sorted(random.Random(seed).sample(questions, limit), key=lambda each: each.row)
    return Task(name, questions, reply_tokens, match, source=source, files=tuple(files.values()))


def check_lengths(task: Task, tokenizer: PreTrainedTokenizerBase, limit: int) -> None:
    """Refuse a chat that the template rejects, or that leaves no room for a reply. Nothing is cut to fit."""
    chat = ChatFormat(tokenizer)
    for each in task.questions:
        with located(each.place):
            length = max(map(len, each.with_each_choice(chat, tokenizer))) if each.choices else len(each.prompt(chat))
            if length >= limit:
                raise BadRow(f"it has {length:,} tokens, so its reply would run past the model's limit of {limit:,}")


def _entries(records: Sequence[Record], tally: Tally) -> list[Entry]:
    entries = []
    for record in records:
        tally.rows += 1
        with located(record.place):
            try:
                entry = parse_entry(record)
                if record.is_table and _TOTAL.fullmatch(entry.reference.question.strip()):
                    raise SkippedRow("it is a spreadsheet's total, not a question")
                entries.append(entry)
            except SkippedRow as error:
                tally.skip(record.place, error)
                continue
        tally.fields.update(record.read)
        tally.fields_ignored.update(record.ignored)
    return entries


def _complete(entries: Sequence[Entry]) -> None:
    """Settle what only the whole file shows. What is added to one prompt is added to all, so it gives nothing away."""
    chosen = [each for each in entries if each.choices.texts and each.reference.answers]
    spelled = spelled_out([(each.place, each.choices, each.reference.answers) for each in chosen])
    for each, answers in zip(chosen, spelled, strict=True):
        each.reference.answers, each.reference.labels = answers, each.choices.texts

    has_answers = any(each.reference.answers for each in entries)
    if impossible := [each for each in entries if each.is_impossible or (each.is_impossible is None and has_answers)]:
        for each in impossible:
            each.reference.answers = [UNANSWERABLE]
        for each in entries:
            each.turns[-1]["content"] += f"\n\n{MAY_ABSTAIN}"

    calls = [call for each in entries for call in each.reference.calls or ()]
    if calls and not any(each.reference.tools for each in entries):
        tools = tools_for(calls)
        for each in entries:
            is_described = any(tool["function"]["name"] in each.messages[0]["content"] for tool in tools)
            if not (is_described and each.messages[0]["role"] == "system"):
                each.reference.tools = tools

    if texts := [each for each in entries if each.is_bare_text and each.reference.is_label]:
        labels = sorted({answer for each in texts for answer in each.reference.answers})
        if len(labels) > _MOST_LABELS or not any(character.isalpha() for character in "".join(labels)):
            raise UserError(
                f"{texts[0].place}: it has a text and a label, but nothing tells the model what labels such as "
                f"{labels[0]!r} mean. Add a 'system' or 'question' column that does."
            )
        listed = "".join(f"\n- {label}" for label in labels)
        for each in (each for each in entries if each.is_bare_text):
            each.turns[0]["content"] = f"{_CLASSIFY}{listed}\n\n{each.turns[0]['content']}"


def _remarks(records: Sequence[Record], entries: Sequence[Entry], tally: Tally) -> list[str]:
    """What was decided where the file could be read in two ways, and how to decide otherwise."""
    remarks = []
    if bare := sum(not each.reference.answers and each.reference.calls is None for each in entries):
        how = " To name a column of answers, end the file's name in #answer=COLUMN." if bare == len(entries) else ""
        remarks.append(f"{bare:,} questions have no answer, and are judged by agreement with the teacher.{how}")
    column = next((each.answer_column for each in entries if each.answer_column in tally.fields), None)
    if column == "answer" and "answer" not in records[0].columns.mapped:
        if other := next((name for name in ("reference", "gold", "target") if name in tally.fields_ignored), None):
            remarks.append(f"'answer' is taken for the right answer. If '{other}' is, add #answer={other}.")
        elif "contexts" in tally.fields:
            remarks.append("'answer' is taken for the right answer. If a model wrote it, as in Ragas, add #answer=-.")
    if any(each.reference.needs_all for each in entries) and "answer" not in records[0].columns.mapped:
        remarks.append(f"A reply must give all of a row's '{column}'. If any one will do, add #answers={column}.")
    if len(date_orders(answer for each in entries for answer in each.reference.answers)) > 1:
        remarks.append("Its dates could have the day or the month first, so both count. Write them as 2024-05-03.")
    dated = [each for each in entries if each.reference.answers and _ASKS_FOR_DATE.search(each.reference.question)]
    if records[0].is_table and dated and all(_SERIAL_DATE.fullmatch(each.reference.answers[0]) for each in dated):
        remarks.append(
            f"{dated[0].place}: {dated[0].reference.answers[0]} is taken for a number. If it is a spreadsheet's date, "
            "format that column as 2024-05-03 and save it again."
        )

    unread = Counter[str]()
    for record in records:
        unread.update({name: len(str(record.peek(name))) for name in record.ignored if name in record})
    asked = sum(len(message["content"]) for each in entries for message in each.messages)
    if not any(each.reference.has_documents for each in entries):
        remarks += [
            f"'{name}' has more text than the prompts, and is not shown. If it holds documents, add #context={name}."
            for name, size in unread.most_common(1)
            if size > max(asked, 200 * len(entries))
        ]
    return remarks


def _question(row: int, entry: Entry, marker: Marker | None, match: str) -> Question:
    reference = entry.reference
    answers = reference.answers
    if reference.calls is not None and not answers:
        answers = [", ".join(map(str, reference.calls)) or "no tool call"]
    choices = entry.choices.texts if match == "choice" else []
    return Question(
        row,
        entry.place,
        reference.question,
        entry.messages,
        reference.tools,
        answers,
        marker,
        choices,
        entry.template_options,
    )
