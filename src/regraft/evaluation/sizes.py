"""How much an evaluation measures."""

from pydantic import Field

from regraft.schema import Count, Size, Strict

_SHORTEST = 128


class Sizes(Strict):
    """The defaults suit a small model on a CPU.

    Besides its replies, each model reads tokens + long_texts · max(lengths) + (depths + key_rows) · sum(lengths).
    """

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

    def within(self, limit: int) -> "Sizes":
        return self.model_copy(update={"lengths": tuple(sorted({min(length, limit) for length in self.lengths}))})


def lengths_up_to(context: int) -> tuple[int, ...]:
    """`context`, and each quarter of the one before down to a few hundred tokens."""
    lengths = [context]
    while lengths[0] // 4 > _SHORTEST:
        lengths.insert(0, lengths[0] // 4)
    return tuple(lengths)
