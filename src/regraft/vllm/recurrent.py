"""Recurrent mixers: vLLM's GDN where it has kernels for the shape, and otherwise our own layers on its pages."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.platforms import current_platform
from vllm.utils.torch_utils import _encode_layer_name

from regraft.errors import UserError
from regraft.mixers.gdn.spec import GdnSpec
from regraft.mixers.layer import Mixer
from regraft.mixers.span import Span
from regraft.mixers.spec import MixerSpec
from regraft.mixers.state import RecurrentState
from regraft.vllm.operator import Stateful
from regraft.vllm.states import Pages


def has_vllm_kernels(spec: GdnSpec, dtype: torch.dtype) -> bool:
    if not current_platform.is_cpu():
        return dtype != torch.float32
    sizes = (spec.key_head_dim, spec.value_head_dim, spec.convolution_layer.kernel_size)
    return dtype == torch.bfloat16 and sizes in ((64, 64, 4), (128, 128, 4))


class QwenGdn(QwenGatedDeltaNetAttention):
    def __init__(self, spec: GdnSpec, config: VllmConfig, prefix: str) -> None:
        sizes = SimpleNamespace(
            hidden_size=config.model_config.hf_config.hidden_size,
            hidden_act="silu",
            rms_norm_eps=spec.norm_eps,
            linear_num_key_heads=spec.key_heads,
            linear_num_value_heads=spec.value_heads,
            linear_key_head_dim=spec.key_head_dim,
            linear_value_head_dim=spec.value_head_dim,
            linear_conv_kernel_dim=spec.convolution_layer.kernel_size,
        )
        super().__init__(sizes, config, prefix)

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        return super().forward(hidden_states)

    def forward_cpu(self, hidden_states: Tensor) -> Tensor:
        """As vLLM's, but with a copy: its convolution rejects the strides of a lone prompt of one token."""
        widths = [self.conv_dim // self.tp_size, self.value_dim // self.tp_size]
        qkv, z = self.in_proj_qkvz(hidden_states)[0].split(widths, dim=-1)
        qkv, z = qkv.clone(memory_format=torch.contiguous_format), z.unflatten(-1, (-1, self.head_v_dim))
        b, a = self.in_proj_ba(hidden_states)[0].chunk(2, dim=-1)
        mixed = z.new_zeros(z.shape)
        torch.ops.vllm.cpu_gdn_attention_core(qkv, b, a, mixed, _encode_layer_name(self.prefix))
        return self._output_projection(mixed, z)

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return self.model_config.dtype, torch.float32


class Recurrent(nn.Module):
    """Each rank runs its share of the heads, or all of them if they cannot be shared, and the outputs are summed."""

    def __init__(self, spec: MixerSpec, config: VllmConfig, prefix: str) -> None:
        super().__init__()
        self.spec, self.hidden_size, self.copies = spec, config.model_config.hf_config.hidden_size, 1
        try:
            share = spec.split(get_tp_group().world_size)
        except UserError:
            share, self.copies = spec, get_tp_group().world_size
        self.paged = PagedMixer(share.build(self.hidden_size), self.hidden_size, prefix)

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        return get_tp_group().all_reduce(self.own_share(positions, hidden_states))

    def own_share(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        return self.paged.through_operator(hidden_states) / self.copies

    def load_share(self, name: str, weight: Tensor) -> str:
        """Keep this rank's share of one of the mixer's tensors. Returns the name of the parameter."""
        ranks, parameter = get_tp_group(), self.paged.mixer.get_parameter(name)
        if self.copies == 1 and (split := self.spec.partition(self.hidden_size).get(name)):
            weight = torch.cat(split.shares(weight, ranks.rank_in_group, ranks.world_size), split.axis)
        added_elsewhere = self.copies == 1 and parameter is self.paged.mixer.output.bias and ranks.rank_in_group > 0
        default_weight_loader(parameter, torch.zeros_like(weight) if added_elsewhere else weight)
        return f"paged.mixer.{name}"


class PagedMixer(Stateful):
    def __init__(self, mixer: Mixer, hidden_size: int, prefix: str) -> None:
        # One token shows the shapes of the state, and compiles the kernels before the first request.
        probe = RecurrentState()
        with torch.no_grad():
            mixer(torch.zeros(1, 1, hidden_size), Span.plain(1, 1), probe)
        assert probe.memory is not None and probe.history is not None
        pages = Pages(f"{prefix}.pages", [(tuple(x.shape[1:]), x.dtype) for x in (probe.memory, probe.history)])
        super().__init__(prefix, hidden_size)

        self.pages, self.mixer = pages, mixer
        for parameter in mixer.parameters(recurse=False):  # decay rates and the like, which bf16 would coarsen
            parameter.data = parameter.data.float()
        for name, child in mixer.named_children():
            if isinstance(child, nn.Linear):  # vLLM's own packs its weights for the device
                bias = child.bias is not None
                setattr(mixer, name, ReplicatedLinear(child.in_features, child.out_features, bias, return_bias=False))

    def advance(self, steps: dict[str, Any], output: Tensor, hidden: Any, q: Any, k: Any, v: Any) -> None:
        step = steps[self.pages.prefix]
        if step.decoding:
            rows, past = slice(step.decoding), (step.totals[: step.decoding] - 1).clamp(min=0)
            span = Span(past[:, None], past=past, longest_past=1)
            output[rows] = self._mix(hidden[rows, None], span, step.pages[rows])[:, 0]
        for request, tokens, span in step.prompts:
            output[tokens] = self._mix(hidden[None, tokens], span, step.pages[request : request + 1])[0]

    def _mix(self, hidden: Tensor, span: Span, pages: Tensor) -> Tensor:
        (memory, history), new = self.pages.kv_cache, span.positions[:, 0] == 0
        # A new request's page holds whatever its last owner left.
        state = RecurrentState(memory=_zeroed(memory[pages], new), history=_zeroed(history[pages], new))
        output = self.mixer(hidden, span, state)
        assert state.memory is not None and state.history is not None
        # Padding has page 0, which must stay zeros, since vLLM's own windows read it.
        memory[pages], history[pages] = _zeroed(state.memory, pages == 0), _zeroed(state.history, pages == 0)
        return output


def _zeroed(states: Tensor, rows: Tensor) -> Tensor:
    return states.masked_fill_(rows.view(-1, *[1] * (states.ndim - 1)), 0)
