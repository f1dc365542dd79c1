"""Recall probes: numbers noted somewhere in a long text, and asked for at its end."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from regraft.data.batches import IGNORED, Batch, Piece
from regraft.data.chat import opening_tokens, shared_start
from regraft.data.corpus import Split
from regraft.data.long_texts import long_tokens
from regraft.data.sources import Sources
from regraft.errors import UserError

# A note, and the words that call it back. The wording varies, so that training on probes teaches no one phrase.
_WORDINGS = (
    ("The code for the {thing} is {key}.", "The code for the {thing} is"),
    ("Note that the {thing} opens with {key}.", "As noted, the {thing} opens with"),
    ("The {thing} has serial number {key}.", "Again, the {thing} has serial number"),
    ("Do not forget: the {thing} PIN is {key}.", "The {thing} PIN is"),
    ("The {thing} was registered as number {key}.", "The {thing} was registered as number"),
    ("For the {thing}, dial {key}.", "For the {thing}, dial"),
    ("The combination of the {thing} is {key}.", "The combination of the {thing} is"),
    ("Important: the {thing} ID is {key}.", "Remember, the {thing} ID is"),
)
_THINGS = "safe gate locker vault garage archive elevator warehouse mailbox office cabin tunnel".split()  # noqa: SIM905
_TOKENS_A_KEY, _MOST_KEYS = 256, 4


class Probe(NamedTuple):
    tokens: list[int]
    answers: list[range]  # where in `tokens` each key is asked back, in the order of the depths

    def piece(self) -> Piece:
        """The probe with its loss on the answers alone."""
        targets = [IGNORED] * len(self.tokens)
        for answer in self.answers:
            targets[answer.start - 1 : answer.stop - 1] = self.tokens[answer.start : answer.stop]
        return Piece(self.tokens, targets)


def make_probe(
    tokenizer: PreTrainedTokenizerBase, filler: Sequence[int], depths: Sequence[float], generator: random.Random
) -> Probe | None:
    """A probe as long as `filler`, with a key at each of `depths` (0 is the start), or None if they do not fit."""

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False).input_ids

    note, cue = generator.choice(_WORDINGS)
    things, keys = generator.sample(_THINGS, len(depths)), generator.sample(range(10_000, 100_000), len(depths))
    notes = [encode(f"\n{note.format(thing=thing, key=key)}\n") for thing, key in zip(things, keys, strict=True)]

    ending: list[int] = []
    answers = [range(0)] * len(depths)
    for index in generator.sample(range(len(depths)), len(depths)):
        question = f"\n{cue.format(thing=things[index])}"
        answered = encode(f"{question} {keys[index]}")
        asked = shared_start(encode(question), answered)
        answers[index] = range(len(ending) + asked, len(ending) + len(answered))
        ending += answered

    opening = len(opening_tokens(tokenizer))
    room = len(filler) - len(ending) - sum(map(len, notes))
    if room < opening:
        return None
    tokens = list(filler[:room])
    for depth, written in sorted(zip(depths, notes, strict=True), reverse=True):
        at = opening + round(depth * (room - opening))
        tokens[at:at] = written
    return Probe(tokens + ending, [range(len(tokens) + span.start, len(tokens) + span.stop) for span in answers])


def even_depths(count: int) -> list[float]:
    """The middles of `count` equal parts of a text."""
    return [round((index + 0.5) / count, 4) for index in range(count)]


def long_probe(tokenizer: PreTrainedTokenizerBase, length: int, filler: Sources, split: Split, seed: int) -> Batch:
    """One probe of `length` tokens, with as many keys as suit that, scored on the answers.

    Without `filler`, its text is made up. Another `split` or `seed` gives other keys.
    """
    keys = max(min(length // _TOKENS_A_KEY, _MOST_KEYS), 1)
    text = next(long_tokens(tokenizer, length, filler, split, seed))
    probe = make_probe(tokenizer, text, even_depths(keys), random.Random(f"{seed} {split} {length} {keys}"))
    if probe is None:
        raise UserError(f"{length:,} tokens are too few for a recall probe with {keys} key(s). Use longer rows.")
    return Batch.from_rows([[probe.piece()]], length)
