"""`regraft search`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from regraft.checkpoint.output import add_to_output, check_output, format_record, write_record
from regraft.checkpoint.written import is_written_by
from regraft.data.generation import generate_data
from regraft.data.sources import Sources, accounting_for, as_sources, check_sources, fingerprint, mixed_in
from regraft.errors import UserError, check_seed
from regraft.execution.journal import Journal
from regraft.execution.ranks import on_first_rank
from regraft.execution.weights import Loader
from regraft.model.template_options import TemplateOptions, with_options
from regraft.model.tokenizer import common_tokenizer, tokenizer_fingerprint
from regraft.perf.goal import Goal
from regraft.pipeline.migration import migrate
from regraft.pipeline.timing import time_against_teacher
from regraft.schema import Settings, as_document
from regraft.selection.config import SearchConfig, mixer_kind
from regraft.selection.problem import SearchProblem
from regraft.selection.result import SearchResult
from regraft.selection.search import Search, check_task
from regraft.surgery.blueprint import ModelSource, as_blueprint
from regraft.surgery.parts import deduplicated
from regraft.training.scorers import unfitted_scorers
from regraft.training.sinks import unfitted_sinks

_GENERATED_TOKENS = 8192


def search(
    model: ModelSource,
    out: str | Path,
    *,
    method: str,
    mixer: str | None = None,
    layers: int | None = None,
    speedup: float | None = None,
    cache: float | None = None,
    max_kl: float | None = None,
    context: int | None = None,
    batch: int | None = None,
    target: str | None = None,
    device: str | None = None,
    memory: str | None = None,
    bandwidth: str | None = None,
    teacher: ModelSource | None = None,
    data: Sources = (),
    task: str | None = None,
    steps: int | None = None,
    config: Settings | None = None,
    seed: int = 0,
    template_options: TemplateOptions = (),
    overwrite: bool = False,
) -> SearchResult:
    """Find which layers of `model` to convert, and write `surgery.yaml` and `scores.json` into the folder `out`.

    The arguments are the flags of `regraft search`. `config` has further settings, with the keys of a recipe's
    `search`. The teacher is by default the model itself. Work in progress lives in OUT.searching.
    """
    check_seed(seed)
    out, sources = Path(out).expanduser().resolve(), as_sources(data)
    aims = {"layers": layers, "speedup": speedup, "cache": cache, "max_kl": max_kl, "target": target}
    goal = Goal.of(**aims, context=context, batch=batch, device=device, memory=memory, bandwidth=bandwidth)
    settings = _settings(config, method=method.lower(), task=task, steps=steps).with_mixer(mixer).for_goal(goal)
    journal = Journal.beside(out, "searching")
    goal = goal.resuming(journal.saved_settings())
    model = as_blueprint(model)
    teacher = model if teacher is None else as_blueprint(teacher)
    inputs = [*model.inputs, *teacher.inputs, *(Path(source.path) for source in sources), *settings.files]
    inputs += [Path(config)] if isinstance(config, str | Path) else []
    if mixer_kind(mixer) != "auto" and model.architecture.is_supernet:
        raise UserError(f"{model.location} is a supernet, which has its own mixers. Leave out --mixer.")
    problem = SearchProblem(shared := deduplicated(model, teacher), teacher, goal, settings)
    if not is_written_by(journal.folder, out):
        check_output(out, overwrite, inputs)
    check_sources(sources)
    tokenizer = with_options(common_tokenizer(model, teacher), template_options)
    check_task(settings, seed)

    def contents() -> dict[str, object]:
        return {
            "the model": model.fingerprint(),
            "the teacher": teacher.fingerprint(),
            "the tokenizer or its chat template": tokenizer_fingerprint(tokenizer),
            **fingerprint([*sources, *settings.files]),
        }

    request = {
        **settings.model_dump(),
        **goal.settings(problem.cost.weight_cost),
        "data": [each.model_dump() for each in sources],
        "seed": seed,
    }
    loader = Loader(teacher)
    with journal.claimed(request | {"contents": on_first_rank(contents)}), accounting_for(sources):
        migrate(journal)
        generated, mixed, path = 0, sources, journal.folder / "generations.jsonl"
        if not sources:
            generated = generate_data(loader, tokenizer, journal, path, tokens=_GENERATED_TOKENS, seed=seed)
            mixed = mixed_in((), path, 1)
        result = Search(loader, problem, tokenizer, mixed, sources, seed, journal).run()
        result.effort.generated_tokens = generated
        for what, unfitted in ("token scorers", unfitted_scorers), ("sink logits", unfitted_sinks):
            if unfitted(shared.apply(result.surgery)):
                result.notes.append(f"A surgery has no weights. After `convert`, `regraft distill` fits its {what}.")

        def write(folder: Path) -> None:
            (folder / "surgery.yaml").write_text(surgery_yaml(result))
            write_record(folder / "scores.json", result)

        journal.write_output(out, overwrite, inputs, write)
    loader.release()
    speed, notes = on_first_rank(lambda: time_against_teacher(shared.apply(result.surgery), teacher, problem.goal))
    result.decode_speedup, result.notes = speed["decode_speedup"] if speed else None, result.notes + notes
    on_first_rank(lambda: add_to_output(out, {"scores.json": format_record(result)}))
    return result


def surgery_yaml(result: SearchResult) -> str:
    header = f"# Found by the method {result.method}. Apply it with: regraft convert MODEL OUT -s surgery.yaml\n"
    return header + yaml.safe_dump(result.surgery, sort_keys=False, default_flow_style=None, width=120)


def _settings(config: Settings | None, **flags: Any) -> SearchConfig:
    document = as_document(config or {}, "search")
    if isinstance(document.data, Mapping):
        document = replace(
            document, data={**document.data, **{key: flag for key, flag in flags.items() if flag is not None}}
        )
    return document.parse(SearchConfig)
