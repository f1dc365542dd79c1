"""Fills the templates. Both escape every value, so a prompt, a reply or a file's name is only ever text."""

from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from regraft.checkpoint.location import read_json
from regraft.checkpoint.output import add_to_output
from regraft.checkpoint.side_files import LICENCE_FILES
from regraft.report import frontier, markdown, palette, plots, readings
from regraft.report.headlines import aim, headlines, predicted_for
from regraft.report.layers import Layout, by_head, paints
from regraft.report.ledger import ledger
from regraft.report.measures import heat_maps, measures, task_scores
from regraft.report.record import Report
from regraft.report.replies import long_replies
from regraft.report.serving import serving
from regraft.report.teacher import TEACHER, Licence, is_hub_id, teacher_licence
from regraft.report.verdict import verdict
from regraft.surgery.architecture import Architecture
from regraft.terminal import printable


def write_presentation(report: Report, out: Path, teacher_name: str) -> None:
    """Write report.html and README.md into `out`, which holds the model.

    Both may be published, so they name no path but those in `report`, and their commands run inside `out`.
    `teacher_name` is the teacher as the user named it. It is written only if it is a Hub id.
    """
    base_model = teacher_name.partition("@")[0] if is_hub_id(teacher_name) else None
    card = render_card(report, out, teacher_licence(teacher_name), base_model)
    add_to_output(out, {"report.html": render_page(report, out), "README.md": card})


def render_page(report: Report, folder: Path) -> str:
    paint = paints(report)
    return _render(
        "report.html.jinja",
        report,
        folder,
        {"autoescape": True, "finalize": lambda value: value if isinstance(value, Markup) else printable(str(value))},
        palette=palette,
        paint=paint,
        frontier=frontier.frontier_plot(report),
        score_plots=plots.layer_scores(report, paint),
        position_plot=plots.kl_by_position(report),
        cache_plot=plots.cache_by_context(report),
        curves=plots.training_curves(report),
        heat_maps=heat_maps(report),
        ledger=ledger(report),
    )


def render_card(report: Report, folder: Path, licence: Licence, base_model: str | None = None) -> str:
    base = {"base_model": base_model, "base_model_relation": "finetune"} if base_model else {}
    metadata = {**licence.metadata, "library_name": "transformers", "pipeline_tag": "text-generation", **base}
    recall = [*report.quality.get("recall", {}).values(), report.quality.get("long_suite", {"by_length": []})]
    body = _render(
        "card.md.jinja",
        report,
        folder,
        {"finalize": markdown.escape},
        fenced=markdown.fenced,
        architecture=Architecture.from_config(read_json(folder / "config.json")),
        recalled_to=max((tally["length"] for kind in recall for tally in kind["by_length"]), default=0),
        licence=licence,
        licence_files=sorted(path.name for pattern in LICENCE_FILES for path in folder.glob(pattern)),
    )
    return f"---\n{yaml.safe_dump(metadata | {'tags': ['regraft', 'hybrid']}, sort_keys=False)}---\n\n{body}"


def _render(template: str, report: Report, folder: Path, escaping: dict[str, Any], **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader(__package__),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        **escaping,
    )
    environment.filters |= {
        "spec": format,
        "count": "{:,}".format,
        "nats": readings.nats,
        "percent": readings.percent,
        "duration": readings.duration,
        "by_head": by_head,
        "predicted_for": lambda goal: predicted_for(report, goal),
    }
    environment.tests["inside_windows"] = readings.fits_windows
    environment.globals["TESTS_NOTHING"] = readings.TESTS_NOTHING
    return environment.get_template(template).render(
        report=report,
        teacher=None if report.teacher == TEACHER else report.teacher,
        verdict=verdict(report, ".", report.teacher),
        headlines=headlines(report),
        aim=aim(report),
        layout=Layout(report.layers),
        measures=measures(report),
        task_scores=task_scores(report),
        long_replies=long_replies(report.quality),
        replies=report.quality.get("generation", {}).get("replies", []),
        smallest_window=report.quality.get("smallest_window"),
        serving=serving(folder),
        **values,
    )
