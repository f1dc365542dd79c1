"""Lets vLLM serve our hybrids. vLLM finds `register` through the entry point, and calls it in every process."""


def register() -> None:
    from transformers import CONFIG_MAPPING, AutoConfig
    from vllm import ModelRegistry

    from regraft.vllm.config import ServedConfig
    from regraft.vllm.hooks import install_hooks

    if ServedConfig.model_type not in CONFIG_MAPPING:  # a program that has imported our model keeps its config
        AutoConfig.register(ServedConfig.model_type, ServedConfig)
    ModelRegistry.register_model("RegraftForCausalLM", "regraft.vllm.model:ServedModel")
    install_hooks()
