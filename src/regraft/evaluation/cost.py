"""What an evaluation will cost, said before it starts.

A token at position p costs 1 + 2 p c / N times one at position 0, for c attention channels and N active parameters.
The latter is timed on the model itself.
"""

import math
import time
from collections.abc import Sequence
from datetime import timedelta

import torch
from transformers import PreTrainedTokenizerBase

from regraft.evaluation.answering import request_tree
from regraft.evaluation.asking import Exam
from regraft.evaluation.panel import Panel
from regraft.evaluation.requests import Prompt
from regraft.evaluation.scoring import finite
from regraft.execution.ranks import world_size
from regraft.model.decoder import Decoder
from regraft.model.decoding import stop_tokens
from regraft.terminal import say

_LONG_WORK = 10_000  # tokens; fewer are not worth timing the model for
_TIMED_TOKENS = {"cpu": 256, "cuda": 4096}
_WRITING, _USUAL_REPLY = 4, 16  # the tokens that are read in the time that one is written; the tokens of a short reply


def announce(panel: Panel, exams: Sequence[Exam], tokenizer: PreTrainedTokenizerBase, texts: Sequence[int]) -> None:
    """Say what is left to do. The model and its teacher also read `texts` of these lengths, which are not stored."""
    model = (panel.teacher or panel.model).model
    readings = [(0, length) for length in texts] * (2 if panel.teacher else 1)
    prompts, stored = list[Prompt](), 0
    for respondent in panel.respondents:
        for exam in exams:
            found = respondent.stored(exam.requests, stop_tokens(respondent.model, tokenizer))
            missing = [request for request, response in zip(exam.requests, found, strict=True) if response is None]
            readings += [(each.start, each.stop) for each in request_tree(respondent.model, missing).walk()]
            prompts += [request for request in missing if isinstance(request, Prompt)]
            stored += len(found) - len(missing)
    read, written = sum(stop - start for start, stop in readings), sum(each.max_new_tokens for each in prompts)
    if read + written < _LONG_WORK:
        return

    architecture = model.architecture
    channels = sum(spec.heads * spec.head_size for spec in architecture.attentions)
    in_layers = max(architecture.active_parameters - architecture.vocab_size * architecture.hidden_size, 1)
    growth, each = 2 * channels / in_layers, _seconds_a_token(model) / world_size()
    reading = sum((stop - start) * (1 + growth * (start + stop) / 2) for start, stop in readings)

    def duration(reply_tokens: float) -> timedelta:
        writing = sum(min(one.max_new_tokens, reply_tokens) * (_WRITING + growth * len(one.tokens)) for one in prompts)
        return timedelta(seconds=round(each * (reading + writing)))

    names = ", ".join(respondent.name for respondent in panel.respondents)
    say(f"To measure ({names}): {read:,} tokens to read, and up to {written:,} to write.")
    say(f"That takes about {duration(_USUAL_REPLY)} here, or {duration(math.inf)} if every reply runs to its limit.")
    if exams:
        reused = f" {stored:,} are there already." if stored else ""
        say(f"Responses are stored as they come, so a stopped run resumes.{reused}")


@torch.no_grad()
def _seconds_a_token(model: Decoder) -> float:
    tokens = min(_TIMED_TOKENS.get(model.device.type, _TIMED_TOKENS["cpu"]), model.architecture.context_limit)
    ids = torch.arange(tokens, device=model.device)[None] % model.architecture.vocab_size
    for _ in range(2):  # the first pass loads the kernels
        started = time.monotonic()
        finite(model.head_inputs(ids))  # which waits for a GPU
    return (time.monotonic() - started) / tokens
