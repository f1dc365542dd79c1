"""The flags that name the user's own tasks. Imports no torch."""

from collections.abc import Sequence
from typing import Any, Self

from regraft.errors import UserError
from regraft.perf.goal import Goal
from regraft.schema import Size, Strict, parse_config


class TaskFlags(Strict):
    """They mean what they do in `regraft eval`."""

    task: tuple[str, ...] = ()
    match: str | None = None
    limit: Size | None = None
    answer_tokens: Size | None = None

    @classmethod
    def of(cls, tasks: str | Sequence[str] | None, goal: Goal, **flags: Any) -> Self:
        """Refuse `--keep`, or one of these flags, where there is no task."""
        given = [name for name, value in ({"keep": goal.keep} | flags).items() if value is not None]
        if given and not tasks:
            raise UserError(f"--{given[0].replace('_', '-')} is for a task of your own. Add --task NAME=FILE.")
        return parse_config(cls, flags | {"task": [tasks] if isinstance(tasks, str) else list(tasks or ())}, "")
