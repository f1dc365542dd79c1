"""The commands that measure a model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from regraft.cli import options
from regraft.cli.output import dumps, show


def eval(
    models: Annotated[
        list[str],
        Argument(metavar="MODEL...", help="A folder, or a Hub id as NAME or NAME@REVISION. Several are compared."),
    ],
    teacher: Annotated[
        str | None, Option("--teacher", metavar="TEACHER", help="Measure KL from it, and show its figures too.")
    ] = None,
    overlay: options.Overlay = None,
    data: Annotated[
        list[str] | None, Option(metavar="PATH", help="Unseen text or chats for KL and perplexity. Repeatable.")
    ] = None,
    task: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[=PATH]",
            help="likelihood, recall, generation, long (these four by default); long=T,T for the long-context suite at "
            "those lengths; mmlu, arc, piqa, gsm8k, math500 (from PATH or the Hub); lm-eval:NAME; or any other NAME "
            "with a file of your own questions and answers. Repeatable.",
        ),
    ] = None,
    match: Annotated[
        str | None,
        Option(
            metavar="HOW",
            help="How your own tasks are scored: auto, exact, contains or choice.  [default: from their rows]",
        ),
    ] = None,
    fail_under: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            help="Exit with status 1 unless each task is shown to keep this share of the teacher's score, say 0.99.",
        ),
    ] = None,
    flags: Annotated[bool, Option(help="Also ask the teacher with vLLM's 8-bit and 4-bit KV caches.")] = True,
    replies_only: Annotated[
        bool, Option("--replies-only", help="Count only the assistant's replies in KL and perplexity.")
    ] = False,
    chat_template: Annotated[
        bool, Option("--chat-template", help="Have lm-eval use the model's chat template.")
    ] = False,
    context: Annotated[
        int | None,
        Option(min=16, metavar="T", help="The longest text.  [default: what the model was made for, or 2048]"),
    ] = None,
    tokens: Annotated[int | None, Option(min=1, metavar="N", help="Tokens of data to score.  [default: 4096]")] = None,
    limit: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Questions from each task.  [default: 200; long: 64; more with --fail-under]"),
    ] = None,
    shots: Annotated[int | None, Option(min=0, metavar="N", help="Solved examples before each question.")] = None,
    answer_tokens: Annotated[
        int | None, Option(min=1, metavar="N", help="The longest written answer to a task.  [default: 512]")
    ] = None,
    placement: options.Placement = None,
    template_option: options.TemplateOption = None,
    seed: options.Seed = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure the quality of one model, or several, beside the teacher's."""
    from regraft.data.sources import check_sources

    check_sources(data or ())  # before torch takes its seconds to load

    from regraft.evaluation.gate import gate_lines
    from regraft.evaluation.suite import DEFAULT_TASKS, evaluate
    from regraft.evaluation.summary import summarise
    from regraft.terminal import say

    results = evaluate(
        models if len(models) > 1 else models[0],
        teacher,
        overlay=overlay,
        data=data or (),
        tasks=task or DEFAULT_TASKS,
        context=context,
        tokens=tokens,
        limit=limit,
        shots=shots,
        answer_tokens=answer_tokens,
        match=match,
        replies_only=replies_only,
        chat_template=chat_template,
        fail_under=fail_under,
        flags=flags,
        placement=placement,
        seed=seed or 0,
        template_options=template_option or (),
    )
    show(dumps(results) if as_json else summarise(results))
    if fail_under is None:
        return
    for found in results.get("models", [results]):
        (say if as_json else show)("\n".join(["", *gate_lines(found["fail_under"], found.get("model", "The model"))]))
    if not results["fail_under"]["passed"]:
        raise Exit(1)


def bench(
    model: options.Model,
    vs: Annotated[str | None, Option(metavar="TEACHER", help="The model to compare with.")] = None,
    batch: Annotated[
        list[int] | None, Option(metavar="B", help="Sequences decoded at once. Repeatable. [default: 1, 8]")
    ] = None,
    context: Annotated[
        list[int] | None, Option(metavar="T", help="Tokens in each. Repeatable. [default: 256, 2048]")
    ] = None,
    placement: options.Placement = None,
    overlay: options.Overlay = None,
    plot: Annotated[Path | None, Option(help="Also draw the figures, in a .png, .svg or .pdf file.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure prefill and decode speed, and memory."""
    from regraft.perf import bench as comparison
    from regraft.perf import display

    if plot is not None:
        display.check_plot_path(plot)
    batches, contexts = batch or comparison.BATCHES, context or comparison.CONTEXTS
    result = comparison.bench(model, vs, batches=batches, contexts=contexts, placement=placement, overlay=overlay)
    show(dumps(result) if as_json else display.format_bench(result))
    if plot is not None:
        display.save_plot(result, plot)
