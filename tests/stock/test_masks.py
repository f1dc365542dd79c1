"""Every mask is followed or refused, and none is built whole."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import flash_attention_mask

import regraft
from regraft import UserError
from tests.stock.test_attach import LOSSY, TOKENS, assert_close, attached
from tests.tiny_stock import tiny_overlay, tiny_stock

CAUSAL = torch.ones(40, 40, dtype=torch.bool).tril().expand(2, 1, -1, -1)

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.mark.parametrize("model_type", ["llama", "gemma4_text"])
def test_packed_documents_are_kept_apart(model_type):
    model, positions = attached(model_type), torch.cat([torch.arange(23), torch.arange(17)])[None]
    wanted = torch.cat([model(part).logits for part in TOKENS.split([23, 17], dim=1)], dim=1)
    assert_close(model(TOKENS, position_ids=positions, use_cache=False).logits, wanted)


def test_a_dense_mask_is_read():
    model, mask = attached(), torch.ones_like(TOKENS)
    mask[0, :6] = 0
    dense = CAUSAL & mask.bool()[:, None, None]
    wanted = model(TOKENS, mask).logits[:, 6:]
    for given in (dense, torch.where(dense, 0, torch.finfo().min)):
        cache = model(TOKENS[:, :30], given[..., :30, :30]).cache
        assert_close(model(TOKENS[:, 30:], given[..., 30:, :], cache=cache).logits, wanted[:, 24:])
        assert_close(model(TOKENS, given).logits[:, 6:], wanted)


def test_other_masks_are_refused():
    model, holed, packed = attached(), CAUSAL.clone(), CAUSAL.clone()
    holed[..., 30, 10], packed[..., 20:, :20] = False, False
    refused = {"cannot follow": holed, "adds a bias": torch.rand(CAUSAL.shape), "cannot be cached": packed}
    for reason, mask in refused.items():
        with pytest.raises(UserError, match=reason):
            model(TOKENS, mask)
    cache, mask = model(TOKENS[:, :30]).cache, torch.ones_like(TOKENS)
    mask[0, 3] = 0
    with pytest.raises(UserError, match="which of the cached tokens are pads"):
        model(TOKENS[:, 30:], mask, cache=cache)


def test_flash_attention_finds_its_own_name_and_cannot_split_a_cached_row():
    def attend(module, *args, **kwargs):
        assert module.config._attn_implementation == "flash_stand_in"
        return sdpa_attention_forward(module, *args, **kwargs)

    AttentionInterface.register("flash_stand_in", attend)
    AttentionMaskInterface.register("flash_stand_in", flash_attention_mask)
    model = tiny_stock("llama")
    wanted = regraft.attach(model, tiny_overlay(model, layers=[1], **LOSSY))(TOKENS).logits
    model.config._attn_implementation = "flash_stand_in"
    assert_close(model(TOKENS).logits, wanted)
    with pytest.raises(UserError, match="Packed documents"):
        model(TOKENS[:1], position_ids=torch.arange(40)[None] % 20)


def gemma3():
    model = tiny_stock("gemma3", mm_tokens_per_image=4, vision_config={"image_size": 32, "patch_size": 16})
    return model, 4, lambda is_image: {"pixel_values": torch.randn(2, 3, 32, 32), "token_type_ids": is_image}


def qwen3_vl():
    model = tiny_stock("qwen3_vl", vision_config={"deepstack_visual_indexes": [0]})
    images = {"pixel_values": torch.randn(32, 1536), "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
    return model, 4, lambda is_image: images | {"mm_token_type_ids": is_image}


def gemma4():
    model = tiny_stock("gemma4", text_config={"use_bidirectional_attention": "vision"})
    return model, 4, lambda is_image: {"mm_token_type_ids": is_image}


@pytest.mark.parametrize("make", [gemma3, gemma4, qwen3_vl])
def test_image_tokens_see_what_they_do_in_the_stock_model(make):
    model, count, images = make()
    tokens, mask = TOKENS.clone(), torch.ones_like(TOKENS)
    mask[0, :5], tokens[:, 20 : 20 + count] = 0, model.config.image_token_id
    inputs = {"input_ids": tokens, "attention_mask": mask, **images((tokens == model.config.image_token_id).long())}
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}

    def logits():
        return torch.cat([model(**inputs).logits[:, 5:], torch.stack(model.generate(**inputs, **options).logits, 1)], 1)

    wanted = logits()
    regraft.attach(model, tiny_overlay(model, block=64))
    torch.testing.assert_close(logits(), wanted, atol=1e-3, rtol=0)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.untyped_storage().nbytes() // result.itemsize)
        return result


def test_a_long_padded_prefill_builds_nothing_quadratic():
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 2}
    model, length = tiny_stock("gemma2", **heads), 3200
    tokens, mask = TOKENS[:1].repeat(1, length // 40), (torch.arange(length) > 6)[None]
    wanted = model(tokens, mask, output_hidden_states=True, logits_to_keep=1).hidden_states[1]
    regraft.attach(model, tiny_overlay(model, **LOSSY | {"block": 128, "lifetimes": (128, 256, None)}))
    with LargestTensor() as largest:
        found = model(tokens, mask, output_hidden_states=True, logits_to_keep=1).hidden_states[1]
    assert largest.elements < length**2 / 2
    assert_close(found[:, 7:], wanted[:, 7:])  # the first layer is a stock window
