"""The layouts of rows that TRL, axolotl, LlamaFactory and OpenAI use, brought to a `Document`.

They are one layout with many names: system prompt, history, context, prompt and reply, of which any may be missing.
"""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

from regraft.data.documents import BadRow, Document, Message, SkippedRow, is_learnt
from regraft.data.fields import Fields, as_text, as_truth, decoded, is_blank, normal_fields, shown
from regraft.data.messages import parse_messages, parse_tools, with_trace

CHAT_COLUMNS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
_CONTEXT = ("context", "passage", "document", "article")
PROMPT_COLUMNS = ("instruction", "prompt", "question", "problem", "query", "input", "inputs")
_CHOSEN = ("chosen", "chosen_response", "preferred_output")
_REPLY = (*_CHOSEN, "completion", "response", "solution", "answer", "output", "reply", "assistant", "target", "targets")
_REPLIES = ("completions", "answers", "summary")
_TEXT = ("text", "content")
CONTENT_COLUMNS = frozenset((*CHAT_COLUMNS, *PROMPT_COLUMNS, *_TEXT, *_CHOSEN, "user"))


def row_fields(row: Any, columns: Mapping[str, str] | None = None) -> Fields:
    """The fields of a row of any shape. `columns` maps our names to the row's own."""
    if isinstance(row, str | list):
        row = {"text" if isinstance(row, str) else "messages": row}
    elif isinstance(row, Mapping) and isinstance(row.get("input"), Mapping):  # OpenAI's preference files
        row = {name: value for name, value in row.items() if name != "input"} | dict(row["input"])
    fields = Fields(row)
    if columns:
        fields.rename(columns)
        if not fields.knows(columns):
            raise BadRow(f"it has none of the columns {', '.join(columns.values())}, only {_names(fields)}")
    return fields


def parse_document(fields: Fields, place: object) -> Document:
    finished = fields.take("finish_reason") != "length"
    if "segments" in fields:
        return _segmented(decoded(fields.take("segments"), "the segments"), place)
    if "role" in fields and "content" in fields:
        raise BadRow("it is a single message. Put each chat's messages in a list called 'messages'")
    answered = fields.peek(*_REPLY, *_REPLIES) is not None
    if fields.peek(*CHAT_COLUMNS) is not None:
        messages = parse_messages(decoded(fields.take(*CHAT_COLUMNS), "the messages"), fields)
    elif fields.peek(*_TEXT) is None or answered:
        messages = _prompt(fields)
    else:
        messages = []
    if not messages and not isinstance(fields.peek(*_CHOSEN), list):
        return _plain(fields, place, finished, answered)

    if not messages or messages[-1]["role"] != "assistant" or fields.peek(*_CHOSEN) is not None:
        messages = _with_reply(messages, fields)
    if messages[-1]["role"] == "assistant" and _is_rejected(fields):
        raise SkippedRow("it is labelled as a bad reply")
    if any("train" in message for message in messages) and not any(map(is_learnt, messages)):
        raise SkippedRow("all its replies are masked")
    has_system = messages[0]["role"] == "system"
    first_turn = 1 if has_system else 0
    messages[first_turn:first_turn] = _history(fields)
    if not has_system and (system := fields.take("system", "system_prompt", "system_message")) is not None:
        messages.insert(0, {"role": "system", "content": as_text(system)})
    tools = parse_tools(fields.take("tools", "functions") or [])
    options = normal_fields(decoded(fields.take("chat_template_kwargs") or {}, "chat_template_kwargs"))
    options = {name: value for name, value in options.items() if value is not None}
    return Document(place, messages=messages, tools=tools, finished=finished, template_options=options)


def _plain(fields: Fields, place: object, finished: bool, answered: bool) -> Document:
    if (text := fields.take(*_TEXT, *_CHOSEN)) is not None:
        if isinstance(text, bool):
            raise SkippedRow("its text is only true or false")
        return Document(place, text=as_text(text), finished=finished)
    if answered and fields.knows(PROMPT_COLUMNS):
        raise BadRow("it has an answer but its question is empty")
    if not fields.ignored or fields.knows(CONTENT_COLUMNS):
        raise SkippedRow("it is blank")
    raise BadRow(
        f"its fields ({_names(fields)}) are none of: text; messages; conversations; prompt and completion; question "
        "and answer. Map them, as in --data 'FILE#prompt=COLUMN,completion=COLUMN'"
    )


def _prompt(fields: Fields) -> list[Message]:
    """Every field that is part of the question, in one message. Some data sets hold it twice, plain and formatted."""
    if isinstance(fields.peek(*PROMPT_COLUMNS), list):
        return parse_messages(fields.take(*PROMPT_COLUMNS), fields)
    names = [name for name in (*_CONTEXT, *PROMPT_COLUMNS) if name in fields]
    if not names or (names[-1] in _CONTEXT and fields.peek(*_REPLY, *_REPLIES) is None):
        names = ["user"] if "user" in fields and "assistant" in fields else []
    parts = list(dict.fromkeys(_joined(fields.take(name), "\n\n") for name in names))
    if "prompt" in fields and all(part in as_text(fields.peek("prompt")) for part in parts):
        parts = [as_text(fields.peek("prompt"))]
    if parts and isinstance(fields.peek("choices", "options"), list):
        parts.append(_joined(fields.take("choices", "options"), "\n"))
    return [{"role": "user", "content": "\n\n".join(parts)}] if parts else []


def _with_reply(prompt: list[Message], fields: Fields) -> list[Message]:
    steps = fields.peek(*_REPLY) is None and "completions" in fields
    reply = fields.take(*_REPLY, *_REPLIES)
    if isinstance(reply, Mapping) and not reply.keys() & {"role", "from"}:
        reply = reply.get("text")  # as in SQuAD
    if isinstance(reply, list) and reply and isinstance(reply[0], str):
        reply = _joined(reply, "\n") if steps else reply[0]  # the best comes first
    if is_blank(reply):
        return prompt
    if not isinstance(reply, list | Mapping):
        return [*prompt, {"role": "assistant", "content": with_trace(as_text(reply), fields)}]
    turns = parse_messages(reply, fields)
    # A preference data set may repeat the prompt in `chosen`.
    return turns if turns[0]["role"] in ("system", "user") else prompt + turns


def _history(fields: Fields) -> list[Message]:
    turns = decoded(fields.take("history") or [], "the history")
    if isinstance(turns, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in turns):
        roles = "user", "assistant"
        return [{"role": role, "content": as_text(pair[at])} for pair in turns for at, role in enumerate(roles)]
    return parse_messages(turns, fields)


def _is_rejected(fields: Fields) -> bool:
    """Whether KTO's tag, or the label of a solution's step, marks the reply as bad.

    Outside TRL's layout a `label` of 0 may name a class, so there only "false" counts.
    """
    is_tag = "completion" in fields or str(fields.peek("label")).strip().lower() in ("true", "false")
    names = ["kto_tag", "label"] if is_tag and as_truth(fields.peek("label")) is not None else ["kto_tag"]
    steps = fields.take("labels") if "completions" in fields and isinstance(fields.peek("labels"), list) else []
    return False in map(as_truth, [fields.take(*names), *steps])


def _segmented(segments: Any, place: object) -> Document:
    """axolotl's template-free form."""
    if not isinstance(segments, list):
        raise BadRow(f"expected a list of segments, not {shown(segments)}")
    segments = list(map(normal_fields, segments))
    texts = [as_text(segment.get("text")) for segment in segments]
    spans = (range(*ends) for ends in pairwise(accumulate(map(len, texts), initial=0)))
    learnt = [span for span, segment in zip(spans, segments, strict=True) if as_truth(segment.get("label"))]
    if not any(learnt):
        raise SkippedRow("all its segments are masked")
    return Document(place, text="".join(texts), finished=False, learnt=learnt)


def _joined(value: Any, separator: str) -> str:
    many = isinstance(value, list) and not any(isinstance(each, Mapping) for each in value)
    return separator.join(map(as_text, value)) if many else as_text(value)


def _names(fields: Fields) -> str:
    return ", ".join(list(fields.named)[:12])
