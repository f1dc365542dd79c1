"""Fills the templates of the page and the card. Both escape every value, so a prompt or a reply is only ever text."""

import re
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from regraft.checkpoint.output import add_to_output
from regraft.checkpoint.side_files import LICENCE_FILES
from regraft.evaluation.metrics import fits_windows, nats, percent, sections
from regraft.evaluation.scoreboard import COLUMNS, LEGEND, scoreboards
from regraft.report import canvas, plots
from regraft.report.frontier import frontier_plot
from regraft.report.layout import MixerGrid
from regraft.report.overview import TESTS_NOTHING, aim, headlines, ledger
from regraft.report.record import Report, duration
from regraft.report.replies import long_replies
from regraft.report.serving import serving
from regraft.report.teacher import TEACHER, Licence, teacher_licence
from regraft.report.verdict import opening
from regraft.surgery.teacher import is_hub_id
from regraft.terminal import printable

# Marks of emphasis, code, links, HTML, tables and maths, and the places where a bare address becomes a link.
_MARKDOWN_INLINE = re.compile(r"[\\`*_\[\]<>&|~$#@]|:(?=//)|(?<=www)\.", re.IGNORECASE)
_OPENS_A_LIST = re.compile(r"^(?=[-+])|^\d+(?=[.)](?: |$))")


class _Markdown(str):
    """Text that is meant as Markdown, and is not escaped."""


def write_presentation(report: Report, out: Path, teacher_name: str) -> None:
    """Write report.html and README.md into `out`, which holds the model.

    Both may be published, so they name no path but those in `report`, and their commands run inside `out`.
    `teacher_name` is the teacher as the user named it. It is written only if it is a Hub id.
    """
    base_model = teacher_name.partition("@")[0] if is_hub_id(teacher_name) else None
    card = render_card(report, out, teacher_licence(teacher_name), base_model)
    add_to_output(out, {"report.html": render_page(report, out), "README.md": card})


def render_page(report: Report, folder: Path) -> str:
    return _render(
        "report.html.jinja",
        report,
        folder,
        {"autoescape": True, "finalize": lambda value: value if isinstance(value, Markup) else printable(str(value))},
        canvas=canvas,
        frontier=frontier_plot(report),
        score_plots=plots.layer_scores(report),
        position_plot=plots.kl_by_position(report),
        cache_plot=plots.cache_by_context(report),
        curves=plots.training_curves(report),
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
        {"finalize": escape_markdown},
        fenced=_fenced,
        recalled_to=max((tally["length"] for kind in recall for tally in kind["by_length"]), default=0),
        licence=licence,
        licence_files=sorted(path.name for pattern in LICENCE_FILES for path in folder.glob(pattern)),
    )
    return f"---\n{yaml.safe_dump(metadata | {'tags': ['regraft', 'hybrid']}, sort_keys=False)}---\n\n{body}"


def escape_markdown(value: object) -> str:
    """Put `value` on one line that GitHub and the Hub show as written, in a heading, a sentence or a table's cell."""
    if isinstance(value, _Markdown):
        return value
    line = " ".join(printable(str(value)).split())
    return _OPENS_A_LIST.sub(r"\g<0>\\", _MARKDOWN_INLINE.sub(r"\\\g<0>", line))


def _fenced(text: str, language: str = "text") -> _Markdown:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return _Markdown(f"{fence}{language}\n{printable(text)}\n{fence}")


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
        "nats": nats,
        "percent": percent,
        "duration": duration,
        "paint": lambda tokens: canvas.Paint.for_mixer(tokens, report.goal.context),
        "predicted_for": report.predicted_for,
    }
    environment.tests["inside_windows"] = fits_windows
    environment.globals["TESTS_NOTHING"] = TESTS_NOTHING
    measured = [report.speed_section(), *sections(report.quality)]
    return environment.get_template(template).render(
        report=report,
        teacher=None if report.teacher == TEACHER else report.teacher,
        opening=opening(report.quality, report.goal.context, ".", report.teacher),
        scoreboards=scoreboards({"hybrid": report.quality}),
        columns=COLUMNS,
        legend=LEGEND,
        headlines=headlines(report),
        aim=aim(report),
        layout=MixerGrid(report.mixers),
        suite_sections=[section for section in measured if section.has_scores_kept],
        other_sections=[section for section in measured if not section.has_scores_kept],
        long_replies=long_replies(report.quality),
        replies=report.quality.get("generation", {}).get("replies", []),
        smallest_window=report.quality.get("smallest_window"),
        serving=serving(folder),
        **values,
    )
