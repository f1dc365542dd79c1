from typing import Annotated

from typer import Option

from regraft.cli import options
from regraft.cli.output import print_json


def eval(
    model: options.Model,
    teacher: Annotated[
        str | None, Option("--teacher", metavar="TEACHER", help="Measure KL from it, and show its figures too.")
    ] = None,
    data: Annotated[
        list[str] | None, Option(metavar="PATH", help="Unseen text or chats for KL and perplexity. Repeatable.")
    ] = None,
    task: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[=PATH]",
            help="likelihood, recall, generation (these three by default); mmlu, arc, piqa, gsm8k, math500 (from PATH "
            "or the Hub); lm-eval:NAME. Repeatable.",
        ),
    ] = None,
    context: Annotated[
        int | None, Option(min=16, metavar="T", help="The longest text, up to the model's limit.  [default: 2048]")
    ] = None,
    tokens: Annotated[int | None, Option(min=1, metavar="N", help="Tokens of data to score.  [default: 4096]")] = None,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="Questions from each task.  [default: 200]")] = None,
    shots: Annotated[int | None, Option(min=0, metavar="N", help="Solved examples before each question.")] = None,
    answer_tokens: Annotated[
        int | None, Option(min=1, metavar="N", help="The longest answer to gsm8k or math500.  [default: 512]")
    ] = None,
    placement: options.Placement = None,
    seed: options.Seed = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure a model's quality beside its teacher's."""
    from regraft.data.sources import check_sources

    check_sources(data or ())  # before torch takes its seconds to load

    from regraft.evaluation.suite import DEFAULT_TASKS, evaluate
    from regraft.evaluation.summary import summarise

    results = evaluate(
        model,
        teacher,
        data=data or (),
        tasks=task or DEFAULT_TASKS,
        context=context,
        tokens=tokens,
        limit=limit,
        shots=shots,
        answer_tokens=answer_tokens,
        placement=placement,
        seed=seed or 0,
    )
    if as_json:
        print_json(results)
    else:
        print(summarise(results))
