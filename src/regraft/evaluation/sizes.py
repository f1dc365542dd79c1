"""How much an evaluation measures."""

import math
from collections.abc import Collection

from pydantic import Field

from regraft.schema import Count, Size, Strict

ROW = 1024  # tokens of data in a row; longer contexts are measured on the long texts
_SHORTEST = 128
_SHORTER_AT_LEAST = 1000  # tokens, so that a context still holds its needles


class LongSuite(Strict):
    """The size of the long-context suite."""

    lengths: tuple[Size, ...] = ()  # by default the longest of the evaluation's; each cut to the model's limit
    questions: Count = 64  # at least, at each length, if they fit
    synthetic_length: Count | None = None  # cuts the five contexts that are not real text; 0 leaves them out
    shorter: bool = False  # also asks at about a quarter of the longest length

    @property
    def all_lengths(self) -> list[int]:
        longest = max(self.lengths)
        shorter = max(longest // 4, min(3 * longest // 4, _SHORTER_AT_LEAST))
        return sorted({*self.lengths, shorter} if self.shorter else set(self.lengths))

    def scaled(self, effort: float) -> "LongSuite":
        return self.model_copy(update={"questions": self.questions and max(round(self.questions * effort), 1)})


class Sizes(Strict):
    """The size of each measurement. The defaults suit a small model on a CPU."""

    lengths: tuple[Size, ...] = Field((512, 2048), min_length=1)  # of recall probes, each cut to the model's limit
    tokens: Count = 4096  # of the data, or of the teacher's own text, for KL and perplexity
    long_texts: Count = 2  # of the longest length, for KL by position
    depths: Count = 5  # pass keys at each length, one to a text
    key_rows: Count = 1  # texts with several keys at each length
    replies: Count = 12  # to open prompts
    reply_tokens: Size = 96
    questions: Size = 200  # from each benchmark
    shots: Count | None = None  # solved examples before each; by default none, or an lm-eval task's own number
    answer_tokens: Size = 512  # for a problem that is worked out in writing
    long_suite: LongSuite = LongSuite()
    flags: bool = True  # whether the teacher also answers with an 8-bit and a 4-bit KV cache

    def texts(self, tasks: Collection[str]) -> list[int]:
        """Return the lengths of the texts that a model reads for likelihood and recall, if those are among `tasks`."""
        longest = max(self.lengths)
        likelihood = [ROW] * math.ceil(self.tokens / ROW) + [longest] * self.long_texts if "likelihood" in tasks else []
        return likelihood + ([*self.lengths] * (self.depths + self.key_rows) if "recall" in tasks else [])

    def within(self, limit: int) -> "Sizes":
        def cut(lengths: tuple[int, ...]) -> dict[str, object]:
            return {"lengths": tuple(sorted({min(length, limit) for length in lengths}))}

        long_suite = self.long_suite.model_copy(update=cut(self.long_suite.lengths or (max(self.lengths),)))
        return self.model_copy(update=cut(self.lengths) | {"long_suite": long_suite})


def lengths_up_to(context: int) -> tuple[int, ...]:
    """Return `context`, a quarter of it, and so on down to a few hundred tokens, in rising order."""
    lengths = [context]
    while lengths[0] // 4 > _SHORTEST:
        lengths.insert(0, lengths[0] // 4)
    return tuple(lengths)
