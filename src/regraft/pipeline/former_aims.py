"""The aim that versions 1 and 2 took where none was given, for a run that was stopped under them. Imports no torch."""

from regraft.recipes.schedule import Schedule, layer_count

_SPEEDUP = 2.25
_MOST_BY_HEAD = 0.25  # of the KV cache, even where the device would reach that speed-up with more
_FALLBACK_SAVING = 0.75  # of the time that a hybrid can save, where none reaches that speed-up


def former_aim(schedule: Schedule, layer_share: float | None) -> dict[str, float]:
    """Return the fields of the goal. `schedule` has the stored steps, and `layer_share` is the stored recipe's."""
    problem = schedule.problem
    assert problem is not None
    if layer_share is not None:
        return {"layers": layer_count(layer_share, problem.teacher)}
    speedup, ceiling = _SPEEDUP, problem.speedup(problem.fastest)
    if ceiling < _SPEEDUP * 1.1:
        speedup = 1 / (1 - _FALLBACK_SAVING * (1 - 1 / ceiling))
    is_by_head = problem.config.record.by_head and not problem.goal.has_stock_target
    if is_by_head and problem.smallest_share < _MOST_BY_HEAD < problem.cost.share_for(speedup):
        return {"cache": _MOST_BY_HEAD}
    return {"speedup": speedup}
