"""How a hybrid is measured, always on the same rows. None of them is trained on or used to rank layers."""

from functools import cached_property
from pathlib import Path
from statistics import fmean

from transformers import PreTrainedTokenizerBase

from regraft.data.batches import IGNORED
from regraft.data.stream import TokenStream
from regraft.execution.weights import Loader
from regraft.selection.result import Effort
from regraft.selection.scorer import Row, Scorer
from regraft.surgery.blueprint import open_model

# The file, its split, the tokens that count, and the rows of 1,024 tokens.
_TEXTS = {
    "maths": ("gsm8k/train.jsonl", "held_out", "replies", 3),
    "chat": ("chat/glaive_sharegpt.json", "all", "replies", 2),
    "prose": ("wikitext2/test.txt", "all", "all", 2),
}


class Judge:
    def __init__(self, loader: Loader, tokenizer: PreTrainedTokenizerBase, data: Path) -> None:
        self._loader, self._tokenizer, self._data = loader, tokenizer, data
        self._teacher = loader.model(loader.base)

    def kl(self, student: Path) -> dict[str, float]:
        """KL(teacher ‖ student) on each kind of text, and their mean. The student's head must be the teacher's."""
        blocks = dict(enumerate(self._loader.model(open_model(student)).blocks))
        found = {name: scorer.score(blocks).kl for name, scorer in self._scorers.items()}
        return found | {"kl": fmean(found.values())}

    @cached_property
    def _scorers(self) -> dict[str, Scorer]:
        scorers, length = {}, min(1024, self._teacher.config.max_position_embeddings)
        for name, (file, split, loss_on, count) in _TEXTS.items():
            stream = TokenStream([self._data / file], self._tokenizer, length=length, split=split, loss_on=loss_on)
            rows = []
            for text in stream.take(count).split(1):
                scored = (text.targets != IGNORED)[text.real].nonzero()[:, 0]
                rows.append(
                    Row(text.input_ids[text.real][None], text.position_ids[text.real][None], scored, scored[:0])
                )
            scorers[name] = Scorer(self._teacher, self._teacher, rows, Effort())
        return scorers
