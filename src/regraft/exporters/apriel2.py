"""Apriel 2's config. Its tensors are ours, name for name."""

from typing import Any

from regraft.surgery.architecture import Architecture


def apriel2_config(architecture: Architecture) -> dict[str, Any]:
    """For a model that has no obstacle to Apriel 2."""
    config = architecture.model_dump(mode="json", exclude_none=True, exclude={"placements"})
    stacks = [config["decoder"]]
    if vision := config.get("vision_encoder"):
        stacks.append(vision["encoder"])
        norm = vision["embeddings"]["normalization"]
        norm["eps"] = norm["epsilon"]  # the model reads one spelling and the trainer the other
    for stack in stacks:
        for block in stack["blocks"].values() if stack["type"] == "pattern" else [stack["block"]]:
            for mixer in block["mixer"].get("mixers", {"": block["mixer"]}).values():
                mixer.pop("sink_tokens", None)
                if mixer["type"] == "mamba":
                    mixer["d_state"] = mixer["state_size"]  # the converter's spelling

    stem, model = ("Apriel2", "Apriel2ForConditionalGeneration") if vision else ("Apriel2Text", "Apriel2ForCausalLM")
    return {
        "model_type": "apriel2" if vision else "apriel2_text",
        "architectures": [model],
        "auto_map": {
            "AutoConfig": f"configuration_apriel2.{stem}Config",
            "AutoModel": f"modeling_apriel2.{stem}Model",
            "AutoModelForCausalLM": f"modeling_apriel2.{model}",
        },
        # Left out, these two would default to 1 and 2.
        "bos_token_id": None,
        "eos_token_id": None,
        **config,
    }
