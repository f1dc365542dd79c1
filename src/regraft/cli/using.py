"""The commands that show, run and export a model."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from regraft.cli import options
from regraft.cli.output import dumps, show


def inspect(model: options.Model, as_json: options.AsJson = False) -> None:
    """Show a model's layers, parameters, cache sizes and runtimes."""
    from regraft.exporters.inspect import inspect

    inspection = inspect(model)
    show(dumps(inspection.to_json()) if as_json else str(inspection))


def preview(
    model: options.Model,
    data: options.Data = None,
    rows: Annotated[int, Option(min=1, metavar="N", help="How many to show of each source.")] = 3,
    length: Annotated[int, Option(min=2, metavar="T", help="The tokens in a training row.")] = 1024,
    replies_only: Annotated[bool, Option("--replies-only", help="Score only the replies, as sft does.")] = False,
    template_option: options.TemplateOption = None,
    seed: options.Seed = None,
    as_json: options.AsJson = False,
) -> None:
    """Show some data as it will be trained on, and what is left out. Reads no weights."""
    from regraft.data.preview import preview

    found = preview(
        model,
        data or (),
        rows=rows,
        length=length,
        replies_only=replies_only,
        template_options=template_option or (),
        seed=seed or 0,
    )
    show(dumps(found.to_json()) if as_json else str(found))


def generate(
    model: options.Model,
    prompt: Annotated[str | None, Argument(help="What the user says, or - to read it from standard input.")] = None,
    prompt_file: Annotated[Path | None, Option(metavar="FILE", help="Read the prompt from a UTF-8 file.")] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system prompt.")] = None,
    chat: Annotated[bool, Option("--chat", help="Hold a chat: each line of standard input is a turn.")] = False,
    teacher: Annotated[str | None, Option(metavar="MODEL", help="Show this model's reply beside MODEL's.")] = None,
    overlay: options.Overlay = None,
    max_new_tokens: Annotated[int, Option(help="The longest reply.")] = 256,
    temperature: Annotated[float | None, Option(help="0 is greedy. By default, as the generation config says.")] = None,
    template_option: options.TemplateOption = None,
    seed: options.Seed = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it stands, with no chat template.")] = False,
    placement: options.Placement = None,
) -> None:
    """Stream a reply, or hold a chat."""
    from regraft.cli.conversation import STANDARD_INPUT, show_beside, show_replies, typed_lines
    from regraft.execution.replies import generate, read_prompt, read_turns

    if prompt is None and prompt_file == Path("-"):
        prompt, prompt_file = "-", None
    if prompt == "-" and prompt_file is None:
        prompt = None if chat else read_prompt(sys.stdin.buffer.read(), STANDARD_INPUT)
    pieces = generate(
        model,
        prompt,
        prompt_file=prompt_file,
        system=system,
        chat=read_turns(typed_lines(), STANDARD_INPUT) if chat else None,
        teacher=teacher,
        overlay=overlay,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        seed=seed or 0,
        template_options=template_option or (),
        raw=raw,
        placement=placement,
    )
    if teacher is not None:
        show_beside(pieces, model, f"{teacher} (teacher)")
    else:
        show_replies(pieces, chat)


def export(
    model: options.Model,
    out: Annotated[Path, Argument(help="The folder to write. For GGUF it may be a file, named *.gguf.")],
    format: Annotated[str, Option(metavar="apriel2|transformers|gguf|overlay", help="What will read it.")],
    dtype: Annotated[
        str | None,
        Option(help="Round the weights to float32, bfloat16, float16 or, for GGUF, q8_0. By default none is rounded."),
    ] = None,
    placement: options.Placement = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Write a checkpoint that runs without regraft, or the overlay alone."""
    from regraft.exporters.export import export

    result = export(model, out, format, dtype=dtype, placement=placement, overwrite=overwrite)
    if as_json:
        show(dumps(result.to_json()))
        return
    measured = "weight: {:.2g}" if result.kl is None else "float32 logit: {:.2g} (KL {:.2g})"
    kind = f"an overlay for {result.model_type}" if result.format == "overlay" else result.model_type
    show(f"Wrote {result.path} as {kind}.")
    show(f"Largest difference in a {measured.format(result.largest_difference, result.kl)}.")
    show("\n  ".join(["Run it with:", *result.commands]))
