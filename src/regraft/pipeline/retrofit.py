"""`regraft retrofit`: the main job."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from regraft.data.sources import Sources
from regraft.errors import UserError
from regraft.pipeline.request import make_request

if TYPE_CHECKING:
    from regraft.forecast import Forecast
    from regraft.report.record import Report


def retrofit(
    source: str | Path,
    out: str | Path | None = None,
    *,
    mixer: str | None = None,
    layers: int | None = None,
    speedup: float | None = None,
    cache: float | None = None,
    max_kl: float | None = None,
    data: Sources = (),
    tokens: int | None = None,
    recipe: str | Path | None = None,
    target: str | None = None,
    context: int | None = None,
    batch: int | None = None,
    device: str | None = None,
    memory: str | None = None,
    bandwidth: str | None = None,
    reuse: str | Path | None = None,
    template_options: Mapping[str, Any] | Sequence[str] | None = None,
    seed: int | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
) -> "Report | Forecast":
    """Turn `source` into a hybrid at `out`, with `report.json`, `report.html` and a model card beside its weights.

    The arguments are the flags of `regraft retrofit`. Work in progress lives in OUT.retrofitting, and the same call
    resumes from it. Under torchrun every rank makes the same call. A `dry_run` gives a forecast, and needs no `out`.
    """
    flags: dict[str, Any] = {"mixer": mixer, "layers": layers, "speedup": speedup, "cache": cache, "max_kl": max_kl}
    flags |= {"target": target, "context": context, "batch": batch, "device": device, "memory": memory}
    flags |= {"bandwidth": bandwidth, "recipe": recipe, "reuse": reuse, "tokens": tokens, "seed": seed}
    flags["template_options"] = [template_options] if isinstance(template_options, str) else template_options
    if dry_run:
        from regraft.forecast import forecast

        return forecast(source, **flags)
    if out is None:
        raise UserError("Give OUT, the folder for the hybrid. Only --dry-run needs none.")
    request = make_request(source, out, data, overwrite, **flags)

    from regraft.pipeline.run import Retrofit  # only now, so that most mistakes are told before torch has loaded

    return Retrofit(request).complete()
