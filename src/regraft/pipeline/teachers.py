"""Finds a finished hybrid's teacher again.

A report names no folder of this machine, so it knows its teacher by a fingerprint. Where each teacher was last seen
is kept apart from it, in the user's cache folder.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from regraft.checkpoint.location import read_json
from regraft.checkpoint.output import cache_folder, write_whole
from regraft.errors import UserError
from regraft.pipeline.commands import Command
from regraft.pipeline.saved_search import searched_teacher
from regraft.report.record import Report
from regraft.report.teacher import TEACHER
from regraft.surgery.blueprint import Blueprint, open_model
from regraft.surgery.parts import deduplicated, parts_of, same_parts
from regraft.surgery.teacher import is_hub_id


def published_name(teacher: Blueprint) -> str:
    """Return the teacher's Hub id, or a placeholder if it is a folder."""
    name = str(teacher.location)
    return name if is_hub_id(name) else TEACHER


def remember(teacher: Blueprint) -> None:
    name = str(teacher.location)
    if Path(name).is_dir():
        with suppress(OSError):  # a home may be read-only
            write_whole(_entry(teacher.fingerprint()), str(Path(name).resolve()))


def report_of(model: Blueprint) -> Report | None:
    path = model.location.file("report.json")
    if path is None:
        return None
    try:
        report = Report.model_validate(read_json(path))
        Command.parse_all(report.command)
    except (ValidationError, ValueError):
        raise UserError(f"{path} is not a report of regraft's. Move it away, and pass --teacher.") from None
    return report


def find_teacher(hybrid: Blueprint, report: Report) -> Blueprint:
    """Return the model that `hybrid` was made from, and never another that has taken its name."""
    fingerprint = report.teacher_fingerprint or searched_teacher(hybrid)
    others = []
    for name in dict.fromkeys(_likely_places(hybrid, report, fingerprint)):
        try:
            candidate = open_model(name)
        except UserError:
            continue
        is_teacher = candidate.fingerprint() == fingerprint if fingerprint else _is_source_of(hybrid, candidate)
        if is_teacher:
            return candidate
        others.append(name)
    problem = f"{others[0]} is another model than the teacher" if others else "Could not find the teacher"
    raise UserError(f"{problem} that {hybrid.location} was made from. Name it with --teacher.")


def _likely_places(hybrid: Blueprint, report: Report, fingerprint: str | None) -> Iterator[str]:
    if fingerprint and _entry(fingerprint).is_file():
        yield _entry(fingerprint).read_text(encoding="utf-8")
    if report.teacher == TEACHER:
        return
    beside = hybrid.folder.parent / report.teacher
    if beside.is_dir():
        yield str(beside)
    yield report.teacher


def _is_source_of(hybrid: Blueprint, candidate: Blueprint) -> bool:
    """Whether every part of the hybrid is the candidate's, weight for weight, but for the mixers that were replaced."""
    ours, theirs = hybrid.architecture, candidate.architecture
    if len(ours.mixers) != len(theirs.mixers):
        return False
    replaced = {layer for layer, mixer in enumerate(ours.mixers) if mixer != theirs.mixers[layer]}
    unchanged = [part for part in parts_of(ours) if not (part.group == "mixers" and part.layer in replaced)]
    same = same_parts(deduplicated(hybrid, candidate), candidate)
    return all(part.name in same for part in unchanged)


def _entry(fingerprint: str) -> Path:
    return cache_folder() / "teachers" / fingerprint
