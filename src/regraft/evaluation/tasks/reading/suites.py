"""What the rows of SQuAD, RULER and LongBench leave to their suites' own code."""

import re
from unicodedata import normalize

from regraft.data.fields import as_truth, is_blank
from regraft.evaluation.tasks.marking.markers import UNANSWERABLE
from regraft.evaluation.tasks.reading.cells import as_list, scalar_text, unpacked
from regraft.evaluation.tasks.reading.columns import Record

MAY_ABSTAIN = f'If the text does not give the answer, reply "{UNANSWERABLE}".'

_RULER_PREFIXES = ("answer_prefix", "gen_prefix")
_RULER_QA = re.compile(r"based on the given documents|\bDocument 1:")
_SUMMARISE, _GO_ON = "Write a one-page summary of the text above.", "Write the next line of the code above."
_FOLLOW = "Reply to the last item in the way that the examples above do."
# By a row's `dataset`. Its `input` may be empty, or only the last of a run of examples.
_LONGBENCH = {
    **dict.fromkeys(("gov_report", "multi_news"), _SUMMARISE),
    **dict.fromkeys(("lcc", "repobench-p"), _GO_ON),
    **dict.fromkeys(("trec", "triviaqa", "samsum", "lsht"), _FOLLOW),
    "vcsum": "请总结以上会议的内容。",
    "qasper": MAY_ABSTAIN,
    "passage_count": "Some of the paragraphs above are copies. Reply with the number of different ones.",
    "passage_retrieval_en": 'Which paragraph above does that abstract sum up? Reply in the form "Paragraph 1".',
    "passage_retrieval_zh": "这段摘要出自以上哪个段落？请按“段落1”的格式回答。",
}


def instruction(record: Record) -> str:
    """What the suite would put after the row's question."""
    if record.knows(["all_classes"]) and "dataset" in record:
        name = normalize("NFKC", str(record.take("dataset")))
        return _LONGBENCH.get(name.lower().strip(" .").removesuffix("_e"), "")
    return scalar_text(record.take(*_RULER_PREFIXES) or "")


def listed_labels(record: Record) -> list[str]:
    classes = as_list(record.take("all_classes"))
    return [*map(scalar_text, classes)] if isinstance(classes, list) else []


def needs_all(record: Record, column: str, prompt: str) -> bool:
    """RULER wants all of a row's answers, but for its questions on documents, where any one will do."""
    if "answer" in record.columns.mapped:
        return "all_answers" in record.columns.given
    is_ruler = column == "outputs" or record.knows(_RULER_PREFIXES)
    return is_ruler and not _RULER_QA.search(prompt) and not str(record.peek("task")).startswith("qa")


def is_impossible(record: Record) -> bool | None:
    """Whether the documents lack the answer. It is None for SQuAD's empty answers, which may only be withheld."""
    if "answer" in record.columns.mapped and not record.columns.names("answer"):
        return False
    if "is_impossible" in record:
        return bool(as_truth(record.take("is_impossible")))
    answers = unpacked(record.peek("answers"))
    return None if isinstance(answers, dict) and "text" in answers and is_blank(answers["text"]) else False
