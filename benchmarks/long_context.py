"""The answers that a hybrid keeps at one long context, or its speed there, beside its teacher in our engine.

    python benchmarks/long_context.py answers|decode|prefill HYBRID TEACHER [--context 32000] [--haystack prose]...

`answers` reads contexts of `regraft eval --task long` that hold as many questions as they can, for a machine that
cannot afford to prefill all eight of a round. `decode` is at batch 8.
"""

import argparse
import json

import torch

from regraft.data.long_texts import KINDS
from regraft.evaluation.long.haystacks import HAYSTACKS
from regraft.evaluation.long.results import Job, summary
from regraft.evaluation.long.suite import highest_density, run_jobs
from regraft.evaluation.scoring import NO_MEMO
from regraft.evaluation.summary import summarise
from regraft.execution.weights import Loader
from regraft.model.tokenizer import load_tokenizer
from regraft.perf.bench import compare_decoding, time_prefill
from regraft.perf.engines import Regraft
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

    loader = Loader(options.teacher, decoding=options.measure != "answers")
    models = {"model": loader.model(options.hybrid), "teacher": loader.model(options.teacher)}
    if options.measure == "answers":
        jobs = [Job(each, options.context, highest_density(options.context), 0) for each in options.haystack or KINDS]
        with torch.no_grad():
            outcomes = run_jobs(jobs, [*models.values()], load_tokenizer(options.teacher), 0, NO_MEMO)
        results = {"long_suite": summary(outcomes)}
    elif options.measure == "decode":
        results = compare_decoding(*models.values(), batch=8, context=options.context)
    else:
        results = time_prefill({name: Regraft(each) for name, each in models.items()}, options.context, rounds=1)
    print(json.dumps(results, indent=2) if options.json or options.measure != "answers" else summarise(results))
