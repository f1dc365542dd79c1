"""Reply to the prompts on stdin with n-gram speculation.

TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= python -m tests_serving.speculate TEACHER OVERLAY
"""

import json
import sys

from triton.runtime.interpreter import InterpreterBuilder

from tests_serving.engines import counter, engine, replies, tokens_of


def load_with_boolean_mask(builder, pointers, mask, *others, load=InterpreterBuilder.create_masked_load):
    """The interpreter broadcasts a scalar comparison as integers, and then rejects the mask that it is part of."""
    mask.data = mask.data.astype(bool)
    return load(builder, pointers, mask, *others)


if __name__ == "__main__":
    InterpreterBuilder.create_masked_load = load_with_boolean_mask
    teacher, overlay = sys.argv[1:]
    speculation = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    options = {"hf_overrides": {"regraft_overlay": overlay}, "speculative_config": speculation}
    with engine(
        teacher, dtype="float32", max_num_seqs=2, max_model_len=256, max_num_batched_tokens=256, **options
    ) as llm:
        found = {"tokens": tokens_of(replies(llm, json.load(sys.stdin), 40))}
        found |= {
            name: counter(llm, f"spec_decode_num_{of}_tokens")
            for name, of in (("drafted", "draft"), ("accepted", "accepted"))
        }
    print(json.dumps(found))
