"""What a hybrid keeps and gains at a long context, on the same texts for every hybrid."""

import torch

import regraft
from experiments.lab import Figures, Lab
from regraft.data.long_texts import KINDS
from regraft.evaluation.long.results import Job, summary
from regraft.evaluation.long.suite import highest_density, run_jobs
from regraft.evaluation.scoring import Memo
from regraft.surgery.blueprint import Blueprint

CONTEXT, BATCH = 8000, 8


class LongContext:
    def __init__(self, lab: Lab) -> None:
        self._lab, self._teachers_side = lab, Memo({})
        self._context = min(CONTEXT, lab.teacher.config.max_position_embeddings)

    @torch.no_grad()
    def answers(self, hybrid: Blueprint) -> Figures:
        """The long-context suite on one text of each real kind, with as many questions as they hold."""
        lab, context = self._lab, self._context
        jobs = [Job(kind, context, highest_density(context), 0) for kind in KINDS]
        found = summary(run_jobs(jobs, [lab.loader.model(hybrid), lab.teacher], lab.tokenizer, 0, self._teachers_side))
        return {"long": found["score"], "teacher_long": found["teacher_score"], "long_kept": found["kept"]}

    def speed(self, hybrid: Blueprint) -> Figures:
        """Sound only if nothing else is running."""
        timed = regraft.bench(hybrid, self._lab.source, batches=[BATCH], contexts=[self._context])
        return {"speedup": timed["decode_speedup"], "cache": timed["cache_ratio"]}
