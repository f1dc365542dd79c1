"""`regraft eval`."""

import json
from typing import Annotated

from typer import Argument, Option


def eval(
    model: Annotated[str, Argument(metavar="MODEL", help="A folder or a Hub id.")],
    teacher: Annotated[
        str | None, Option(metavar="MODEL", help="Measure KL from it, and show its figures too.")
    ] = None,
    data: Annotated[
        list[str] | None, Option(metavar="PATH", help="Unseen text or chats for KL and perplexity. May be repeated.")
    ] = None,
    task: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[=PATH]",
            help="likelihood, recall, generation (these three by default); mmlu, arc, piqa, gsm8k, math500 (from PATH "
            "or the Hub); lm-eval:NAME. May be repeated.",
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
    placement: Annotated[str | None, Option(metavar="NAME", help="The placement of a supernet to measure.")] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="Draws the texts, keys and questions.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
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
        seed=seed,
    )
    print(json.dumps(results, indent=2) if as_json else summarise(results))
