"""Calibration texts made of the user's own prompts, whole, each with the teacher's reply.

Prompts that begin alike share a text, so that their document is read once. The first stands as it is in use, and the
others follow it as further turns of the chat. A long reply, such as a reasoning trace, is a text of its own.
"""

from collections.abc import Iterator, Sequence

from transformers import PreTrainedTokenizerBase

from regraft.data.calibration import CalibrationText
from regraft.data.chat import ChatFormat, encode, shared_start
from regraft.data.traces import Exchange, trace_text

QUESTION_TOKENS = 600
"""The most that follow a text's first prompt. Their gradients are held, and they make the document seem older."""
_LONGEST_OPENING = 32  # tokens of a question that may be taken back from the common start
_ASKED, _ANSWERED = "\ufdd0", "\ufdd1"  # Unicode reserves these for a program's internal use


def prompt_texts(tokenizer: PreTrainedTokenizerBase, exchanges: Sequence[Exchange]) -> Iterator[CalibrationText]:
    """Yield texts that hold each exchange once. Each begins with the earliest exchange that is left."""
    opening, waiting = _next_turn(tokenizer), list(exchanges)
    while waiting:
        first, *others = waiting
        if len(first.reply) > QUESTION_TOKENS:
            yield trace_text(*first)
            waiting = others
            continue
        tokens, waiting = first.prompt + first.reply, []
        answers = list(range(len(first.prompt) - 1, len(tokens) - 1))
        for each in others:
            common = _line_start(tokenizer, each.prompt, shared_start(first.prompt, each.prompt))
            turn = opening + each.prompt[common:]
            added = len(turn) + len(each.reply)
            if len(turn) > common or len(tokens) + added > len(first.prompt) + QUESTION_TOKENS:
                waiting.append(each)
                continue
            answers += range(len(tokens) + len(turn) - 1, len(tokens) + added - 1)
            tokens += turn + each.reply
        yield CalibrationText(tokens, len(first.prompt), answers, "own prompts")


def _next_turn(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the tokens between a reply, with the token that ends it, and the user's next words."""
    chat = [("user", "Hello."), ("assistant", _ANSWERED), ("user", _ASKED), ("assistant", "Yes.")]
    text = ChatFormat(tokenizer).render([{"role": role, "content": content} for role, content in chat])[-1].text
    between = encode(tokenizer, text.partition(_ANSWERED)[2].partition(_ASKED)[0])
    return between[1:] if between and between[0] in tokenizer.added_tokens_decoder else between


def _line_start(tokenizer: PreTrainedTokenizerBase, prompt: list[int], common: int) -> int:
    """Go back from `common` to the start of its line or turn, since two questions often open with the same words."""
    for at in range(common, max(common - _LONGEST_OPENING, 0), -1):
        if "\n" in (last := tokenizer.decode(prompt[at - 1 : at])) or last in tokenizer.all_special_tokens:
            return at
    return max(common - _LONGEST_OPENING, 0)
