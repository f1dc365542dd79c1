"""Reply to the prompts on stdin with n-gram speculation.

TRITON_INTERPRET=1 python -m tests_serving.speculate TEACHER OVERLAY
"""

import json
import sys

from tests_serving.engines import counter, engine, replies, tokens_of

if __name__ == "__main__":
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
