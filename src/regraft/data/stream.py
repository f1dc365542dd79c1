"""Sources mixed into one stream of packed rows."""

from typing import Any

from transformers import PreTrainedTokenizerBase

from regraft.data.batches import Batch
from regraft.data.corpus import Corpus, Split, moved_keys
from regraft.data.encoding import Encoder, LossOn
from regraft.data.feed import Feed
from regraft.data.sources import Sources, as_sources
from regraft.data.tally import by_reason
from regraft.errors import UserError


class TokenStream:
    """Rows of `length` tokens, the same for the same arguments, in memory that does not grow with the data.

    Each row comes from one source, and the sources' shares of tokens follow their weights. Which documents are held
    out depends on neither `seed` nor `length`. The stream is endless if `repeat` is set, and otherwise gives each
    document once. With `loss_on="replies"`, plain text still counts in full. With `whole_chats`, plain text and any
    chat that is longer than a row are left out.
    """

    def __init__(
        self,
        sources: Sources,
        tokenizer: PreTrainedTokenizerBase,
        *,
        length: int,
        split: Split = "train",
        loss_on: LossOn = "all",
        seed: int = 0,
        repeat: bool = True,
        whole_chats: bool = False,
    ) -> None:
        if length < 2:
            raise UserError(f"A row must hold at least 2 tokens, not {length}.")
        self.length, self.tokenizer = length, tokenizer
        self._sources = as_sources(sources)
        if not self._sources:
            raise UserError("No data was given.")
        corpora = [source.open() for source in self._sources]
        if loss_on == "replies" and not any(corpus.has_replies for corpus in corpora):
            raise UserError(
                f"There is nothing to supervise: the loss covers replies only, and there are none in {self._names()}. "
                "Add chats or answered questions, or set `loss_on: all`."
            )

        moved = moved_keys(corpora)
        self._feeds = []
        for index, corpus in enumerate(corpora):
            encoder = Encoder(tokenizer, length, loss_on, whole_chats, corpus.tally)
            blocks = corpus.blocks(split, moved, _stride(corpus, encoder))
            self._feeds.append(Feed(blocks, encoder, f"{seed} {index}", repeat))
        barren = [corpus for corpus, feed in zip(corpora, self._feeds, strict=True) if not feed.has_rows()]
        if split != "held_out" and barren:
            raise UserError(_nothing_to_supervise(barren[0], loss_on))
        if len(barren) == len(corpora):
            raise UserError(
                f"There is too little in {self._names()} to hold any of it out for measuring. "
                "Give at least two different rows, or a longer text."
            )

    def take(self, rows: int) -> Batch:
        """The next `rows` rows: fewer only if `repeat` is off and the data has run out."""
        taken = []
        for _ in range(rows):
            if feed := next((feed for feed in self._most_owed_first() if feed.has_rows()), None):
                taken.append(feed.row())
        return Batch.from_rows(taken, self.length)

    def prompts(self, count: int) -> list[list[int]]:
        """Prompts of at most half of `length`: chats up to a reply, and the beginnings of texts."""
        prompts: list[list[int]] = []
        while len(prompts) < count:
            prompt = next(filter(None, (feed.prompt() for feed in self._most_owed_first())), None)
            if prompt is None:
                raise UserError(
                    f"No prompt in {self._names()} fits in {self.length // 2:,} tokens, half of a row. Use longer rows."
                )
            prompts.append(prompt)
        return prompts

    def state_dict(self) -> dict[str, Any]:
        return {"feeds": [feed.state_dict() for feed in self._feeds]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for feed, saved in zip(self._feeds, state["feeds"], strict=True):
            feed.load_state_dict(saved)

    def _most_owed_first(self) -> list[Feed]:
        # Counting half of the coming row keeps a light source from taking the first turn.
        pairs = zip(self._feeds, self._sources, strict=True)
        return [feed for feed, _ in sorted(pairs, key=lambda pair: (pair[0].tokens + self.length / 2) / pair[1].weight)]

    def _names(self) -> str:
        return ", ".join(source.path for source in self._sources)


def _nothing_to_supervise(corpus: Corpus, loss_on: LossOn) -> str:
    needed = "a reply" if loss_on == "replies" else "two tokens or more"
    sentences = [f"There is nothing to supervise in {corpus.name}: it has no usable document with {needed}."]
    if corpus.tally.skipped:
        sentences.append(f"Rows skipped: {by_reason(corpus.tally.skipped)}.")
    if loss_on == "replies" and corpus.has_replies:
        sentences.append("A reply is scored only in a row whose `length` holds its prompt too.")
    return " ".join(sentences)


def _stride(corpus: Corpus, encoder: Encoder) -> int:
    """The bytes of running text between excerpts: a little less than a row holds, so that little falls between."""
    if not corpus.texts:
        return 1
    text = max(corpus.texts, key=lambda text: text.size)
    sample = b"".join(text.read(start, start + 1024) for start in range(0, text.size, max(text.size // 16, 1024)))
    return max(round(0.9 * encoder.length * encoder.bytes_per_token(sample)), 4)
