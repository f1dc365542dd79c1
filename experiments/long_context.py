"""What a hybrid keeps and gains at a long context, on the same texts for every hybrid."""

import torch

from experiments.lab import Figures, Lab
from regraft.data.long_texts import KINDS
from regraft.evaluation.long.plan import Job
from regraft.evaluation.long.suite import LongExam
from regraft.evaluation.panel import Panel
from regraft.evaluation.respondent import Respondent
from regraft.execution.weights import Loader
from regraft.perf.bench import compare_decoding
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.parts import deduplicated

CONTEXT, BATCH = 8000, 8


class LongContext:
    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self._context = min(CONTEXT, lab.teacher.config.max_position_embeddings)

    @torch.no_grad()
    def answers(self, hybrid: Blueprint) -> Figures:
        """The long-context suite on one text of each real kind, with as many questions as they hold."""
        lab, context = self._lab, self._context
        ours, theirs = Respondent(lab.loader.model(hybrid), "hybrid"), Respondent.of(lab.source, lab.teacher, "teacher")
        panel = Panel(ours, theirs, hybrid.architecture, lab.loader.dtype.itemsize)
        exam = LongExam([Job.fullest(kind, context) for kind in KINDS], lab.tokenizer, 0)
        found = exam.measure(panel)["long_suite"]
        return {"long": found["score"], "teacher_long": found["teacher_score"], "long_kept": found["kept"]}

    def speed(self, hybrid: Blueprint) -> Figures:
        """Sound only if nothing else is running."""
        teacher = self._lab.source
        loader = Loader(teacher, decoding=True)
        ours, theirs = loader.decoder(deduplicated(hybrid, teacher)), loader.decoder(teacher)
        timed = compare_decoding(ours, theirs, batch=BATCH, context=self._context)
        return {"speedup": timed["decode_speedup"], "cache": timed["cache_ratio"]}
