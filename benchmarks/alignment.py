"""Tokens a second of alignment, the inner loop of every recurrent recipe, against what matrix products alone allow.

python benchmarks/alignment.py [--model ID] [--layers 4] [--tokens 32768] [--batch-tokens 1024]

The first layers get GDN in half of their KV heads. Two runs of different lengths are timed, so that loading and saving
cancel. The bound counts each weight of the teacher's layers once, and each of the new mixers' forward and for its
gradient, at the speed of this machine's largest products.

Target: at least half of that bound. The exit status is 1 if it is missed.
"""

import argparse
import math
import sys
import tempfile
import time
from pathlib import Path

from regraft.data.generation_files import write_rows
from regraft.data.long_texts import built_in_documents
from regraft.data.sources import as_sources
from regraft.execution.journal import Journal
from regraft.execution.weights import Loader
from regraft.model.tokenizer import load_tokenizer
from regraft.perf.machine import matmul_flops
from regraft.surgery.blueprint import Blueprint, open_model
from regraft.surgery.placement import per_layer
from regraft.training.config import AlignStage
from regraft.training.trainer import train_quietly

TARGET = 0.5


def products(teacher: Blueprint, student: Blueprint) -> int:
    """The FLOPs of one token in the first layer. A new output projection also passes a gradient back."""

    def weights(model: Blueprint, prefix: str) -> int:
        home = f"model.decoder.blocks.0.{prefix}"
        return sum(math.prod(weight.shape) for name, weight in model.plan.items() if name.startswith(home))

    new = 2 * weights(student, "mixer.groups.0.") + weights(student, "mixer.groups.0.out_proj")
    return 2 * (weights(teacher, "") + new)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=32_768)
    parser.add_argument("--batch-tokens", type=int, default=1024)
    options = parser.parse_args()

    teacher = open_model(options.model)
    loader, tokenizer, mixers = Loader(teacher), load_tokenizer(teacher), teacher.architecture.mixers
    half = {"type": "per_head", "kv_heads": {f"0..{mixers[0].head_groups // 2 - 1}": {"type": "gdn"}}}
    student = teacher.apply(per_layer([half if layer < options.layers else None for layer in range(len(mixers))]))

    def seconds(tokens: int) -> float:
        stage = AlignStage(tokens=tokens, batch_tokens=options.batch_tokens, refit_tokens=0)
        with tempfile.TemporaryDirectory() as scratch:
            write_rows(
                data := Path(scratch, "data.jsonl"), [{"text": each} for each in built_in_documents("prose", "train")]
            )
            start = time.perf_counter()
            train_quietly(loader, student, tokenizer, [stage], as_sources([data]), 0, Journal(Path(scratch, "work")))
            return time.perf_counter() - start

    few = 2 * options.batch_tokens
    seconds(few)  # which compiles the kernels
    rate = options.tokens / (seconds(few + options.tokens) - seconds(few)) * options.layers / len(mixers)
    bound = matmul_flops(loader.dtype) / (products(teacher, student) * len(mixers))
    print(f"All layers would align {rate:,.0f} tokens a second: {rate / bound:.0%} of the bound of {bound:,.0f}.")
    return rate < TARGET * bound


if __name__ == "__main__":
    sys.exit(main())
