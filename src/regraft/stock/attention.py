"""A stock layer's attention over the compressed cache."""

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.masking_utils import find_packed_sequence_indices

from regraft.errors import UserError
from regraft.kernels.streams import Scorer
from regraft.mixers.attention.compressed import CompressedCache
from regraft.mixers.span import Padding, Span
from regraft.stock.cache import CompressedLayer, Tokens, compressed_layer
from regraft.stock.mask import Mask, Reading, read
from regraft.stock.router import Call

_REFUSED_OPTIONS = {
    "output_attentions": "it never holds the attention weights",
    "return_shared_kv_states": "it has no exact keys and values to share with a drafting model",
}


class _Pass(NamedTuple):
    """What a layer leaves for those that share its keys and values."""

    reading: Reading
    scores: Tensor | Scorer
    held: CompressedLayer | None


@dataclass(frozen=True)
class CompressedAttention:
    """The handler of one layer, and of the later layers that read its keys and values."""

    layer: int
    compressor: CompressedCache
    window: int | None
    last_reader: int
    """The layer that stores the tokens, since the others must still find the cache as it was. Usually `layer`."""

    def before(self, cache: Cache) -> None:
        compressed_layer(cache, self.layer, self.compressor).expected = True

    def __call__(self, call: Call) -> Tensor:
        reading, scores, held = self._begin(call) if call.donor is None else self._join(call)
        padding, span, last_seen, real = reading
        q, k, v = (x.to(real.device, call.v.dtype) for x in (call.q, call.k, call.v))
        # Readers may be run on the last tokens alone.
        skipped = k.shape[2] - q.shape[2]
        q = nn.functional.pad(q, (0, 0, skipped, 0)) if skipped else q
        tokens, stores = Tokens(k, v, scores), call.layer == self.last_reader
        if held is not None and stores:
            held.advance(tokens, real)
        mixed = self.compressor.attend_scored(
            padding.to_right(q.transpose(1, 2)).transpose(1, 2),
            *tokens.to_right(padding),
            span,
            None if held is None else held.state,
            sink_logits=None if call.sink_logits is None else call.sink_logits.to(real.device),
            softcap=call.softcap,
            last_seen=last_seen,
            store=stores,
        )
        return padding.restore(mixed.transpose(1, 2))[:, skipped:].transpose(1, 2).to(call.v.device)

    def _begin(self, call: Call) -> _Pass:
        for option, reason in _REFUSED_OPTIONS.items():
            if call.options.get(option):
                raise UserError(f"A compressed cache cannot give {option}: {reason}.")
        held = None if call.cache is None else call.cache.layers[self.layer]
        cached = None if held is None else held.real
        past, device = 0 if cached is None else cached.shape[1], call.k.device
        mask = call.mask
        if not isinstance(mask, Mask):
            mask = Mask.of(mask, call.raw_q, past, past + call.k.shape[2])
        if (key := (past, self.window, device)) not in mask.shared:
            mask.shared[key] = _moved(read(mask, cached, self.window), device)
            _check_documents(call, mask.shared[key])
        reading = mask.shared[key]

        if self.compressor.scorer.device != device:
            with torch.inference_mode(False):
                self.compressor.to(device)
        hidden, has_readers = call.hidden.to(device), self.last_reader != self.layer
        if not has_readers and reading.padding.order is None and not (held and held.record_past):
            return _Pass(reading, Scorer(hidden, self.compressor.scorer), held)  # nothing else needs the scores
        indices = reading.padding.restore(reading.span.document_indices)
        begun = _Pass(reading, self.compressor.scores(hidden, call.k, call.v, indices), held)
        if has_readers:
            mask.shared[self.layer] = begun
        return begun

    def _join(self, call: Call) -> _Pass:
        if not isinstance(call.mask, Mask):
            raise UserError("Compressed layers that share keys and values need attention_mask as [batch, tokens].")
        return call.mask.shared[self.layer]


def _check_documents(call: Call, reading: Reading) -> None:
    if reading.span.starts is not None and call.cache is not None:
        raise UserError("Packed documents cannot be cached. Give each its own row, or pass use_cache=False.")
    if reading.span.starts is None and "flash" in call.implementation and _flash_would_split(call):
        raise UserError("Packed documents need position_ids that restart, no attention_mask, and use_cache=False.")


def _flash_would_split(call: Call) -> bool:
    """Flash attention finds documents by itself, so the mask may not show them."""
    bounds, positions = call.options.get("cu_seq_lens_q"), call.options.get("position_ids")
    if bounds is not None:
        return len(bounds) > len(call.k) + 1
    if positions is None or positions.ndim != 2 or not isinstance(call.mask, Mask) or call.mask.built is not None:
        return False
    return find_packed_sequence_indices(positions) is not None


def _moved(part: Any, device: torch.device) -> Any:
    """Return a reading, or a part of one, on another device of a model that is spread over several."""
    if isinstance(part, Reading):
        return part if part.real.device == device else Reading(*(_moved(each, device) for each in part))
    if isinstance(part, Padding | Span):
        return replace(part, **{field.name: _moved(getattr(part, field.name), device) for field in fields(part)})
    return part.to(device) if isinstance(part, Tensor) else part
