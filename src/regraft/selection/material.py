"""The data that a search or a recipe makes for itself."""

import json
from collections.abc import Sequence
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from regraft.data.generation import generate_data
from regraft.data.sources import DataSource
from regraft.model.loading import load_model, load_tokenizer
from regraft.selection.scorer import long_probe
from regraft.surgery.blueprint import Blueprint

_SPARE_TEXTS = 3  # some are held out
_MOST_TEXTS = 4096  # one rank writes them all


def generate(teacher: Blueprint, path: Path, tokens: int, seed: int) -> int:
    return generate_data(load_model(teacher), load_tokenizer(teacher), path, tokens=tokens, seed=seed)


def write_long_texts(
    tokenizer: PreTrainedTokenizerBase, sources: Sequence[DataSource], path: Path, length: int, tokens: int, seed: int
) -> None:
    """About `tokens` tokens of recall probes, each of which fills a row of `length`.

    They are filled with the data. Made-up prose is what long contexts are measured on, so it is not trained on.
    """
    with path.open("w", encoding="utf-8") as file:
        for number in range(min(tokens // length, _MOST_TEXTS) + _SPARE_TEXTS):
            probe = long_probe(tokenizer, length, sources, "train", hash((seed, 1, number)))
            print(json.dumps({"text": tokenizer.decode(probe.input_ids[0], skip_special_tokens=True)}), file=file)
