"""A reasoning model's own traces, as calibration texts.

Such a model fills its cache mostly with what it has written, and goes back to its problem and to its early steps.
No text that it merely reads shows which of those tokens it needs.
"""

from collections.abc import Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from regraft.data.calibration import CalibrationText
from regraft.data.chat import ChatFormat
from regraft.data.seeds.templates import hard_problem
from regraft.model.decoder import Decoder
from regraft.model.decoding import rows_at_once, stop_tokens, stream
from regraft.terminal import progress

TRACES = 6
"""So many of the longest are used. Half are for the fit and the damage table, and half are held out."""
KIND = "reasoning"

WRITTEN_TRACES = 2 * TRACES  # some end early, and a decode step reads all the weights whatever the batch
_TEMPERATURE = 0.6  # greedy traces loop
_ANSWER_TOKENS = 128


class Exchange(NamedTuple):
    prompt: list[int]
    reply: list[int]


def write_traces(
    teacher: Decoder, tokenizer: PreTrainedTokenizerBase, length: int, context: int, seed: int
) -> list[Exchange]:
    """Return the teacher's replies to built-in problems, longest first.

    A reply has at most `length` tokens, and with its prompt at most `context`.
    """
    chat, stop = ChatFormat(tokenizer), stop_tokens(teacher, tokenizer)
    prompts = (
        chat.prompt([{"role": "user", "content": hard_problem(number, seed)}]) for number in range(WRITTEN_TRACES)
    )
    exchanges = [Exchange(prompt, []) for prompt in prompts if len(prompt) <= context // 2]
    longest = max((len(each.prompt) for each in exchanges), default=0)
    length = min(length, context - longest)
    rows = rows_at_once(teacher, longest + length)
    with progress("Having the teacher reason", len(exchanges) * length, "tokens") as shown:
        for first in range(0, len(exchanges), rows):
            batch = exchanges[first : first + rows]
            asked = [each.prompt for each in batch]
            for row, token in stream(teacher, asked, length, temperature=_TEMPERATURE, seed=seed, stop=stop):
                batch[row].reply.append(token)
                shown.advance(1 + length - len(batch[row].reply) if token in stop else 1)
    return sorted(exchanges, key=lambda each: -len(each.reply))


def trace_text(prompt: Sequence[int], reply: Sequence[int]) -> CalibrationText:
    """The reply's last tokens count as its answer, and those before them as text."""
    tokens = [*prompt, *reply]
    start = len(tokens) - min(_ANSWER_TOKENS, len(reply) // 2)
    return CalibrationText(tokens, start, list(range(start - 1, len(tokens) - 1)), KIND)
