"""Try an overlay on a tiny random model of every causal and image-text type in the installed transformers.

    python -m experiments.census RESULTS.jsonl [TYPE ...]

It goes on where an earlier run stopped; named types are run again. It prints the lists of docs/overlays.md.
"""

import json
import sys
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

import regraft
from regraft.stock.hooks import new_cache
from regraft.stock.survey import survey
from tests.tiny_stock import tiny_config, tiny_overlay, tiny_stock

TYPES = sorted(
    {*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
)
PASSES = (19, 9, 1, 1)  # columns in each call: a prefill in two chunks, and then decoding
PADS = 5
# A token's error is a root mean square over the spread of the logits. Where all tokens are exact, the worst counts.
# Elsewhere the median does, since any rounding sends a few tokens of a random model to other experts.
EXACT, ROUNDED = 2e-4, 0.06


def logits(model, passes=PASSES, cache=None):
    """Return the logits of the real tokens of two rows, one of them padded on the left."""
    tokens = torch.randint(3, 259, (2, sum(passes)), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(tokens)
    mask[0, :PADS] = 0
    outputs, stop, positions = [], 0, (mask.cumsum(dim=1) - 1).clamp(min=0)
    with torch.no_grad():
        for width in passes:
            stop += width
            inputs = {"input_ids": tokens[:, stop - width : stop], "attention_mask": mask[:, :stop], "cache": cache}
            output = model(**inputs, position_ids=positions[:, stop - width : stop].clone(), use_cache=True)
            cache = output.cache
            outputs.append(output.logits)
    return torch.cat(outputs, dim=1)[mask.bool()]


def errors(found, wanted):
    return (found - wanted).square().mean(dim=1).sqrt() / wanted.std()


def examine(model_type):
    """Return the outcome (passed, refused, not buildable small, or failed), with its reason or its errors."""
    try:
        model = tiny_stock(model_type)
    except Exception as failure:
        return _at_full_size(model_type) or {"outcome": "not buildable small", "detail": _described(failure)}
    try:
        found = survey(tiny_config(model_type))
    except regraft.UserError as refusal:
        return ("does not run" in str(refusal) and _at_full_size(model_type)) or _refused(refusal)
    kinds, layers = [layer.kind for layer in found.layers], None
    if "full" not in kinds:  # so the overlay goes on windows, which reach past these texts
        model = tiny_stock(model_type, window=64)
        layers = [index for index, kind in enumerate(kinds) if kind == "window"]
    stock, whole = logits(model, cache=new_cache(model)), logits(model, (sum(PASSES),))

    def errors_under(**settings):
        regraft.attach(model, tiny_overlay(model, layers=layers, **settings))
        return errors(logits(model, cache=new_cache(model)), stock)

    exact = float(errors_under(block=sum(PASSES)).max())
    rounded, dropping = (float(errors_under(block=4, kept=kept).median()) for kept in ((4, 4, 4), (0, 0, 0)))
    # The survey must also know whether the stock class itself gives the same logits in chunks as in one pass.
    chunking = float(errors(stock, whole).max())
    right = exact < EXACT and 0 < rounded < ROUNDED and (chunking < EXACT) == found.continues_in_chunks
    return {
        "outcome": "passed" if right and dropping > 5 * rounded else "failed",
        **{"exact": exact, "rounded": rounded, "dropping": dropping, "kinds": kinds},
        "stock_chunking": chunking,
    }


def _at_full_size(model_type):
    """A type that cannot be made small may still be refused for what it is, since a survey needs no weights."""
    try:
        survey(transformers.CONFIG_MAPPING[model_type]())
    except Exception as failure:
        if "cannot take a compressed cache" in str(failure) and "does not run" not in str(failure):
            return _refused(failure)
    return None


def _refused(refusal):
    reason = str(refusal).partition(": ")[2].partition(" (")[0].removesuffix(".")
    return {"outcome": "refused", "reason": reason, "detail": _described(refusal)}


def _described(failure):
    return f"{type(failure).__name__}: {failure}"[:300]


def lists(results):
    """Return Markdown: a paragraph for each outcome, but a table of reasons for the refused types."""
    outcomes, reasons = defaultdict(list), defaultdict(list)
    for name, result in sorted(results.items()):
        outcomes[result["outcome"]].append(name)
        if "reason" in result:
            reasons[result["reason"]].append(name)
    parts = [
        textwrap.fill(f"**{outcome.capitalize()} ({len(names)}):** {', '.join(names)}", 120, break_on_hyphens=False)
        for outcome, names in sorted(outcomes.items(), key=lambda item: -len(item[1]))
        if outcome != "refused"
    ]
    rows = [f"| {reason} | {', '.join(names)} |" for reason, names in sorted(reasons.items())]
    table = "\n".join([f"| Refused ({len(outcomes['refused'])}), because | Model types |", "|---|---|", *rows])
    return "\n\n".join([*parts, table])


def main(path, again):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    lines = path.read_text().splitlines() if path.exists() else []
    results = {record["type"]: record for record in map(json.loads, lines)}
    for name in again or [each for each in TYPES if each not in results]:
        try:
            results[name] = {"type": name, **examine(name)}
        except Exception as failure:
            results[name] = {"type": name, "outcome": "failed", "detail": _described(failure)}
        print(results[name], file=sys.stderr)
        with path.open("a") as file:
            print(json.dumps(results[name]), file=file)
    print(lists(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
