"""An export's logits beside its source's. Both run in float32, with one layer in memory at a time."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, logging

from regraft.errors import UserError
from regraft.execution.head import kl_divergence
from regraft.execution.weights import Loader, Streamed
from regraft.exporters.obstacles import running
from regraft.mixers.attention.spec import AttentionSpec
from regraft.surgery.architecture import EMBEDDING, HEAD
from regraft.surgery.blueprint import Blueprint

Read = Callable[[str], np.ndarray]

_TEXT = (
    "A gardener who wants better apples doesn't plant a new tree. She cuts a shoot from a good variety, binds it to "
    "an old trunk and waits for the two to grow together.\n\nIn 2019 she grafted 1,250 trees, and 97% of them bore "
    'fruit. "The roots stay as they were," she says. "Only the branches change."\n\n'
    "def ripe(apples):\n    return [apple for apple in apples if apple.days > 120]\n"
)
_SCORED = 128
_LONGEST_WINDOW_CROSSED = 1024


def compare_logits(source: Blueprint, fields: Mapping[str, Any], read: Read) -> tuple[float, float]:
    """Run the stock class that the config `fields` name, on the tensors that `read` gives.

    Returns the largest difference in a logit, and the mean of KL(source ‖ export) over positions.
    """
    tokens = _probe(source)
    kept = torch.cat([torch.arange(_SCORED - 32), torch.arange(len(tokens) - 32, len(tokens))])
    config = AutoConfig.for_model(**copy.deepcopy(fields))
    with torch.device("meta"):
        stock = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    loader = Loader(source, torch.float32)
    loader.streamed = True
    tokens, kept = tokens[None].to(loader.device), kept.to(loader.device)
    for name, module in list(stock.named_modules()):
        if type(module).__name__.endswith("RotaryEmbedding"):  # its buffers are not in any file
            stock.set_submodule(name, type(module)(module.config).to(loader.device))
    aliases = {HEAD: EMBEDDING} if config.tie_word_embeddings else {}

    def fetch(module: str, key: str) -> nn.Parameter:
        array = np.array(read(aliases.get(f"{module}.{key}", f"{module}.{key}")), np.float32)
        return nn.Parameter(torch.from_numpy(array).to(loader.device), False)

    layers = (f"model.layers.{layer}" for layer in range(len(stock.model.layers)))
    for name in ("model.embed_tokens", *layers, "model.norm", "lm_head"):
        Streamed(stock.get_submodule(name), partial(fetch, name), loader.dtype, loader.device)
    with torch.no_grad(), _quiet():
        models = loader.model(source), stock
        expected, found = (model(tokens, use_cache=False, logits_to_keep=kept).logits[0].double() for model in models)
    kl = kl_divergence(expected.log_softmax(-1), found.log_softmax(-1)).mean().clamp(min=0)
    return float((expected - found).abs().max()), float(kl)


def check_tokenizer(source: Blueprint, folder: Path) -> None:
    """Refuse an export that tokenises otherwise. The same files can, since the model's class picks the tokenizer's."""
    if _encoded(source.folder) != _encoded(folder):
        raise UserError("the stock class would read this model's tokenizer differently, so nothing was written.")


def _probe(source: Blueprint) -> Tensor:
    """The tokens to compare on: some text, and then random tokens until the first have left the window."""
    architecture = source.architecture
    window = max((spec.window_size or 0 for spec in running(architecture, AttentionSpec).values()), default=0)
    length = max(_SCORED, min(window, _LONGEST_WINDOW_CROSSED) + 64)
    tokens = torch.randint(architecture.vocab_size, (length,), generator=torch.Generator().manual_seed(0))
    text = [token for token in _encoded(source.folder) if token < architecture.vocab_size][:length]
    tokens[: len(text)] = torch.tensor(text, dtype=tokens.dtype)
    return tokens


def _encoded(folder: Path) -> list[int]:
    if not (folder / "tokenizer.json").is_file():
        return []
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False).encode(_TEXT)
    except (ValueError, KeyError) as error:
        raise UserError(f"the tokenizer in {folder} cannot be read ({error!r}).") from None


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back transformers' advice on faster kernels, which one short pass does not need."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
