"""Runs a few tokens through a stock class without weights, and refuses attention that our cache would get wrong."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import Cache, DynamicCache, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import DynamicCompressedLayer

from regraft.errors import UserError
from regraft.stock.cache import recurrent_states, replaceable
from regraft.stock.mask import Mask, read
from regraft.stock.router import Call, Route, Router, eager_attention
from regraft.stock.weightless import Weightless

_TOKENS = 3
_LOGIT_SPREAD = 8  # wide enough for a soft cap of 50 to show
_SPARSE = "it picks tokens with a sparse indexer"
_OPTIONS = {"position_bias": "it adds a position bias to its scores", "indices": _SPARSE, "block_indices": _SPARSE}


class Unsupported(Exception):
    """The reason, as a clause."""


class _Answered(Exception):
    """Ends a pass that has shown what it was run for."""


@dataclass
class Traced:
    """One layer's attention."""

    path: str
    call: Call
    donor: int | None
    window: int | None
    chunked: bool
    output: str | None = None


@dataclass
class Trace:
    model: PreTrainedModel
    stack: str = ""
    attention: dict[int, Traced] = field(default_factory=dict)
    cache: Any = None
    continues_in_chunks: bool = True
    _writes: list[tuple[int, Tensor, Tensor]] = field(default_factory=list)
    """Each update of the cache: the layer, and the keys and values that came back."""
    _topks: list[tuple[int, int]] = field(default_factory=list)
    _ran: set[nn.Module] = field(default_factory=set)

    def routing(self, text: PreTrainedConfig) -> tuple[int, int]:
        """Return the number of routed experts, and how many a token uses. A router may first pick groups of them."""
        stated = getattr(text, "num_local_experts", 0) or 0, getattr(text, "num_experts_per_tok", 0) or 0
        return max(self._topks, default=stated)

    def run(self) -> None:
        paths = {module: path for path, module in self.model.named_modules()}
        modules = [each for each in paths if eager_attention(each) and hasattr(each, "config")]
        router = Router([each for each in paths if isinstance(each, PreTrainedModel)], modules)
        router.routes = {each: Route(0, None, partial(self._attend, paths[each]), self._watch) for each in modules}
        hooks = [module.register_forward_hook(partial(self._left, path)) for module, path in paths.items()]
        usual = self.model._supports_default_dynamic_cache() if self.model.can_generate() else True
        output = self._feed(DynamicCache(config=self.model.config) if usual else None, self._note_topk)
        for hook in hooks:
            hook.remove()

        if not self.attention:
            raise Unsupported("none of its layers uses transformers' attention interface")
        if {layer for layer, *_ in self._writes} - self.attention.keys():
            raise Unsupported("some of its layers do not use transformers' attention interface")
        if any(paths[each].startswith(f"{self.stack}.") for each in modules if each not in self._ran):
            raise Unsupported("it has cross-attention")
        if self.model.get_output_embeddings() is not None and getattr(output, "cache", None) is None:
            raise Unsupported("it keeps its state outside its cache")
        router.routes = {each: Route(0, None, lambda call: call.raw_q) for each in modules}
        self.continues_in_chunks = self._reads_states()

    def states(self, layer: int) -> list[Tensor]:
        """Return the recurrent states that the cache has for a layer. A family's own class may keep them in a list."""
        own = [each[layer] for each in vars(self.cache).values() if isinstance(each, list) and layer < len(each)]
        held = [x for each in own for x in (*recurrent_states(each), each)]
        return [x for x in held if isinstance(x, Tensor)]

    def _feed(self, cache: Cache | None, watch: Callable[[Any, tuple[Any, ...]], None]) -> Any:
        with torch.no_grad(), Weightless(watch):
            return self.model(input_ids=torch.arange(_TOKENS)[None] + 5, cache=cache, use_cache=True)

    def _note_topk(self, op: Any, args: tuple[Any, ...]) -> None:
        """A top-k is how a router shows itself."""
        if op is torch.ops.aten.topk.default:
            self._topks.append((args[0].shape[-1], args[1]))

    def _reads_states(self) -> bool:
        """Whether a second pass of several tokens reads the first recurrent layer's state. Some start from zeros."""
        unread = {id(x): x for x in next(filter(None, map(recurrent_states, self.cache.layers)), [])}

        def note(op: Any, args: tuple[Any, ...]) -> None:
            for each in tree_leaves(args[1:] if op is torch.ops.aten.copy_.default else args):
                unread.pop(id(each), None)
            if not unread:
                raise _Answered

        if unread:
            with suppress(_Answered):
                self._feed(self.cache, note)
        return not unread

    def _watch(self, cache: Cache) -> None:
        if self.cache is None:
            self.cache, cache.update = cache, partial(self._update, cache.update)

    def _update(self, update: Any, k: Tensor, v: Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
        k, v = update(k, v, layer, *args, **kwargs)
        self._writes.append((layer, k, v))
        return k, v

    def _left(self, path: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self._ran.add(module)
        latest = next(reversed(self.attention.values()), None)
        is_linear = getattr(getattr(module, "weight", None), "ndim", 0) == 2 and args and isinstance(output, Tensor)
        if latest and latest.output is None and is_linear:
            _, heads, _, size = latest.call.raw_q.shape
            inside = path.startswith(f"{self.stack}.{next(reversed(self.attention))}.")
            if inside and (args[0].shape[-1], output.shape[-1]) == (heads * size, latest.call.hidden.shape[-1]):
                latest.output = path

    def _attend(self, path: str, call: Call) -> Tensor:
        place = re.match(r"(.*?)\.(\d+)\.", path)
        if place is None or self.stack not in ("", place[1]):
            raise Unsupported("its attention is not in one list of decoder layers")
        self.stack, layer = place[1], int(place[2])
        if layer in self.attention:
            raise Unsupported("a layer attends more than once for each token")
        _check_call(call, self.model.config.get_text_config(decoder=True).hidden_size)
        donor = self._donor(call, layer)
        holder = self.cache.layers[layer if donor is None else donor]
        if not replaceable(holder):
            raise Unsupported(f"its layers keep more than keys and values, in a {type(holder).__name__}")
        window = call.mask.arguments.get("local_size") or getattr(holder, "sliding_window", None)
        self.attention[layer] = Traced(path, call, donor, window, _is_chunked(call.mask))
        return torch.zeros_like(call.raw_q)

    def _donor(self, call: Call, layer: int) -> int | None:
        sources = [index for index, k, v in self._writes if k is call.k and v is call.v]
        if not sources:
            raise Unsupported("it changes its keys or values after caching them, as latent attention does")
        if sources[0] == layer:
            return None
        if sources[0] not in self.attention or self.attention[sources[0]].call.mask.shared is not call.mask.shared:
            raise Unsupported("its cache has no entry of its own for each layer")
        return sources[0]


def trace(model_class: Any, config: PreTrainedConfig) -> Trace:
    """Build the class on the meta device, and run it. `config` is changed."""
    try:
        with torch.device("meta"):
            options = {"attn_implementation": "eager", "experts_implementation": "eager"}
            run = Trace(model_class._from_config(config, dtype=torch.bfloat16, **options).eval())
        if not any(eager_attention(each) for each in run.model.modules()):
            raise Unsupported("none of its layers uses transformers' attention interface")
        run.run()
        # Layers of one class run one formula, and only their options could tell them apart.
        for call in {(type(c.module), c.softcap): c for c in (each.call for each in run.attention.values())}.values():
            _check_formula(call)
    except Unsupported:
        raise
    except ImportError as error:
        raise UserError(f"A {config.model_type} model cannot be built. {' '.join(str(error).split())}") from error
    except Exception as error:
        if re.search(r"\bMask\b", str(error)):
            raise Unsupported("it computes with its attention mask, as ALiBi and dynamic masks do") from error
        first_line = str(error).strip().partition("\n")[0].rstrip(".")
        raise Unsupported(f"it does not run on text alone ({type(error).__name__}: {first_line})") from error
    return run


def _check_call(call: Call, hidden_size: int) -> None:
    for name, reason in _OPTIONS.items():
        if name in call.options and (call.options[name] is not None or name != "position_bias"):
            raise Unsupported(reason)
    if call.cache is None:
        raise Unsupported("it keeps no KV cache")
    if not isinstance(call.cache, DynamicCache):
        raise Unsupported("it has cross-attention")
    if any(isinstance(layer, DynamicCompressedLayer) for layer in call.cache.layers):
        raise Unsupported(_SPARSE)
    if call.v.shape != call.k.shape:
        raise Unsupported("its values have another size than its keys, as in latent attention")
    if call.hidden.shape != (1, _TOKENS, hidden_size) or call.k.shape[2] != _TOKENS:
        raise Unsupported("its attention reads more than one hidden state for each token")
    if not isinstance(call.mask, Mask):
        raise Unsupported("it builds its own attention mask")
    try:
        causal = read(call.mask, None, call.mask.arguments.get("local_size")).last_seen is None
    except UserError:
        causal = False
    if not causal:
        raise Unsupported("its attention is not causal, as in an encoder")


def _is_chunked(mask: Mask) -> bool:
    """Whether the first query past the mask's size is the first of a chunk, and so sees no earlier key."""
    size = mask.arguments.get("local_size")
    if size is None or size != getattr(mask.arguments["config"], "attention_chunk_size", None):
        return False
    row, query = torch.tensor(0), torch.tensor(size)
    return not mask.arguments["mask_function"](row, row, query, query - 1)


def _check_formula(call: Call) -> None:
    """Compare the module's own eager attention with the formula that our kernels compute, on random inputs."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(x.shape, generator=generator) for x in (call.raw_q, call.k, call.v))
    q *= _LOGIT_SPREAD / (call.scale * q.shape[3] ** 0.5)
    eager = eager_attention(call.module)
    assert eager is not None
    with torch.no_grad(), Weightless():
        theirs = eager(call.module, q, k, v, torch.zeros(1, 1, _TOKENS, _TOKENS), **call.options)[0].transpose(1, 2)
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        logits = q @ k.mT * call.scale
        if call.softcap:
            logits = call.softcap * (logits / call.softcap).tanh()
        log_sums = logits.logsumexp(dim=3, keepdim=True)
        if call.sink_logits is not None:
            log_sums = log_sums.logaddexp(call.sink_logits.float().view(-1, 1, 1))
        if not torch.allclose(theirs.float(), (logits - log_sums).exp() @ v, atol=1e-3):
            raise Unsupported("its attention is more than a softmax with a scale, a soft cap and sink logits")
