"""The commands that make a hybrid."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from regraft.cli import options
from regraft.cli.output import dumps, show


def retrofit(
    source: Annotated[str, Argument(metavar="SOURCE", help="The teacher: a folder or a Hub id.")],
    out: Annotated[
        Path | None, Argument(metavar="OUT", help="The folder for the hybrid, its report and its model card.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", "-n", help="Forecast the gain and the cost from the config alone; write nothing.")
    ] = False,
    mixer: Annotated[
        str | None, Option(metavar="KIND", help="auto, window, gdn, kda, mamba or mamba2.  [default: auto]")
    ] = None,
    layers: options.Layers = None,
    speedup: options.Speedup = None,
    cache: options.Cache = None,
    max_kl: options.MaxKl = None,
    keep: options.Keep = None,
    recurrent: options.Recurrent = None,
    task: Annotated[
        list[str] | None,
        Option(metavar="NAME=FILE", help="Your own prompts, to calibrate, choose and judge on. Repeatable."),
    ] = None,
    match: options.TaskMatch = None,
    limit: options.TaskLimit = None,
    answer_tokens: options.AnswerTokens = None,
    data: options.Data = None,
    tokens: Annotated[
        int | None, Option(min=1, metavar="N", help="Tokens to train on, over all stages.  [default: the recipe's]")
    ] = None,
    recipe: Annotated[
        str | None, Option(metavar="NAME|YAML", help="auto, recurrent, supernet, apriel-h1[-published], or a file.")
    ] = None,
    target: options.Target = None,
    context: options.Context = None,
    batch: options.Batch = None,
    device: options.Device = None,
    memory: options.Memory = None,
    bandwidth: options.Bandwidth = None,
    lengths: options.Lengths = None,
    shared_prefix: options.SharedPrefix = None,
    weights: options.Weights = None,
    gpus: options.Gpus = None,
    kv_memory: options.KvMemory = None,
    reuse: Annotated[
        Path | None, Option(metavar="RUN", help="Take the search of this finished run, and build for another aim.")
    ] = None,
    template_option: options.TemplateOption = None,
    seed: options.Seed = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Turn a model into a faster hybrid.

    It searches, converts and measures. Windows and recurrent mixers are trained too.

    A stopped run resumes when it is run again. For several GPUs: torchrun --nproc-per-node N -m regraft retrofit ...
    """
    from regraft.pipeline.retrofit import retrofit

    report = retrofit(
        source,
        out,
        mixer=mixer,
        layers=layers,
        speedup=speedup,
        cache=cache,
        max_kl=max_kl,
        keep=keep,
        recurrent=recurrent,
        tasks=task or (),
        match=match,
        limit=limit,
        answer_tokens=answer_tokens,
        data=data or (),
        tokens=tokens,
        recipe=recipe,
        target=target,
        context=context,
        batch=batch,
        device=device,
        memory=memory,
        bandwidth=bandwidth,
        lengths=lengths,
        shared_prefix=shared_prefix,
        weights=weights,
        gpus=gpus,
        kv_memory=kv_memory,
        reuse=reuse,
        seed=seed,
        template_options=template_option or (),
        overwrite=overwrite,
        dry_run=dry_run,
    )
    closing = (
        "Nothing was written." if dry_run or not out else f"Wrote {out}. The full report is {out / 'report.html'}."
    )
    show(dumps(report.to_json()) if as_json else f"{report}\n\n{closing}")


def convert(
    source: Annotated[str, Argument(help="A model or a LoRA adapter: a folder, or NAME[@REVISION] on the Hub.")],
    out: Annotated[Path, Argument(help="The folder to write.")],
    surgery: Annotated[
        list[Path] | None, Option("--surgery", "-s", metavar="YAML", help="A surgery. Several are applied in order.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", "-n", help="Print the plan; read no weights, write nothing.")] = False,
    show_plan: Annotated[bool, Option("--show-plan", help="Print the plan, then convert.")] = False,
    verbose: Annotated[bool, Option("--verbose", "-v", help="Print the plan and the new config.")] = False,
    source_format: Annotated[
        str | None,
        Option("--source-format", "-f", metavar="FORMAT", help="Read an unknown model_type as this family."),
    ] = None,
    seed: options.Seed = None,
    max_shard_size: Annotated[str, Option(metavar="SIZE", help="Bytes in a weights file, such as 500MB.")] = "5GiB",
    overwrite: options.Overwrite = False,
) -> None:
    """Change a model's mixers as YAML surgeries say."""
    from regraft.checkpoint.output import check_output
    from regraft.checkpoint.sizes import format_size, parse_size
    from regraft.surgery.convert import convert

    shard_size = parse_size(max_shard_size)
    check_output(out, overwrite or dry_run, [source])
    blueprint = convert(source, out, surgery or [], source_format=source_format, seed=seed or 0, dry_run=True)
    if verbose:
        show(dumps(blueprint.architecture.to_config()), end="\n\n")
    if dry_run or show_plan or verbose:
        show(blueprint.tree(), end="\n\n")
    if not dry_run:
        blueprint.write(out, overwrite, shard_size)
    show(blueprint.layer_map())
    show(
        f"{'Would write' if dry_run else 'Wrote'} {out}: {len(blueprint.names):,} tensors "
        f"from {len(blueprint.sources):,} of the source's, {format_size(blueprint.nbytes)}."
    )


def distill(
    student: Annotated[str, Argument(metavar="STUDENT", help="A converted model, or a finished hybrid to go on from.")],
    out: Annotated[Path, Argument(metavar="OUT", help="The folder to write the trained model to.")],
    teacher: Annotated[
        str | None,
        Option("--teacher", metavar="TEACHER", help="The model to learn from.  [default: a finished hybrid's]"),
    ] = None,
    data: options.Data = None,
    tokens: Annotated[int | None, Option(metavar="N", help="Tokens to train on, over all stages.")] = None,
    template_option: options.TemplateOption = None,
    seed: options.Seed = None,
    config: Annotated[
        Path | None, Option(metavar="YAML", help="The stages and their settings. Default: fit, align, distill.")
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Train a student to answer like its teacher.

    A stopped run resumes when it is run again. For several GPUs: torchrun --nproc-per-node N -m regraft distill ...
    """
    from regraft.training.defaults import given_config

    given_config(config, data or (), tokens, seed)  # a mistake here is told before torch is imported

    from regraft.pipeline.distill import distill

    summary = distill(
        student,
        out,
        teacher=teacher,
        data=data or (),
        tokens=tokens,
        seed=seed,
        template_options=template_option or (),
        config=config,
        overwrite=overwrite,
    )
    if as_json:
        show(dumps(summary.to_json()))
        return
    rows = [("before", "", summary.before)]
    rows += [(each.type, f"{each.tokens:,} tokens in {each.seconds:,.0f} s", each.held_out) for each in summary.stages]
    for name, cost, quality in rows:
        if cost or quality:
            show(f"{name:<10}{cost:<32}{f'held-out {quality}' if quality else ''}".rstrip())
    if summary.kept_after == 0:
        show(f"No later weights measured better than the student's own ({summary.kept}), so those were kept.")
    elif summary.kept_after:
        show(f"The weights after {summary.kept_after:,} tokens measured best ({summary.kept}), and were kept.")
    generated = f", and the teacher generated {summary.generated_tokens:,}" if summary.generated_tokens else ""
    show(f"Wrote {out}. It was trained on {summary.trained_tokens:,} tokens{generated}.")
    if (out / "report.html").is_file():
        show(f"The full report is {out / 'report.html'}.")


def search(
    model: options.Model,
    method: Annotated[str, Option(metavar="NAME", help="heads, auto, loo, mmr, swap, window, supernet or uniform.")],
    out: Annotated[
        Path | None,
        Option("--out", metavar="OUT", help="The folder for surgery.yaml and scores.json.  [default: search-NAME]"),
    ] = None,
    mixer: Annotated[
        str | None, Option(metavar="KIND", help="window, gdn, kda, mamba or mamba2.  [default: the method's own]")
    ] = None,
    layers: options.Layers = None,
    speedup: options.Speedup = None,
    cache: options.Cache = None,
    max_kl: options.MaxKl = None,
    keep: options.Keep = None,
    recurrent: options.Recurrent = None,
    context: options.Context = None,
    batch: options.Batch = None,
    device: options.Device = None,
    memory: options.Memory = None,
    bandwidth: options.Bandwidth = None,
    target: options.Target = None,
    teacher: Annotated[
        str | None, Option("--teacher", metavar="TEACHER", help="The original, if MODEL is already a hybrid.")
    ] = None,
    data: options.Data = None,
    task: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[=FILE]",
            help="Your own prompts, to calibrate and choose on. Repeatable. For loo, also a benchmark to rank by.",
        ),
    ] = None,
    match: options.TaskMatch = None,
    limit: options.TaskLimit = None,
    answer_tokens: options.AnswerTokens = None,
    steps: Annotated[
        int | None, Option(min=1, metavar="N", help="mmr: training steps for each layer.  [default: 100]")
    ] = None,
    config: Annotated[
        Path | None, Option(metavar="YAML", help="Further settings, with the keys of a recipe's search.")
    ] = None,
    template_option: options.TemplateOption = None,
    seed: options.Seed = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Find which KV heads or layers to convert, and write the surgery that does it."""
    from regraft.pipeline.search import search

    out = out or Path(f"search-{method.lower()}")
    result = search(
        model,
        out,
        method=method,
        mixer=mixer,
        layers=layers,
        speedup=speedup,
        cache=cache,
        max_kl=max_kl,
        keep=keep,
        recurrent=recurrent,
        context=context,
        batch=batch,
        device=device,
        memory=memory,
        bandwidth=bandwidth,
        target=target,
        teacher=teacher,
        data=data or (),
        task=task,
        match=match,
        limit=limit,
        answer_tokens=answer_tokens,
        steps=steps,
        config=config,
        seed=seed or 0,
        template_options=template_option or (),
        overwrite=overwrite,
    )
    closing = f"Wrote {out / 'surgery.yaml'}, which `regraft convert -s` takes, and {out / 'scores.json'}."
    show(dumps(result.to_json()) if as_json else f"{result}\n{closing}")
