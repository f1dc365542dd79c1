"""GSM8K for one teacher: its own solutions to train on, and paired scores on held-out and on test problems."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from experiments.lab import Figures, Lab
from regraft.data.generation_files import write_rows
from regraft.evaluation.asking import Mark, Marks, ask
from regraft.evaluation.estimates import difference, side_by_side
from regraft.evaluation.respondent import Respondent
from regraft.evaluation.tasks import Task, load_task
from regraft.execution.weights import load_model
from regraft.surgery.blueprint import ModelSource

TEST_PROBLEMS, HELD_OUT_PROBLEMS, ANSWER_TOKENS = 500, 256, 400
_SOLVED_AT_ONCE = 128

Maker = Callable[[], ModelSource]


class Gsm8k:
    """Settings are chosen on `held_out`, which are training problems that are never solved for training."""

    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        training = self._task("train", limit=1 << 30)
        self.held_out = replace(training, name="held-out", questions=training.questions[:HELD_OUT_PROBLEMS])
        self._unsolved = training.questions[HELD_OUT_PROBLEMS:]

    @cached_property
    def test(self) -> Task:
        return replace(self._task("test", TEST_PROBLEMS), name="test")

    def solutions(self, tokens: int) -> tuple[Path, int]:
        """A file of about so many tokens of the teacher's replies, right or wrong, and their exact number."""
        lab, rows = self._lab, []
        for start in range(0, len(self._unsolved), _SOLVED_AT_ONCE):
            rows += lab.once(f"solutions from {start}", lambda start=start: self._solve(start))
            if sum(row["tokens"] for row in rows) >= tokens:
                break
        write_rows(path := lab.work / f"solutions-{len(rows)}.jsonl", rows)
        return path, sum(row["tokens"] for row in rows)

    def score(self, name: str, make: Maker, task: Task, against: str = "teacher") -> Figures:
        """As `regraft eval` gives it. `against` is the teacher, or the name of a model that has been scored."""
        ours, theirs = self._marks(name, make, task), self._marks(against, lambda: self._lab.source, task)
        scores = [[mark.score for mark in each.each] for each in (ours, theirs)]
        figures = {"questions": len(ours.each), "difference": difference(*scores, range(len(ours.each))).to_json()}
        figures |= side_by_side("accuracy", *scores) | ours.against(theirs).to_json()
        return figures | side_by_side("ended", *([mark.ended for mark in each.each] for each in (ours, theirs)))

    def _marks(self, name: str, make: Maker, task: Task) -> Marks:
        def run() -> list[Mark]:
            marks = ask(task, Respondent(load_model(make()), name), self._lab.tokenizer)
            return [mark._replace(written=None) for mark in marks.each]

        return Marks([Mark(*each) for each in self._lab.once(f"{name} on {task.name} problems", run)])

    def _solve(self, start: int) -> list[Figures]:
        lab, problems = self._lab, self._unsolved[start : start + _SOLVED_AT_ONCE]
        task = Task("Training problems", problems, ANSWER_TOKENS)
        marks = ask(task, Respondent(lab.teacher, "teacher"), lab.tokenizer)
        return [
            {
                "messages": [*problem.messages, {"role": "assistant", "content": mark.reply}],
                "tokens": len(mark.written.tokens),
                "finish_reason": "stop" if mark.ended else "length",
            }
            for problem, mark in zip(problems, marks.each, strict=True)
        ]

    def _task(self, split: str, limit: int) -> Task:
        return load_task(f"gsm8k={self._lab.data}/gsm8k/{split}.jsonl", limit=limit, answer_tokens=ANSWER_TOKENS)
