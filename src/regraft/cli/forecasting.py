"""The command that forecasts a finished hybrid. `retrofit --dry-run` forecasts one that is yet to be made."""

from typing import Annotated

from typer import Argument, Option

from regraft.cli import options
from regraft.cli.output import dumps, show


def forecast(
    hybrid: Annotated[str, Argument(metavar="HYBRID", help="A hybrid or an overlay: a folder or a Hub id.")],
    teacher: Annotated[
        str | None,
        Option("--teacher", metavar="TEACHER", help="The original, or a quantised copy.  [default: the hybrid's own]"),
    ] = None,
    lengths: options.Lengths = None,
    shared_prefix: options.SharedPrefix = None,
    weights: options.Weights = None,
    gpus: options.Gpus = None,
    device: options.Device = None,
    memory: options.Memory = None,
    bandwidth: options.Bandwidth = None,
    kv_memory: options.KvMemory = None,
    context: options.Context = None,
    batch: options.Batch = None,
    as_json: options.AsJson = False,
) -> None:
    """Forecast a hybrid's requests and throughput in vLLM.

    It stands beside the teacher, and the teacher's 8-bit and 4-bit KV caches. Only configs are read.
    --context, --batch and --device are by default those that the hybrid was made for.
    """
    from regraft.pipeline.forecast import forecast

    found = forecast(
        hybrid,
        teacher=teacher,
        lengths=lengths,
        shared_prefix=shared_prefix,
        weights=weights,
        gpus=gpus,
        kv_memory=kv_memory,
        context=context,
        batch=batch,
        device=device,
        memory=memory,
        bandwidth=bandwidth,
    )
    show(dumps(found.to_json()) if as_json else str(found))
