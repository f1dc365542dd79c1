"""The answers that a hybrid keeps at one long context, or its speed there, beside its teacher in our engine.

    python benchmarks/long_context.py answers|decode|prefill HYBRID TEACHER [--context 32000] [--haystack prose]...

`answers` reads contexts of `regraft eval --task long` that hold as many questions as they can, for a machine that
cannot afford to prefill all eight of a round. `decode` is at batch 8.
"""

import argparse
import json

from regraft.data.long_texts import KINDS
from regraft.evaluation.long.haystacks import HAYSTACKS
from regraft.evaluation.long.plan import Job
from regraft.evaluation.long.suite import LongExam
from regraft.evaluation.panel import Panel
from regraft.evaluation.respondent import Respondent
from regraft.evaluation.summary import summarise
from regraft.execution.weights import Loader
from regraft.model.tokenizer import load_tokenizer
from regraft.perf.bench import compare_decoding, time_prefill
from regraft.perf.engines import Regraft
from regraft.plan.cache_flags import FLAGS
from regraft.surgery.blueprint import open_model

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["answers", "decode", "prefill"])
    parser.add_argument("hybrid", type=open_model)
    parser.add_argument("teacher", type=open_model)
    parser.add_argument("--context", type=int, default=8000)
    parser.add_argument("--haystack", action="append", choices=HAYSTACKS, help="By default, each kind of real text.")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    blueprints = options.hybrid, options.teacher
    loader = Loader(options.teacher, decoding=options.measure != "answers")
    models = {"model": loader.model(options.hybrid), "teacher": loader.model(options.teacher)}
    if options.measure == "answers":
        jobs = [Job.fullest(each, options.context) for each in options.haystack or KINDS]
        ours, theirs = (Respondent.of(each, models[name], name) for name, each in zip(models, blueprints, strict=True))
        panel = Panel(ours, theirs, options.hybrid.architecture, loader.dtype.itemsize, FLAGS)
        results = LongExam(jobs, load_tokenizer(options.teacher), 0).measure(panel)
    elif options.measure == "decode":
        results = compare_decoding(*models.values(), batch=8, context=options.context)
    else:
        results = time_prefill({name: Regraft(each) for name, each in models.items()}, options.context, rounds=1)
    print(json.dumps(results, indent=2) if options.json or options.measure != "answers" else summarise(results))
