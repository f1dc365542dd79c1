import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.tiny import save_tiny_llama


@pytest.fixture
def untimed(quick_timing, monkeypatch):
    monkeypatch.setenv("REGRAFT_DTYPE", "float32")


@pytest.fixture(scope="session")
def recaller(tmp_path_factory):
    """Layer 1 alone looks far back: its first head finds the digits seen so far, and makes them likelier.

    The other layers are random, and move the logits a little at every position.
    """
    folder = tmp_path_factory.mktemp("recaller")
    # With this theta the last pair of each head's channels hardly turns, so it matches at any distance.
    save_tiny_llama(folder, tie_word_embeddings=False, rope_parameters={"rope_type": "default", "rope_theta": 1e9})
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    digits = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(list("01234567"))
    constant, is_digit, which, found = 0, 1, slice(2, 10), slice(10, 18)  # channels of the residual stream

    embeddings = model.model.embed_tokens.weight
    embeddings[:, :18] = 0
    embeddings[:, constant], embeddings[digits, is_digit], embeddings[digits, which] = 1, 1, torch.eye(8)
    for layer in model.model.layers:
        for output in (layer.self_attn.o_proj, layer.mlp.down_proj):
            output.weight[:18] = 0
            output.weight *= 0.05
    attention = model.model.layers[1].self_attn
    for projection in (attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj):
        projection.weight.zero_()
    attention.q_proj.weight[3, constant] = attention.k_proj.weight[3, is_digit] = 2
    attention.v_proj.weight[:8, which] = attention.o_proj.weight[found, :8] = torch.eye(8)
    model.lm_head.weight[:, found] = 0
    model.lm_head.weight[digits, found] = 3 * torch.eye(8)
    model.save_pretrained(folder)
    return folder
