"""vLLM's Llama, with each layer's attention replaced by the mixer that our config names."""

import re
from collections.abc import Iterable, Iterator

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_copy_spec, get_temporal_copy_spec
from vllm.model_executor.models.interfaces import HasInnerState, IsHybrid
from vllm.model_executor.models.llama import LlamaDecoderLayer, LlamaForCausalLM, LlamaMLP
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.kv_cache_interface import MambaSpec

from regraft.errors import UserError
from regraft.exporters.folding import folded_factors
from regraft.mixers.attention.cache_spec import CACHE_TENSORS
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.gdn.spec import GdnSpec
from regraft.mixers.per_head.spec import PerHeadSpec
from regraft.surgery.architecture import Architecture
from regraft.surgery.families.family import listed


class ServedBlock(LlamaDecoderLayer):
    self_attn: nn.Module

    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        # These import numba, and a CPU worker that starts with it loaded crashes while it searches its modules.
        from regraft.vllm.attention import ServedAttention
        from regraft.vllm.heads import ByHead
        from regraft.vllm.recurrent import QwenGdn, Recurrent, has_vllm_kernels

        nn.Module.__init__(self)
        architecture = vllm_config.model_config.hf_config.served
        layer, size = extract_layer_index(prefix), architecture.hidden_size
        block = architecture.decoder.layers[layer]
        if isinstance(block.mixer, PerHeadSpec):
            self.self_attn = ByHead(block.mixer, vllm_config, f"{prefix}.self_attn")
        elif isinstance(block.mixer, AttentionSpec):
            self.self_attn = ServedAttention(block.mixer, vllm_config, f"{prefix}.self_attn")
        elif isinstance(block.mixer, GdnSpec) and has_vllm_kernels(block.mixer, vllm_config.model_config.dtype):
            self.self_attn = QwenGdn(block.mixer, vllm_config, f"{prefix}.self_attn")
        else:
            self.self_attn = Recurrent(block.mixer, vllm_config, f"{prefix}.self_attn")
        self.mlp = LlamaMLP(size, block.mlp.intermediate_size, "silu", vllm_config.quant_config, prefix=f"{prefix}.mlp")
        self.input_layernorm = RMSNorm(size, block.normalization.epsilon)
        self.post_attention_layernorm = RMSNorm(size, block.normalization.epsilon)


class ServedModel(LlamaForCausalLM, HasInnerState, IsHybrid):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix, layer_type=ServedBlock)

    @classmethod
    def get_mamba_specs_from_config(cls, vllm_config: VllmConfig) -> list[MambaSpec]:
        """vLLM asks once the layers are built, and makes its pages as large as the largest state."""
        return [
            MambaSpec(shapes=tuple(layer.get_state_shape()), dtypes=layer.get_state_dtype(), block_size=-1)
            for layer in vllm_config.compilation_config.static_forward_context.values()
            if isinstance(layer, MambaBase)
        ]

    @classmethod
    def get_mamba_state_copy_funcs(cls, mamba_types: set[MambaAttentionBackendEnum]) -> dict:
        from regraft.vllm.states import Pages

        return {
            MambaAttentionBackendEnum.GDN_ATTN: (get_conv_copy_spec, get_temporal_copy_spec),
            Pages.mamba_type: (get_temporal_copy_spec, get_temporal_copy_spec),
        }

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        loaded, factors = set[str](), folded_factors(Architecture.from_config(vars(self.config)))

        def for_llama() -> Iterator[tuple[str, Tensor]]:
            for name, weight in weights:
                weight = weight.float() * factors[name] if name in factors else weight
                name = name.replace("model.decoder.blocks.", "model.layers.")
                if not (found := re.fullmatch(r"(model\.layers\.(\d+))\.mixer\.(.+)", name)):
                    yield name, weight
                elif found[3].startswith(chosen := self.config.mixer_prefixes[int(found[2])]):
                    *group, own = re.split(r"^(groups\.\d+)\.", found[3].removeprefix(chosen))
                    path = ".".join(filter(None, (found[1], "self_attn", *group)))
                    mixer = self.get_submodule(path)
                    if own.startswith("cache."):
                        mixer.attn.load(own.removeprefix("cache."), weight)
                        missing.discard(f"{path}.attn.{own.removeprefix('cache.')}")
                    elif hasattr(mixer, "load_share"):  # Llama's loader would take KDA's q_proj for a part of qkv_proj
                        loaded.add(f"{path}.{mixer.load_share(own, weight)}")
                    else:
                        yield f"{path}.{own.replace('convolution', 'conv1d').replace('o_proj.bias', 'o_bias')}", weight

        # vLLM itself checks that every parameter was loaded, but a cache's tensors are buffers.
        caches = tuple(name.replace("cache.", ".attn.") for name in CACHE_TENSORS)
        missing = {name for name, _ in self.named_buffers() if name.endswith(caches)}
        by_llama = super().load_weights(for_llama())
        if missing:
            raise UserError(f"The checkpoint lacks {listed(sorted(missing))}.")
        return by_llama | loaded
