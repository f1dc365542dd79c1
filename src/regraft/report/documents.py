"""Fills the templates. Both escape every value, so a prompt, a reply or a file's name is only ever text."""

from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from regraft.checkpoint.location import read_json
from regraft.checkpoint.side_files import LICENCE_FILES
from regraft.report import frontier, markdown, palette, plots, readings
from regraft.report.headlines import aim, headlines, predicted_for
from regraft.report.layers import Layout, by_head, paints
from regraft.report.ledger import ledger
from regraft.report.licence import Licence, teacher_licence
from regraft.report.measures import heat_maps, measures, task_scores
from regraft.report.paths import Paths, is_hub_id
from regraft.report.record import Report
from regraft.report.replies import long_replies
from regraft.report.serving import serving
from regraft.report.verdict import verdict
from regraft.surgery.architecture import Architecture
from regraft.terminal import printable


def write_presentation(report: Report, folder: Path) -> None:
    """Write report.html and README.md into `folder`, which holds the model and is named in their commands."""
    (folder / "report.html").write_text(render_page(report, folder), encoding="utf-8")
    (folder / "README.md").write_text(render_card(report, folder, teacher_licence(report.teacher)), encoding="utf-8")


def render_page(report: Report, folder: Path) -> str:
    paint = paints(report)
    return _render(
        "report.html.jinja",
        report,
        folder,
        Paths.from_anywhere(folder, report.teacher),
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


def render_card(report: Report, folder: Path, licence: Licence) -> str:
    name = report.teacher.partition("@")[0]
    base = {"base_model": name, "base_model_relation": "finetune"} if is_hub_id(report.teacher) else {}
    metadata = {**licence.metadata, "library_name": "transformers", "pipeline_tag": "text-generation", **base}
    recall = [*report.quality.get("recall", {}).values(), report.quality.get("long_suite", {"by_length": []})]
    body = _render(
        "card.md.jinja",
        report,
        folder,
        Paths.from_inside(folder, report.teacher),
        {"finalize": markdown.escape},
        fenced=markdown.fenced,
        architecture=Architecture.from_config(read_json(folder / "config.json")),
        recalled_to=max((tally["length"] for kind in recall for tally in kind["by_length"]), default=0),
        licence=licence,
        licence_files=sorted(path.name for pattern in LICENCE_FILES for path in folder.glob(pattern)),
    )
    return f"---\n{yaml.safe_dump(metadata | {'tags': ['regraft', 'hybrid']}, sort_keys=False)}---\n\n{body}"


def _render(template: str, report: Report, folder: Path, paths: Paths, escaping: dict[str, Any], **values: Any) -> str:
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
        name=Path(report.teacher).name or report.teacher,
        verdict=verdict(report, paths.model, paths.teacher),
        headlines=headlines(report),
        aim=aim(report),
        layout=Layout(report.layers),
        measures=measures(report),
        task_scores=task_scores(report),
        long_replies=long_replies(report.quality),
        replies=report.quality.get("generation", {}).get("replies", []),
        smallest_window=report.quality.get("smallest_window"),
        serving=serving(folder, paths),
        **values,
    )
