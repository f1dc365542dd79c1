"""What a hybrid keeps and gains at a long context, on the same texts for every hybrid."""

import torch

from experiments.lab import Figures, Lab
from regraft.data.long_texts import KINDS
from regraft.evaluation.long.results import Job, summary
from regraft.evaluation.long.suite import highest_density, run_jobs
from regraft.evaluation.memo import Memo
from regraft.perf.goal import Goal
from regraft.pipeline.timing import time_against_teacher
from regraft.surgery.blueprint import Blueprint

CONTEXT = 8000


class LongContext:
    def __init__(self, lab: Lab) -> None:
        self._lab, self._teachers_side = lab, Memo({})
        self._goal = Goal(context=min(CONTEXT, lab.teacher.config.max_position_embeddings))

    @torch.no_grad()
    def answers(self, hybrid: Blueprint) -> Figures:
        """The long-context suite on one text of each real kind, with as many questions as they hold."""
        lab, context = self._lab, self._goal.context
        jobs = [Job(kind, context, highest_density(context), 0) for kind in KINDS]
        found = summary(run_jobs(jobs, [lab.loader.model(hybrid), lab.teacher], lab.tokenizer, 0, self._teachers_side))
        return {"long": found["score"], "teacher_long": found["teacher_score"], "long_kept": found["kept"]}

    def speed(self, hybrid: Blueprint) -> Figures:
        """Sound only if nothing else is running."""
        timed, _ = time_against_teacher(hybrid, self._lab.source, self._goal)
        return {"speedup": timed["decode_speedup"], "cache": timed["cache_ratio"]}
