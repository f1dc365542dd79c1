"""Turn a trained attention model into a faster hybrid that still answers like the original.

The public API is one function for each command, `attach` and `detach`, `UserError`, and what `regraft.model` and
`regraft.mixers` export. Each function is imported when it is first used, so that `import regraft` loads neither torch
nor transformers.
"""

from typing import TYPE_CHECKING

from regraft.errors import UserError
from regraft.lazy import lazy_attributes
from regraft.version import __version__

if TYPE_CHECKING:
    from regraft.data.preview import preview
    from regraft.evaluation.suite import evaluate as eval
    from regraft.execution.replies import generate
    from regraft.exporters.export import export
    from regraft.exporters.inspect import inspect
    from regraft.perf.bench import bench
    from regraft.pipeline.distill import distill
    from regraft.pipeline.forecast import forecast
    from regraft.pipeline.retrofit import retrofit
    from regraft.pipeline.search import search
    from regraft.stock.attach import attach, detach
    from regraft.surgery.convert import convert

__all__ = [
    "UserError",
    "attach",
    "bench",
    "convert",
    "detach",
    "distill",
    "eval",
    "export",
    "forecast",
    "generate",
    "inspect",
    "preview",
    "retrofit",
    "search",
]

_HOMES = {
    "attach": "stock.attach:attach",
    "bench": "perf.bench:bench",
    "convert": "surgery.convert:convert",
    "detach": "stock.attach:detach",
    "distill": "pipeline.distill:distill",
    "eval": "evaluation.suite:evaluate",
    "export": "exporters.export:export",
    "forecast": "pipeline.forecast:forecast",
    "generate": "execution.replies:generate",
    "inspect": "exporters.inspect:inspect",
    "preview": "data.preview:preview",
    "retrofit": "pipeline.retrofit:retrofit",
    "search": "pipeline.search:search",
}
__getattr__ = lazy_attributes(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
