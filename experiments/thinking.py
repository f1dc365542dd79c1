"""Whether the default hybrid of a model that thinks still solves its problems, in traces of the same length."""

import json
import re
from statistics import fmean, stdev

from experiments.display import print_table
from experiments.lab import Figures, Lab
from regraft.data.chat import ChatFormat
from regraft.data.generation_files import write_rows
from regraft.evaluation.asking import ask
from regraft.evaluation.comparison import Comparison
from regraft.evaluation.estimates import Estimate, Z, side_by_side
from regraft.evaluation.replies import loops
from regraft.evaluation.respondent import Respondent
from regraft.evaluation.tasks import Task, load_task
from regraft.surgery.blueprint import Blueprint, open_model
from regraft.surgery.parts import deduplicated
from regraft.surgery.placement import per_layer

TEACHER = "HuggingFaceTB/SmolLM3-3B"
PARTS = ("teacher", "hybrid", "window")
PROBLEMS, REPLY_TOKENS = 100, 3072
HARDEST_LEVEL = 2  # of MATH's five, so that most traces end within that limit
LONGEST_PROBLEM = 200  # characters, so that one count of sinks suits every prompt
_SMALLEST_WINDOW = 128
_COLUMNS = ("score", "kept", "lost", "gained", "ended", "looping", "length", "longer", "bytes")


class Thinking:
    def __init__(self, lab: Lab) -> None:
        self._lab, self._task, self._decoding = lab, _problems(lab), lab.loader.for_decoding()
        # The template tells the date. With a fixed one, all models get the same prompts, however many days they take.
        lab.tokenizer.chat_template = re.sub(r"strftime_now\([^)]*\)", '"01 July 2025"', lab.tokenizer.chat_template)
        chat = ChatFormat(lab.tokenizer)
        self._prompts = [len(question.prompt(chat)) for question in self._task.questions]
        self._teacher = self._replies("teacher", lab.source)

    def hybrid(self) -> Blueprint:
        return deduplicated(open_model(self._lab.retrofit("default")), self._lab.source)

    def window(self) -> Blueprint:
        """A plain window that has the hybrid's bytes with the mean prompt, and whose sinks hold the longest.

        So it has somewhat more bytes than the hybrid, and the table shows how many.
        """
        teacher, length = self._lab.source, fmean(self._prompts) + self._mean_length(self._teacher)
        size = round(self._share(self.hybrid(), self._teacher) * length - fmean(self._prompts))
        size = max(size, _SMALLEST_WINDOW)
        return teacher.apply(per_layer([{"window_size": size, "sink_tokens": max(self._prompts)}] * self._lab.depth))

    def figures(self, name: str, model: Blueprint) -> Figures:
        ours, theirs = self._replies(name, model), self._teacher
        scores, lengths = ([[each[key] for each in one] for one in (ours, theirs)] for key in ("score", "tokens"))
        comparison = Comparison.of(scores[0], scores[1], texts=range(len(ours)))
        longer = [(own - other) / fmean(lengths[1]) for own, other in zip(*lengths, strict=True)]
        mean, margin = fmean(longer), Z * stdev(longer) / len(longer) ** 0.5
        figures = comparison.to_json() | side_by_side("score", *scores)
        for key in ("ended", "looping"):
            figures |= side_by_side(key, *([each[key] for each in one] for one in (ours, theirs)))
        return figures | {
            "length": self._mean_length(ours),
            "longer": Estimate(mean, mean - margin, mean + margin).to_json(),
            "bytes": self._share(model, theirs),
        }

    def _share(self, model: Blueprint, replies: list[Figures]) -> float:
        """The model's KV cache over the teacher's, at the ends of these replies."""
        lengths = [prompt + reply["tokens"] for prompt, reply in zip(self._prompts, replies, strict=True)]
        ours, theirs = (sum(each.architecture.cache_bytes(n, 2) for n in lengths) for each in (model, self._lab.source))
        return ours / theirs

    def _replies(self, name: str, model: Blueprint) -> list[Figures]:
        def answer() -> list[Figures]:
            marks = ask(self._task, Respondent.of(model, self._decoding.model(model), name), self._lab.tokenizer)
            return [
                {"reply": mark.reply, "score": mark.score, "ended": mark.ended}
                | {"tokens": len(mark.written.tokens), "looping": loops(mark.written.tokens)}
                for mark in marks.each
            ]

        return self._lab.once(f"replies-{name}", answer)

    @staticmethod
    def _mean_length(replies: list[Figures]) -> float:
        return fmean(reply["tokens"] for reply in replies)


def _problems(lab: Lab) -> Task:
    rows = map(json.loads, (lab.data / "math500/test.jsonl").read_text(encoding="utf-8").splitlines())
    chosen = [row for row in rows if row["level"] <= HARDEST_LEVEL and len(row["problem"]) <= LONGEST_PROBLEM]
    write_rows(path := lab.work / "problems.jsonl", chosen)
    return load_task(f"math500={path}", limit=PROBLEMS, answer_tokens=REPLY_TOKENS)


def main(lab: Lab) -> None:
    thinking = Thinking(lab)
    rows = {"The teacher": thinking.figures("teacher", lab.source)}
    if lab.wants("hybrid"):
        rows["The hybrid"] = thinking.figures("hybrid", thinking.hybrid())
    if lab.wants("window"):
        rows["A window that keeps the prompt"] = thinking.figures("window", thinking.window())
    print_table("MATH", rows, *_COLUMNS)


if __name__ == "__main__":
    main(Lab(__doc__, teacher=TEACHER, parts=PARTS))
