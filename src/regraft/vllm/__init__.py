"""Lets vLLM serve our checkpoints. vLLM finds `register` through the entry point, and calls it in every process.

It does so whatever model it serves, so neither it nor importing `config` touches vLLM's internal interfaces.
"""


def register() -> None:
    from transformers import AutoConfig
    from vllm import ModelRegistry

    from regraft.vllm.config import ServedConfig

    AutoConfig.register(ServedConfig.model_type, ServedConfig, exist_ok=True)
    ModelRegistry.register_model("RegraftForCausalLM", "regraft.vllm.model:ServedModel")
