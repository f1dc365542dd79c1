"""The parts of a question, and which of a row's columns holds each."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from regraft.data.fields import Fields
from regraft.data.layouts import CHAT_COLUMNS, PROMPT_COLUMNS
from regraft.errors import UserError, suggest

LEFT_OUT = "-"

# Where a row has one of these, even blank, its `answer` or `response` is what some model wrote.
REFERENCES = (
    *("ground_truth", "ground_truths", "expected_output", "expected_answer", "expected_response", "ideal"),
    *("reference_answer", "correct_answer", "gold_answer", "gold_answers", "golden_answers", "expected"),
)
LABELS = ("correct_label", "expected_label", "gold_label", "label")
LISTS = ("answers", "outputs", "ground_truths", "gold_answers", "golden_answers", "references", "targets")
OUTPUTS = ("completion", "response", "output", "solution", "reply", "assistant", "summary")
_ANSWERS = ("answers", "answer", "answerkey", "outputs", "reference", "references", "target", "targets", "gold")
RETRIEVED = ("retrieved_contexts", "retrieval_context")
IDEAL = ("reference_contexts", "evidence")  # the passages that have the answer
_DOCUMENTS = (
    *("context", "contexts", "ctxs", "passage", "passages", "document", "documents", "docs", "article", "articles"),
    *("paragraph", "paragraphs", "story", "chunks", "knowledge", "transcript"),
)

PARTS = {
    "messages": (*CHAT_COLUMNS, "turns"),
    "question": (*PROMPT_COLUMNS, "user_input", "request", "stem", "user_query", "user_message"),
    "text": ("text", "content", "sentence"),
    "context": (*RETRIEVED, *_DOCUMENTS, *IDEAL),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "tools": ("tools", "functions", "function", "tool"),
    "choices": ("choices", "options"),
    "answer": (*REFERENCES, *_ANSWERS, *LABELS, *OUTPUTS),
    "tool_calls": (
        *("expected_tool_calls", "expected_tool_call", "reference_tool_calls", "expected_tools", "expected_calls"),
        *("expected_call", "expected_tool", "tool_calls", "tool_call", "function_call", "tool_name"),
    ),
}
_OTHERS = ("actual_output", "all_classes", "answer_prefix", "expected_arguments", "is_impossible", "test_cases")
# "Expected Output" and "expectedOutput" are `expected_output`.
SPELLINGS = {
    name.replace("_", separator): name for name in chain(*PARTS.values(), _OTHERS) for separator in ("_", " ", "-", "")
} | {"answer key": "answerkey", "answer_key": "answerkey"}
# What a mapping may name besides: the words of --data, and the kinds of answer.
_ALIASES = {"prompt": "question"} | dict.fromkeys(("completion", "answers", "all_answers", "label"), "answer")


def usual_spelling(column: str) -> str:
    name = column.strip().lower()
    return SPELLINGS.get(name, name)


class Columns:
    """A user's mapping. The parts that it does not name are found under their usual names."""

    def __init__(self, given: Mapping[str, str]) -> None:
        known = [*PARTS, *_ALIASES]
        if unknown := next((name for name in given if name not in known), None):
            raise UserError(f"A task has no part called '{unknown}'. {suggest(unknown, known)}")
        self.given = {name: usual_spelling(column) for name, column in given.items()}
        self.mapped = {_ALIASES.get(name, name): column for name, column in self.given.items()}
        if len(self.mapped) < len(given):
            raise UserError(f"The mapping names one part twice, among {', '.join(given)}.")

    def names(self, part: str) -> list[str]:
        """The columns that may hold a part, the likeliest first."""
        if part in self.mapped:
            return [] if self.mapped[part] == LEFT_OUT else [self.mapped[part]]
        is_outranked = part == "messages" and "question" in self.mapped
        return [] if is_outranked else [name for name in PARTS[part] if name not in self.mapped.values()]


class Record(Fields):
    """The fields of one question."""

    def __init__(self, row: Mapping[str, Any], columns: Columns, place: object, is_table: bool) -> None:
        super().__init__(row)
        self.columns, self.place, self.is_table = columns, place, is_table

    def holding(self, part: str) -> list[str]:
        """The columns that have something for this part."""
        return [name for name in self.columns.names(part) if name in self]

    def part(self, part: str) -> Any:
        return self.take(*self.columns.names(part))
