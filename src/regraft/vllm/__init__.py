"""Lets vLLM serve our hybrids. vLLM finds `register` through the entry point, and calls it in every process."""


def register() -> None:
    from transformers import AutoConfig
    from vllm import ModelRegistry

    from regraft.vllm.config import ServedConfig
    from regraft.vllm.hooks import install_hooks

    AutoConfig.register(ServedConfig.model_type, ServedConfig, exist_ok=True)
    ModelRegistry.register_model("RegraftForCausalLM", "regraft.vllm.model:ServedModel")
    install_hooks()
