"""The model. Importing this package teaches transformers' Auto classes our checkpoints."""

from transformers import AutoConfig, AutoModelForCausalLM

from regraft.model.cache import HybridCache
from regraft.model.causal_lm import RegraftForCausalLM
from regraft.model.config import RegraftConfig

__all__ = ["HybridCache", "RegraftConfig", "RegraftForCausalLM"]

AutoConfig.register(RegraftConfig.model_type, RegraftConfig)
AutoModelForCausalLM.register(RegraftConfig, RegraftForCausalLM)
