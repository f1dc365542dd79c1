"""Tiny hybrids of every teacher family, in which each tensor moves the logits."""

from dataclasses import replace

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from regraft.checkpoint.reader import file_tensors
from regraft.execution.weights import dtype_of, load_model, read_tensor
from regraft.surgery.blueprint import open_model
from regraft.surgery.placement import per_layer
from tests.tiny import tiny_tokenizer

GDN = {"type": "gdn"}
MAMBA2 = {"type": "mamba2"}
WINDOW = {"type": "attention", "window_size": 5}
LOGITS = WINDOW | {"sink_logit": True}
SINKS = WINDOW | {"sink_tokens": 2}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def save_hybrid(folder, mixers, family="llama", dtype=torch.float32, tokenizer=None, surgery=None, **config):
    """`mixers` has a surgery, or None, for each layer."""
    tokenizer = tokenizer or tiny_tokenizer()
    sizes = {
        "vocab_size": len(tokenizer) + 5,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": len(mixers),
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 2048,
        "sliding_window": None,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    teacher = folder.with_name(f"{folder.name}-teacher")
    AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | config)).save_pretrained(teacher)
    tokenizer.save_pretrained(teacher)
    blueprint = open_model(teacher).apply(per_layer(mixers)).apply(surgery or {})
    generator = torch.Generator().manual_seed(0)

    def disturbed(name):
        weight = read_tensor(blueprint.plan[name], torch.float32, "cpu")
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim == 2 and not name.endswith("A_log"):
            return noise / np.sqrt(weight.shape[1])
        if name.endswith(("_encoder", "_decoder")):  # a cache's must still nearly undo each other
            noise /= np.sqrt(weight.shape[2])
        return noise if name.endswith("sink_logits") else weight + 0.2 * noise

    weights = teacher / "disturbed.safetensors"
    save_file({name: disturbed(name).to(dtype_of(name, dtype)) for name in blueprint.names}, weights)
    replace(blueprint, plan=file_tensors(weights)).write(folder)
    weights.unlink()
    return folder


def tolerance(model_type):
    """For a float32 logit. The q/k norms that a Qwen3.5 export cancels still vary by up to 1e-3 of their value."""
    return 1e-2 if model_type in ("qwen3_5_text", "qwen35") else 1e-4


@torch.no_grad()
def our_logits(folder, tokens, placement=None):
    return load_model(folder, dtype=torch.float32, placement=placement)(tokens).logits
