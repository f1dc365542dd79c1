"""Run where regraft is not installed: stock_logits.py TOKENS FOLDER... writes FOLDER/logits.npy."""

import importlib.util
import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM

assert importlib.util.find_spec("regraft") is None
tokens = torch.from_numpy(np.load(sys.argv[1]))
for folder in sys.argv[2:]:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, trust_remote_code=False)
    with torch.no_grad():
        first = model(tokens[:, :-1])
        last = model(tokens[:, -1:], cache=first.cache)
    np.save(f"{folder}/logits.npy", torch.cat([first.logits, last.logits], dim=1).numpy())
