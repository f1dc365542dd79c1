"""The models that get the same questions: the one that is measured, its teacher, and the teacher under each flag."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from regraft.evaluation.asking import Exam, Marks
from regraft.evaluation.comparison import Comparison
from regraft.evaluation.estimates import mean_score
from regraft.evaluation.respondent import Respondent
from regraft.evaluation.windows import exact_tokens
from regraft.plan.cache_flags import CacheFlag
from regraft.surgery.architecture import Architecture


class PanelMarks(NamedTuple):
    ours: Marks
    theirs: Marks | None
    flags: dict[CacheFlag, Marks]

    def part(self, questions: Sequence[int]) -> "PanelMarks":
        flags = {flag: marks.part(questions) for flag, marks in self.flags.items()}
        return PanelMarks(self.ours.part(questions), self.theirs and self.theirs.part(questions), flags)


@dataclass(frozen=True)
class Panel:
    model: Respondent
    teacher: Respondent | None
    architecture: Architecture
    """The model's, with the mixers that it runs if it is a supernet."""
    itemsize: int
    """Of a KV cache that is not quantised."""
    flags: Sequence[CacheFlag] = ()

    @property
    def flagged(self) -> dict[CacheFlag, Respondent]:
        return {} if self.teacher is None else {flag: self.teacher.with_flag(flag) for flag in self.flags}

    @property
    def respondents(self) -> list[Respondent]:
        return [self.model, *filter(None, [self.teacher]), *self.flagged.values()]

    def ask(self, exam: Exam, tokenizer: PreTrainedTokenizerBase) -> PanelMarks:
        ours = exam.put_to(self.model, tokenizer)
        theirs = exam.put_to(self.teacher, tokenizer) if self.teacher else None
        return PanelMarks(ours, theirs, {flag: exam.put_to(each, tokenizer) for flag, each in self.flagged.items()})

    def figures(self, marks: PanelMarks, score: str, length: int | None = None) -> dict[str, Any]:
        """Return each model's mean under the key `score`, and how it compares with the teacher's.

        Given the `length` of the texts, the result also has each KV cache's size there, and the flags' figures.
        """
        ours, theirs = marks.ours, marks.theirs
        figures: dict[str, Any] = {"questions": len(ours.each), **_score(score, ours)}
        if theirs is None or self.teacher is None:
            return figures
        figures |= _score(f"teacher_{score}", theirs) | _beside_teacher(ours, theirs)
        if length is None:
            return figures

        teacher = self.teacher.model.architecture
        beyond = ours.against(theirs, longer_than=exact_tokens(self.architecture, teacher))
        if beyond.questions < len(ours.counted):
            figures["beyond_windows"] = {"questions": beyond.questions, **beyond.to_json()}
        whole = teacher.cache_bytes(length, self.itemsize)
        figures |= {"cache_length": length, "cache_ratio": self.architecture.cache_bytes(length, self.itemsize) / whole}
        figures["flags"] = {
            flag.name: {"cache_ratio": teacher.flag_cache_bytes(flag, length, self.itemsize) / whole}
            | _score(score, flagged)
            | _beside_teacher(flagged, theirs)
            | _against_flag(ours, flagged, theirs)
            for flag, flagged in marks.flags.items()
        }
        return figures


def _score(key: str, marks: Marks) -> dict[str, Any]:
    answered = [(mark.score, mark.text) for mark in marks.each if mark.score is not None]
    return {key: mean_score(*zip(*answered, strict=True)).to_json()} if answered else {}


def _beside_teacher(ours: Marks, theirs: Marks) -> dict[str, Any]:
    same = mean_score(_same(ours, theirs), [mark.text for mark in ours.each])
    return ours.against(theirs).to_json() | {"same": same.to_json()}


def _against_flag(ours: Marks, flagged: Marks, theirs: Marks) -> dict[str, str]:
    """Say who is ahead, in score and in replies that are the teacher's own.

    The model bears the burden of proof. It must be ahead on texts like these, and the flag only on these very ones.
    """

    def ahead(comparison: Comparison) -> str:
        if comparison.only_ours > comparison.only_theirs:
            return "model" if comparison.differs else "neither"
        return "flag" if comparison.on_these_texts.differs else "neither"

    texts = [mark.text for mark in ours.each]
    scores = Comparison.of(ours.scores(theirs), flagged.scores(theirs), [texts[at] for at in ours.counted])
    same = Comparison.of(_same(ours, theirs), _same(flagged, theirs), texts)
    return {"ahead_in_score": ahead(scores), "ahead_in_same": ahead(same)}


def _same(ours: Marks, theirs: Marks) -> list[float]:
    return [float(mark.is_same(other)) for mark, other in zip(ours.each, theirs.each, strict=True)]
