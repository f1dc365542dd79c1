"""What each stage reads, and what is held out from all of them."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from regraft.data.batches import Batch, Piece
from regraft.data.calibration import calibration_texts
from regraft.data.generation_files import write_rows
from regraft.data.sources import DataSource, mixed_in
from regraft.data.stream import TokenStream
from regraft.execution.ranks import on_first_rank
from regraft.training.config import OnPolicyStage, Stage, TrainingConfig

_SPARE_TEXTS = 3  # some are held out
_MOST_TEXTS = 4096  # one rank writes them all


def with_long_texts(
    sources: Sequence[DataSource],
    data: Sequence[DataSource],
    tokenizer: PreTrainedTokenizerBase,
    stages: Sequence[Stage],
    share: float,
    path: Path,
    seed: int,
) -> list[DataSource]:
    """`sources` and, for `share` of the tokens, calibration texts that each fill a row. Some hold the user's `data`.

    They are written to `path`, unless a stopped run has left them there.
    """

    def write() -> None:
        length, tokens = max(stage.length for stage in stages), share * sum(stage.tokens for stage in stages)
        supply = calibration_texts(tokenizer, length, "train", f"training {seed}", data, chats=False)
        texts = islice(supply, min(round(tokens) // length, _MOST_TEXTS) + _SPARE_TEXTS)
        write_rows(path, [{"text": tokenizer.decode(text.tokens, skip_special_tokens=True)} for text in texts])

    on_first_rank(lambda: None if path.exists() else write())
    return mixed_in(sources, path, share)


class Streams:
    """Stages that read the same rows share a stream, so that each goes on to documents that the last has not seen."""

    def __init__(self, config: TrainingConfig, tokenizer: PreTrainedTokenizerBase, generations: Path | None) -> None:
        self._config, self._tokenizer = config, tokenizer
        self._sources = [self._sources_of(stage, generations) for stage in config.stages]
        kinds = [(self._sources[number], stage.length, stage.loss_on) for number, stage in enumerate(config.stages)]
        self._firsts = [kinds.index(kind) for kind in kinds]
        self._open: dict[int, TokenStream] = {}

    def __getitem__(self, number: int) -> TokenStream:
        first = self._firsts[number]
        if first not in self._open:
            stage, seed = self._config.stages[first], self._config.seed * 1000 + first
            self._open[first] = TokenStream(
                self._sources[first], self._tokenizer, length=stage.length, loss_on=stage.loss_on, seed=seed
            )
        return self._open[first]

    def check(self, numbers: Iterable[int]) -> None:
        """Refuse now if one of these stages would have nothing to supervise."""
        for number in numbers:
            stream = self[number]
            if isinstance(self._config.stages[number], OnPolicyStage):
                start = stream.state_dict()
                stream.prompts(1)
                stream.load_state_dict(start)

    def held_out(self) -> Batch | None:
        """The same rows for every stage and every seed, so that their figures can be compared."""
        config = self._config
        if not config.held_out.tokens:
            return None
        sources = {source.path: source for sources in self._sources for source in sources}
        length = max(2, min(config.held_out.tokens, max(stage.length for stage in config.stages)))
        stream = TokenStream(
            config.held_out.data or sources.values(), self._tokenizer, length=length, split="held_out", repeat=False
        )
        rows = max(1, config.held_out.tokens // length)
        if not config.long_texts or config.held_out.data:
            return stream.take(rows)
        # The data's own rows may fit inside the windows, and the long texts that are trained on share their documents.
        texts = islice(calibration_texts(self._tokenizer, length, "held_out", "training"), max(rows - 1, 1))
        long = Batch.from_rows([[Piece.scoring_last(text.tokens, length // 2)] for text in texts], length)
        own = stream.take(1)
        return Batch(*map(torch.cat, zip(vars(long).values(), vars(own).values(), strict=True)))

    def state_dict(self) -> dict[int, Any]:
        return {first: stream.state_dict() for first, stream in self._open.items()}

    def load_state_dict(self, state: dict[int, Any]) -> None:
        for first, saved in state.items():
            self[first].load_state_dict(saved)

    def _sources_of(self, stage: Stage, generations: Path | None) -> Sequence[DataSource]:
        data, share = self._config.data, self._config.generated.share
        if generations is None or not self._config.reads_generations(stage):
            return stage.data or data
        return tuple(mixed_in(data, generations, share))
