"""How a hybrid is measured, always on the same rows. None of them is trained on or used to rank layers."""

from functools import cached_property
from pathlib import Path
from statistics import fmean

from transformers import PreTrainedTokenizerBase

from regraft.data.batches import Batch
from regraft.data.stream import TokenStream
from regraft.evaluation.divergence import compare
from regraft.execution.weights import Loader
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
        """KL(teacher ‖ student) on each kind of text, and their mean."""
        model = self._loader.model(open_model(student))
        found = {name: compare(model, self._teacher, rows).kl.value for name, rows in self._rows.items()}
        return found | {"kl": fmean(found.values())}

    @cached_property
    def _rows(self) -> dict[str, list[Batch]]:
        rows, length = {}, min(1024, self._teacher.config.max_position_embeddings)
        for name, (file, split, loss_on, count) in _TEXTS.items():
            stream = TokenStream([self._data / file], self._tokenizer, length=length, split=split, loss_on=loss_on)
            rows[name] = list(stream.take(count).split(1))
        return rows
