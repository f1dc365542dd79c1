"""The one transformers class: every source, hybrid and supernet runs in it, to train as well as to generate."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.generation import GenerationMode
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from regraft.checkpoint.side_files import write_shim
from regraft.errors import UserError
from regraft.mixers.attention.cache_spec import CACHE_TENSORS
from regraft.mixers.attention.layer import Attention, Rounding
from regraft.mixers.span import Padding
from regraft.mixers.stochastic.layer import Stochastic
from regraft.model.adapters import TeacherAdapters
from regraft.model.backbone import Backbone
from regraft.model.blocks import Block
from regraft.model.cache import HybridCache
from regraft.model.config import RegraftConfig
from regraft.model.decoder import DecoderCache
from regraft.model.stepping import decode

# Decays compound over thousands of tokens, and bf16 keeps under three digits of them. A compressed cache's decoders
# must undo its encoders.
FP32_PARAMETERS = ("A_log", "dt_bias", *CACHE_TENSORS)


class RegraftForCausalLM(TeacherAdapters, PreTrainedModel, GenerationMixin):
    """`placement` picks a supernet's mixers, as `set_placement` does; `from_pretrained` passes it on."""

    config_class = RegraftConfig
    base_model_prefix = "model"
    _no_split_modules = ("Block",)
    _skip_keys_device_placement = ("cache", "state")
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012
    _keep_in_fp32_modules_strict = FP32_PARAMETERS
    _supports_sdpa = True
    supports_gradient_checkpointing = True
    reads_in_pieces = True
    pads_anywhere = True
    logit_cap: float | None = None

    def __init__(self, config: RegraftConfig, placement: str | Sequence[str] | None = None) -> None:
        # The mixers choose their own kernels. Any implementation that a script or a config.json asks for is accepted,
        # and transformers must not go looking for it.
        if config._attn_implementation != "eager":
            config._attn_implementation = "sdpa"
        super().__init__(config)
        self.architecture = config.architecture
        self.model = Backbone(self.architecture)
        self.lm_head = nn.Linear(self.architecture.hidden_size, self.architecture.vocab_size, bias=False)
        self.set_placement(placement)
        self.post_init()

    @property
    def blocks(self) -> list[Block]:
        return self.model.blocks

    def get_decoder(self) -> Backbone:
        return self.model

    def set_placement(self, placement: str | Sequence[str] | None) -> None:
        """Choose a supernet's mixers: a placement's name, one mixer's name for every layer, or a name for each layer.

        With None, evaluation runs the main mixers and training draws new ones for each pass.
        """
        self._placement = None if placement is None else self.architecture.placement(placement)
        self._activate(sample=False)

    def train(self, mode: bool = True) -> "RegraftForCausalLM":
        self._activate(sample=False)
        return super().train(mode)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: HybridCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        pixel_values: Tensor | None = None,
        image_sizes: Tensor | None = None,
        output_hidden_states: bool | None = None,
        past_key_values: HybridCache | None = None,
        **loss_options: Any,
    ) -> CausalLMOutputWithPast:
        """As in transformers. Pads may stand anywhere, and a document starts wherever `position_ids` do not rise."""
        cache = past_key_values if cache is None else cache
        if cache is not None and not isinstance(cache, HybridCache):
            raise UserError(f"This model keeps its state in a regraft.model.HybridCache, not a {type(cache).__name__}.")
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        if self.training and torch.is_grad_enabled() and any(block.gradient_checkpointing for block in self.blocks):
            if cache is not None:
                raise UserError("Gradient checkpointing runs each block twice, so it cannot train through a cache.")
            use_cache = False
        if self.training and cache is None:
            self._activate(sample=True)
        if cache is not None and cache.history and isinstance(logits_to_keep, int):
            # These logits verify a draft, which may be longer than transformers announced.
            cache.activate_past_recording(logits_to_keep - 1)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        extras = inputs_embeds, labels, pixel_values, output_hidden_states or None
        if cache is not None and all(extra is None for extra in extras) and _is_next_token(input_ids, attention_mask):
            assert input_ids is not None
            if (logits := decode(self, cache, input_ids, position_ids)) is not None:
                return CausalLMOutputWithPast(None, logits[:, kept], cache)
        outputs = self.model(
            input_ids,
            attention_mask,
            position_ids,
            cache,
            inputs_embeds,
            use_cache=use_cache,
            pixel_values=pixel_values,
            image_sizes=image_sizes,
            output_hidden_states=bool(output_hidden_states),
        )
        # Given a strided input and a frozen weight, torch would copy the weight for every row of the batch.
        logits = self.lm_head(outputs.last_hidden_state[:, kept].contiguous())
        loss = None if labels is None else self.loss_function(logits, labels, logits.shape[-1], **loss_options)
        return CausalLMOutputWithPast(loss, logits, outputs.cache, outputs.hidden_states)

    # With these three, it is a `Decoder`.

    def new_cache(self) -> HybridCache:
        return HybridCache()

    @contextmanager
    def rounding_cache(self, rounding: Rounding) -> Iterator[None]:
        layers = [module for module in self.model.decoder.modules() if isinstance(module, Attention)]
        for layer in layers:
            layer.rounding = rounding
        try:
            yield
        finally:
            for layer in layers:
                layer.rounding = None

    def head_inputs(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        cache: DecoderCache | None = None,
        position_ids: Tensor | None = None,
    ) -> Tensor:
        return self.model(input_ids, attention_mask, position_ids, cache).last_hidden_state

    def last_logits(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, *, cache: DecoderCache, count: int = 1
    ) -> Tensor:
        return self(input_ids, attention_mask, cache=cache, logits_to_keep=count).logits

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        if len(args) < 2 and kwargs.get("state_dict") is None:
            kwargs["state_dict"] = self._unshared_state_dict()
        super().save_pretrained(save_directory, *args, **kwargs)
        write_shim(Path(save_directory))

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Do nothing, since a registered class has its source copied into every checkpoint that is saved."""

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False  # so `generate` leaves the cache to `forward`

    def _prepare_cache_for_generation(
        self, generation_config: GenerationConfig, model_kwargs: dict[str, Any], mode: GenerationMode, *sizes: int
    ) -> None:
        """Speculative decoding and chunked prefill need their cache before the first pass."""
        super()._prepare_cache_for_generation(generation_config, model_kwargs, mode, *sizes)
        drafting = generation_config.is_assistant
        needed = drafting or mode == GenerationMode.ASSISTED_GENERATION or generation_config.prefill_chunk_size
        if needed and generation_config.use_cache is not False and model_kwargs.get("cache") is None:
            model_kwargs["cache"] = HybridCache()
        if drafting and (cache := model_kwargs.get("cache")) is not None:
            cache.activate_past_recording(generation_config.max_new_tokens or 0)

    def _assisted_decoding(self, *args: Any, cache: HybridCache | None = None, **kwargs: Any) -> Any:
        """Stop the cache's recording afterwards. transformers leaves it on, which would slow the cache's next use."""
        borrowed = isinstance(cache, HybridCache) and cache.history is None
        try:
            return super()._assisted_decoding(*args, cache=cache, **kwargs)
        finally:
            if cache is not None and borrowed:
                cache.deactivate_past_recording()

    def _unshared_state_dict(self) -> dict[str, Tensor]:
        """Copy the weights that were loaded as one tensor, which transformers would take for an undeclared tie."""
        owners = {name for name, _ in self.named_parameters()} | self._tied_weights_keys.keys()
        return {name: tensor if name in owners else tensor.clone() for name, tensor in self.state_dict().items()}

    def _activate(self, sample: bool) -> None:
        drawn = sample and self._placement is None
        for layer, block in enumerate(self.blocks):
            if isinstance(block.mixer, Stochastic):
                spec = block.mixer.spec
                if drawn:
                    odds = spec.probabilities
                    block.mixer.active = list(odds)[int(torch.multinomial(torch.tensor(list(odds.values())), 1))]
                else:
                    block.mixer.active = spec.main_mixer_name if self._placement is None else self._placement[layer]


def _is_next_token(input_ids: Tensor | None, attention_mask: Tensor | None) -> bool:
    """Whether this is one real token for each row, with no gradient wanted."""
    if input_ids is None or input_ids.shape[1:] != (1,) or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return Padding.of(attention_mask, len(input_ids), 1).lengths is None
