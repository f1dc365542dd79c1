"""The decode loop behind `regraft generate`, teacher generations, evaluation and on-policy training."""

from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from regraft.errors import UserError
from regraft.model.decoder import Decoder, DecoderCache
from regraft.model.device import device_memory
from regraft.model.sampling import NOT_FINITE, Sampler

# A new batch size needs a new fast step, so finished replies leave only once they are this much of the batch.
_IDLE_SHARE = 1 / 8


def stop_tokens(model: Decoder, tokenizer: PreTrainedTokenizerBase | None = None) -> set[int]:
    """Return the tokens that end a reply. A chat model's generation config and tokenizer often name different ones."""
    ids = model.generation_config.eos_token_id
    named = [*(ids if isinstance(ids, list | tuple) else [ids]), None if tokenizer is None else tokenizer.eos_token_id]
    return {token for token in named if token is not None}


def rows_at_once(model: Decoder, context: int) -> int:
    """Return the batch size for decoding: the largest that gains speed on this device, if its KV caches fit."""
    useful, room = 512, device_memory(model.device) // 5
    if model.device.type == "cpu":
        useful, room = 64, min(room, 2 << 30)
    each = model.architecture.cache_bytes(context, model.dtype.itemsize)
    return max(min(useful, room // each), 1)


def complete(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    *,
    temperature: float | None = 0.0,
    seed: int = 0,
    stop: Collection[int] | None = None,
    unfiltered: bool = False,
) -> list[list[int]]:
    """Return each prompt's reply, which ends with its stop token if it reached one. The arguments are `stream`'s."""
    replies: list[list[int]] = [[] for _ in prompts]
    tokens = stream(
        model, prompts, max_new_tokens, temperature=temperature, seed=seed, stop=stop, unfiltered=unfiltered
    )
    for row, token in tokens:
        replies[row].append(token)
    return replies


@torch.no_grad()
def stream(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    *,
    temperature: float | None = 0.0,
    seed: int = 0,
    stop: Collection[int] | None = None,
    unfiltered: bool = False,
    cache: DecoderCache | None = None,
) -> Iterator[tuple[int, int]]:
    """Yield (index of the prompt, token) as each token is made. A finished reply leaves the batch.

    The penalties and filters of the model's generation config apply, unless `unfiltered`. So does its temperature,
    if `temperature` is None. `cache` may hold the start of the prompts, and gains all but the last token of each reply.
    """
    if not all(len(prompt) for prompt in prompts):
        raise UserError("A prompt is empty: the model needs at least one token.")
    if not prompts:
        return
    stop = stop_tokens(model) if stop is None else stop
    device, cache, rows = model.device, model.new_cache() if cache is None else cache, list(range(len(prompts)))
    generator = torch.Generator(device).manual_seed(seed)
    lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
    ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True, padding_side="left").to(device)
    real = torch.arange(ids.shape[1], 0, -1, device=device) <= lengths[:, None]
    mask: Tensor | None = real
    sampler = Sampler(temperature or 0.0) if unfiltered else Sampler.of(model.generation_config, temperature, device)
    # In the history a pad repeats its row's first token, so that the repetition penalty falls on nothing new.
    history = ids.where(real, torch.tensor([prompt[:1] for prompt in prompts], device=device))
    ids = ids[:, cache.columns :]
    finished: set[int] = set()
    for _ in range(max_new_tokens):
        logits = model.last_logits(ids, mask, cache=cache)[:, 0]
        tokens = sampler.choose(logits, history, generator).tolist()
        if NOT_FINITE in tokens:
            raise UserError("The model's output is not finite: its weights are damaged, or overflow in this dtype.")
        for index, token in enumerate(tokens):
            if index not in finished:
                yield rows[index], token
                if token in stop:
                    finished.add(index)
        if len(finished) == len(rows):
            return
        if len(finished) >= _IDLE_SHARE * len(rows):
            going, finished = cache.drop(finished), set()
            rows, tokens = [rows[index] for index in going], [tokens[index] for index in going]
            history = history[going]
        ids, mask = torch.tensor(tokens, device=device)[:, None], None
        if sampler.penalties:
            history = torch.cat([history, ids], dim=1)
