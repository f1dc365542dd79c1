"""What 25 questions about one long prompt cost, beside one. It exits 1 if they cost over twice as much.

    python benchmarks/shared_prefix.py MODEL [--context 3000] [--answer-tokens 16]

Times are the process's CPU time, without loading the model. No reply is stored.
"""

import argparse
import random
import re
import sys
import time

from regraft.data.long_texts import built_in_text
from regraft.evaluation.asking import ask
from regraft.evaluation.respondent import Respondent
from regraft.evaluation.tasks import Question, Task
from regraft.execution.weights import Loader
from regraft.model.tokenizer import load_tokenizer
from regraft.surgery.blueprint import open_model
from regraft.terminal import hushed

QUESTIONS, TARGET = 25, 2.0

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=open_model)
    parser.add_argument("--context", type=int, default=3000)
    parser.add_argument("--answer-tokens", type=int, default=16)
    options = parser.parse_args()

    tokenizer, respondent = load_tokenizer(options.model), Respondent(Loader(options.model).decoder(options.model), "")
    text = tokenizer.decode(built_in_text(tokenizer, "manual", options.context, "test", 0), skip_special_tokens=True)
    words = random.Random(0).sample(sorted(set(re.findall("[a-z]{6,}", text))), QUESTIONS)

    def seconds(document: str, count: int) -> float:
        asked = [f"{document}\n\nWhat does the text say about '{word}'?" for word in words[:count]]
        questions = [Question(0, "", "", [{"role": "user", "content": each}]) for each in asked]
        started = time.process_time()
        with hushed():
            ask(Task("", questions, options.answer_tokens), respondent, tokenizer)
        return time.process_time() - started

    seconds(text[: len(text) // 6], 2)  # loads the kernels
    one, many = seconds(text, 1), seconds(text, QUESTIONS)
    print(f"One question takes {one:.1f} s, and {QUESTIONS} take {many:.1f} s: {many / one:.2f} times as long.")
    sys.exit(many > TARGET * one)
