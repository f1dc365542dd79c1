"""A layer whose KV heads have caches of their own kinds and sizes. Its heads still share one set of projections."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.linear import ReplicatedLinear

from regraft.mixers.attention.spec import NO_SINK, SINK_LOGITS, AttentionSpec
from regraft.mixers.per_head.spec import PerHeadSpec
from regraft.mixers.spec import MixerSpec
from regraft.vllm.attention import rotation
from regraft.vllm.bounded import BoundedAttention
from regraft.vllm.layout import Head
from regraft.vllm.pool import Pool
from regraft.vllm.recurrent import Recurrent


class ByHead(nn.Module):
    """Each rank runs the heads that were dealt to it, and the outputs are summed."""

    def __init__(self, spec: MixerSpec, layer: int, pools: Mapping[int, Pool], config: VllmConfig, prefix: str) -> None:
        super().__init__()
        alike = defaultdict(list)
        for head in (head for pool in pools.values() for head in pool.heads if head.layer == layer):
            alike[head.spec.heads, head.spec.head_size, head.spec.rotary, head.spec.qk_norm].append(head)
        self.grouped = isinstance(spec, PerHeadSpec)
        self.sets = {
            f"set{number}": HeadSet(heads, pools[heads[0].spec.head_size], config, f"{prefix}.set{number}")
            for number, heads in enumerate(alike.values())
        }
        self.recurrent = {
            f"group{number}": Recurrent(member, config, f"{prefix}.group{number}")
            for number, member in enumerate(spec.members)
            if not isinstance(member, AttentionSpec)
        }
        for name, part in (self.sets | self.recurrent).items():
            self.add_module(name, part)

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        outputs = [each(positions, hidden_states) for each in self.sets.values()]
        outputs += [each.own_share(hidden_states) for each in self.recurrent.values()]
        return get_tp_group().all_reduce(sum(outputs[1:], outputs[0]) if outputs else torch.zeros_like(hidden_states))

    def load_share(self, name: str, weight: Tensor) -> list[str]:
        """Keep this rank's share of one of the mixer's tensors. Returns the names of the parameters that it is in."""
        _, member, name = name.split(".", 2) if self.grouped else ("", "0", name)
        if recurrent := self.recurrent.get(f"group{member}"):
            return [f"group{member}.{own}" for own in recurrent.load_share(name, weight)]
        return [f"{part}.{own}" for part, each in self.sets.items() for own in each.load(int(member), name, weight)]


class HeadSet(nn.Module):
    """KV heads that are projected and rotated alike. The full ones come first."""

    def __init__(self, heads: Sequence[Head], pool: Pool, config: VllmConfig, prefix: str) -> None:
        super().__init__()
        model, spec, count = config.model_config, heads[0].spec, len(heads)
        self.heads, self.size, self.shared = heads, spec.head_size, spec.heads
        hidden, queries = model.hf_config.hidden_size, count * spec.heads * spec.head_size
        self.widths = [queries, count * self.size, count * self.size]
        biased = {name: any(head.spec.bias(each) for head in heads for each in name) for name in ("qkv", "o")}
        self.qkv_proj = ReplicatedLinear(hidden, sum(self.widths), biased["qkv"], return_bias=False)
        self.o_proj = ReplicatedLinear(queries, hidden, biased["o"], return_bias=False)
        for parameter in self.parameters():
            parameter.data.zero_()
        self.epsilon = spec.qk_norm.epsilon if spec.qk_norm else None
        self.rotary_emb = rotation(spec.rotary, self.size, model.max_model_len, model.dtype) if spec.rotated else None
        self.full = nn.ModuleList(pool.full[head.place] for head in heads if not head.spec.bounded)
        bounded = heads[len(self.full) :]
        self.bounded = BoundedAttention(bounded, pool, f"{prefix}.bounded") if bounded else None

        # What a head lacks is left at a value that does nothing.
        self.q_norm, self.k_norm = torch.ones(2, count, 1, self.size)
        self.sink_logits = torch.full((count, self.shared), NO_SINK, dtype=torch.float32)

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        q, k, v = self.qkv_proj(hidden_states).split(self.widths, dim=-1)
        if self.epsilon:
            q, k = self._normed(q, self.q_norm), self._normed(k, self.k_norm)
        count, first = len(self.heads), len(self.full)
        if self.rotary_emb is not None:
            q, k = self.rotary_emb(positions, q, k)
        q, k, v = (x.unflatten(1, (count, -1)) for x in (q, k, v))
        mixed = [attention(q[:, n], k[:, n], v[:, n]) for n, attention in enumerate(self.full)]
        if self.bounded is not None:
            mixed.append(self.bounded(*(x[:, first:] for x in (q, k, v)), self.sink_logits[first:]))
        return self.o_proj(torch.cat(mixed, dim=1) if len(mixed) > 1 else mixed[0])

    def load(self, member: int, name: str, weight: Tensor) -> list[str]:
        module, _, kind = name.partition(".")
        places = [(place, head) for place, head in enumerate(self.heads) if head.member == member]
        for place, head in places:
            if module in ("q_proj", "k_proj", "v_proj"):
                rows = getattr(self.qkv_proj, kind).data.split(self.widths)["qkv".index(module[0])]
                own = rows.unflatten(0, (len(self.heads), -1))[place]
                own.copy_(weight.split(len(own))[head.kv_head])
            elif name == "o_proj.weight":
                own = self.o_proj.weight.data.unflatten(1, (len(self.heads), -1))[:, place]
                own.copy_(weight.split(own.shape[1], dim=1)[head.kv_head])
            elif name == "o_proj.bias":  # it goes with its member's first head
                self.o_proj.bias.data += weight.to(self.o_proj.bias) * (head.kv_head == 0)
            elif name == SINK_LOGITS:
                self.sink_logits[place] = weight.split(self.shared)[head.kv_head]
            else:
                getattr(self, module)[place] = weight
        filled = {"q_proj": "qkv_proj", "k_proj": "qkv_proj", "v_proj": "qkv_proj", "o_proj": "o_proj"}
        return [f"{filled[module]}.{kind}"] if places and module in filled else []

    def _normed(self, x: Tensor, weight: Tensor) -> Tensor:
        heads = x.unflatten(1, (len(self.heads), -1, self.size))
        return (rms_norm(heads.float(), (self.size,), eps=self.epsilon).to(x.dtype) * weight).flatten(1)
