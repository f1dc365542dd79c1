"""Try an overlay on a tiny random model of every causal and image-text type in the installed transformers.

    python -m experiments.census RESULTS.jsonl [TYPE ...]

It goes on where an earlier run stopped; named types are run again. It prints the lists of docs/overlays.md.
"""

import json
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

import regraft
from regraft.stock.survey import survey
from tests.tiny_stock import tiny_config, tiny_overlay, tiny_stock

TYPES = sorted(
    {*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
)
PASSES = (19, 9, 1, 1)  # columns in each call: a prefill in two chunks, and then decoding
PADS = 5
# Errors are root mean squares, over the spread of the logits.
EXACT, ROUNDED = 1e-4, 0.05


def logits(model, passes=PASSES):
    """Return the logits of the real tokens of two rows, one of them padded on the left."""
    tokens = torch.randint(3, 259, (2, sum(passes)), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(tokens)
    mask[0, :PADS] = 0
    cache, outputs, stop = None, [], 0
    with torch.no_grad():
        for width in passes:
            stop += width
            inputs = {"input_ids": tokens[:, stop - width : stop], "attention_mask": mask[:, :stop], "cache": cache}
            output = model(**inputs, use_cache=True)
            cache = output.cache
            outputs.append(output.logits)
    return torch.cat(outputs, dim=1)[mask.bool()]


def error(found, wanted):
    return float((found - wanted).square().mean().sqrt() / wanted.std())


def examine(model_type):
    """Return the outcome (passed, refused, unbuilt or failed), with its reason or its errors."""
    try:
        config = tiny_config(model_type)
        # A model with nothing but windows gets windows that reach past these texts, and an overlay on them.
        model = tiny_stock(model_type)
        stock = logits(model)
        assert stock.isfinite().all(), "its logits are not finite"
    except Exception as failure:
        return _refusal(model_type) or {"outcome": "unbuilt", "reason": f"{type(failure).__name__}: {failure}"[:300]}
    try:
        kinds = [layer.kind for layer in survey(config).layers]
    except regraft.UserError as refusal:
        return {"outcome": "refused", "reason": _reason(refusal)}
    layers = None
    if "full" not in kinds:
        model = tiny_stock(model_type, window=64)
        stock, layers = logits(model), [index for index, kind in enumerate(kinds) if kind == "window"]
    overlays = {"exact": {"block": 32}, "rounded": {"block": 4}, "dropping": {"block": 4, "kept": (1, 0, 0)}}
    errors = {
        name: error(logits(regraft.attach(model, tiny_overlay(model, layers=layers, **settings))), stock)
        for name, settings in overlays.items()
    }
    passed = errors["exact"] < EXACT and errors["rounded"] < ROUNDED and errors["dropping"] > 5 * errors["rounded"] > 0
    whole = error(logits(regraft.detach(model), (sum(PASSES),)), stock)
    return {"outcome": "passed" if passed else "failed", **errors, "stock_in_one_pass": whole, "kinds": kinds}


def _refusal(model_type):
    """A type that cannot be made small may still be refused at its full size, which needs no weights."""
    try:
        survey(transformers.CONFIG_MAPPING[model_type]())
    except regraft.UserError as refusal:
        if "does not run" not in str(refusal):
            return {"outcome": "refused", "reason": _reason(refusal)}
    except Exception:
        pass
    return None


def _reason(refusal):
    return str(refusal).partition(": ")[2].removesuffix(".")


def lists(results):
    groups = defaultdict(list)
    for name, result in sorted(results.items()):
        groups[result["outcome"], result["reason"] if result["outcome"] == "refused" else ""].append(name)
    rows = (
        f"| {outcome} | {reason} | {len(names)} | {', '.join(names)} |"
        for (outcome, reason), names in sorted(groups.items())
    )
    return "\n".join(["| Outcome | Reason | Count | Model types |", "|---|---|---|---|", *rows])


def main(path, again):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    lines = path.read_text().splitlines() if path.exists() else []
    results = {record["type"]: record for record in map(json.loads, lines)}
    for name in again or [each for each in TYPES if each not in results]:
        try:
            results[name] = {"type": name, **examine(name)}
        except Exception as failure:
            results[name] = {"type": name, "outcome": "failed", "reason": f"{type(failure).__name__}: {failure}"[:300]}
        print(results[name], file=sys.stderr)
        with path.open("a") as file:
            print(json.dumps(results[name]), file=file)
    print(lists(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
