"""Opening any model: by its family's record if it has one, and otherwise in its own class."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from regraft.checkpoint.header import ADAPTER_CONFIG
from regraft.checkpoint.location import Folder, Location, Unreachable, read_json
from regraft.checkpoint.reader import has_weights, locate
from regraft.errors import UserError
from regraft.surgery.blueprint import Blueprint, ModelSource, open_model
from regraft.surgery.families import FAMILIES
from regraft.surgery.families.family import NoRecord
from regraft.surgery.formats import detect_format
from regraft.surgery.outline import locate_config, outline
from regraft.surgery.overlay import Overlay

Planned = TypeVar("Planned")


def open_any(source: ModelSource, overlay: str | Path | None = None) -> Blueprint:
    """Open a model for work that changes no weight. An `overlay` is attached to it, as `regraft.attach` would."""
    if overlay is not None:
        location = source.location if isinstance(source, Blueprint) else locate(source)
        return in_own_class(location, overlay=Overlay.read(overlay))
    if isinstance(source, Blueprint):
        return source
    try:
        return open_model(source)
    except NoRecord:
        return in_own_class(locate(source))


def outline_any(source: str | Path, overlay: Overlay | None = None) -> Blueprint:
    """Return `outline(source)` for any model, with any `overlay` attached. Only its config has to be at hand."""
    if overlay is not None:
        return _outline_in_own_class(locate_config(source), overlay)
    try:
        return outline(source)
    except NoRecord:
        return _outline_in_own_class(locate_config(source))


def open_teacher(source: ModelSource, hybrid: Blueprint) -> Blueprint:
    """Open the teacher in the class that its hybrid runs in, so that the two differ by nothing else."""
    teacher = open_any(source)
    if hybrid.architecture.stock_class and not teacher.architecture.stock_class and not isinstance(source, Blueprint):
        with suppress(UserError):
            return in_own_class(teacher.location)
    return teacher


def with_source(source: ModelSource, plan: Callable[[Blueprint], Planned], outlined: bool = False) -> Planned:
    """Open the model that a hybrid is to be made of, and return `plan(model)`.

    Some families' records leave out a vision tower. Such a model stays in its own class, unless the plan needs ours.
    """
    if isinstance(source, Blueprint):
        return plan(source)
    location = locate_config(source) if outlined else locate(source)
    if _record_drops_vision(location):
        with suppress(NoRecord):
            return plan(_outline_in_own_class(location) if outlined else in_own_class(location))
    return plan(outline_any(source) if outlined else open_any(source))


def _record_drops_vision(location: Location) -> bool:
    path = location.file("config.json")
    format = path and not location.file(ADAPTER_CONFIG) and detect_format(read_json(path))
    return bool(format and FAMILIES[format].drops_vision)


def _outline_in_own_class(location: Location, overlay: Overlay | None = None) -> Blueprint:
    if not isinstance(location, Folder) or has_weights(location):
        with suppress(Unreachable):  # offline, a cached config still gives a forecast
            return in_own_class(location, overlay=overlay)
    return in_own_class(location, with_weights=False, overlay=overlay)


def in_own_class(location: Location, with_weights: bool = True, overlay: Overlay | None = None) -> Blueprint:
    """Open a model as its stock class reads it, whether or not its family has a record."""
    if location.file(ADAPTER_CONFIG):
        raise UserError(
            f"{location} is an adapter of a model that runs in its own class, so it cannot be merged here. Give its "
            "base: an overlay also serves that model's adapters. Or merge it with peft first."
        )
    from regraft.stock.blueprint import StockBlueprint  # which imports transformers

    return StockBlueprint.at(location, with_weights, overlay)
