"""A record as a chat, and what a right reply to it has."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from regraft.data.documents import BadRow, Document, Message
from regraft.data.layouts import PROMPT_COLUMNS, parse_document, row_fields
from regraft.evaluation.tasks.marking import Reference
from regraft.evaluation.tasks.marking.calls import Call
from regraft.evaluation.tasks.reading import suites
from regraft.evaluation.tasks.reading.answers import answer_column, answers_in, answers_of
from regraft.evaluation.tasks.reading.cells import unpacked
from regraft.evaluation.tasks.reading.choices import Choices, choices_of
from regraft.evaluation.tasks.reading.columns import LABELS, Record
from regraft.evaluation.tasks.reading.expected_calls import calls_in_answer, calls_of, tools_of
from regraft.evaluation.tasks.reading.passages import documents, passages_in

_PICK = "Reply with one of these options, exactly as it is written:"


@dataclass
class Entry:
    place: object
    messages: list[Message]
    template_options: dict[str, Any]
    reference: Reference
    choices: Choices
    answer_column: str | None
    is_impossible: bool | None  # None if that depends on whether other rows have answers
    is_bare_text: bool  # with nothing that says what to do with it

    @property
    def turns(self) -> list[Message]:
        """The user's messages."""
        return [message for message in self.messages if message["role"] == "user"]


def parse_entry(record: Record) -> Entry:
    passages, tools, instruction = documents(record), tools_of(record), suites.instruction(record)
    asked = _asked(record)
    is_bare_text = not asked and not instruction
    if (text := _text(record, is_bare_text)) is not None:
        if is_bare_text:
            asked = {"question": record.take(text)}
        else:
            passages += [each for each in passages_in(record, text) if each not in passages]
    if not asked and not instruction:
        fields = ", ".join(name for name in record.named if name in record)[:200]
        raise BadRow(
            f"it has no 'question', 'prompt' or 'messages', only: {fields}. "
            "To name its columns, write --task 'NAME=FILE#question=COLUMN,answer=COLUMN'"
        )
    document = _document(record, asked or {"question": instruction})

    column = answer_column(record)
    reference = Reference("", labels=suites.listed_labels(record), has_documents=bool(passages), tools=tools)
    reference.calls = calls_of(record, tools)
    if column and not reference.calls:
        if calls := calls_in_answer(record.peek(column), tools):
            record.take(column)
            reference.calls = calls
        else:
            reference.answers = answers_in(record, column)
    messages = _up_to_reply(document.messages, reference, record)
    choices = choices_of(record)
    is_bare_text = is_bare_text and not choices.texts and len(messages) == 1
    entry = Entry(
        record.place,
        messages,
        document.template_options,
        reference,
        choices,
        column,
        suites.is_impossible(record),
        is_bare_text,
    )
    if not (turns := entry.turns):
        raise BadRow("no message from the user comes before its answer")

    reference.question = turns[-1]["content"]
    turns[0]["content"] = "\n\n".join([*passages, turns[0]["content"]])
    if instruction and asked:
        turns[-1]["content"] += f"\n\n{instruction}"
    if choices.texts:
        turns[-1]["content"] += f"\n\n{_PICK}" + "".join(f"\n- {choice}" for choice in choices.texts)
    reference.is_quoted = any(answer in passage for answer in reference.answers for passage in passages)
    if column:
        reference.is_label = column in LABELS or "label" in record.columns.given
        reference.needs_all = len(reference.answers) > 1 and suites.needs_all(record, column, turns[0]["content"])
    return entry


def _asked(record: Record) -> dict[str, Any]:
    """The row's chat or question, under the names that `parse_document` reads."""
    if (chat := record.part("messages")) is not None:
        return {"messages": unpacked(chat)}
    names = record.holding("question")
    if not names and "user" in record and not record.holding("text"):
        names = ["user"]
    usual = [name for name in names if name in PROMPT_COLUMNS]
    asked = {name: record.take(name) for name in usual}
    if names and not asked:
        asked = {"question": record.take(*names)}
    for value in map(unpacked, asked.values()):
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
            value = value[0]  # the Berkeley Function Calling Leaderboard lists a chat's rounds
        if isinstance(value, list) and value and all(isinstance(each, Mapping) and "content" in each for each in value):
            return {"messages": value}
    return asked


def _text(record: Record, may_guess: bool) -> str | None:
    """The column of a text that is not called a document. With no question, it may be one such as `ticket_text`."""
    names = record.holding("text")
    if not names and may_guess and len(guessed := [name for name in record.named if name.endswith("_text")]) == 1:
        names = [name for name in guessed if name in record and name not in record.columns.mapped.values()]
    if names and may_guess and record.knows(record.columns.names("question")):
        raise BadRow("its question is empty")
    return next(iter(names), None)


def _document(record: Record, asked: dict[str, Any]) -> Document:
    """Parse the chat as `--data` would."""
    beside = {"system": record.part("system"), "history": unpacked(record.part("history"))}
    fields = row_fields(asked | beside | {"chat_template_kwargs": record.take("chat_template_kwargs")})
    document = parse_document(fields, record.place)
    record.include(fields)
    return document


def _up_to_reply(messages: list[Message], reference: Reference, record: Record) -> list[Message]:
    """The chat up to the reply that is asked for. If it ends in a reply and the row has no answer, that is one."""
    calling = [at for at, message in enumerate(messages) if "tool_calls" in message]
    if reference.calls and calling and "reference_tool_calls" in record:
        # Ragas keeps a whole run. Only its first calls can be made without the results of others.
        reference.calls = reference.calls[: len(messages[calling[0]]["tool_calls"])]
        messages = messages[: calling[0]]
    elif messages[-1]["role"] == "assistant":
        *messages, reply = messages
        is_wanted = "answer" not in record.columns.mapped and not record.knows(["user_input"])
        if is_wanted and not reference.answers and reference.calls is None:
            calls = [Call(**each["function"]) for each in reply.get("tool_calls", ())]
            reference.calls = calls or calls_in_answer(reply["content"], reference.tools)
            reference.answers = [] if reference.calls else answers_of(reply["content"])
    if messages and messages[-1]["role"] == "system":  # OpenAI's evals may put the question there
        messages[-1]["role"] = "user"
    return messages
