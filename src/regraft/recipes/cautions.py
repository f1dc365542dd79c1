"""Stated aims that have lost answers in our own runs. docs/results.md has the figures. Imports no torch."""

from regraft.recipes.schedule import Schedule
from regraft.selection.config import is_recurrent, kind_of

_ADVICE = "Leave out the aim to stay within the quality floor, or choose on your own task with --task and --keep."
# Each limit lies at a measured loss, or a little toward the nearest run that had none.
_CACHE_SHARE, _RECURRENT_SHARE, _WINDOW_SHARE, _MAX_KL = 0.08, 0.6, 0.4, 0.013
_BY_RECURRENT_HEADS = {
    1 / 8: "with GDN in an eighth of its KV heads and 538,000 tokens, Granite 350M kept 92% of its GSM8K score",
    1 / 4: "with GDN in a quarter of its KV heads and 538,000 tokens, Granite 350M kept 89% of its GSM8K score",
    1 / 2: "with GDN in half of its KV heads and 543,000 tokens, Granite 350M kept 72% of its GSM8K score",
}


def known_loss(schedule: Schedule) -> str | None:
    """Say what a hybrid like the one that is asked for has lost, if it has."""
    problem, goal = schedule.problem, schedule.goal
    if problem is None or not problem.mixers:
        return None
    if goal.max_kl is not None and goal.max_kl >= _MAX_KL:
        return (
            f"--max-kl {goal.max_kl:g} is likely to change answers: at a KL of 0.013, SmolLM2-135M gave 58% of its "
            f"teacher's replies, and 84% with an 8-bit KV cache. {_ADVICE}"
        )
    if goal.is_open:
        return None

    share, kinds = schedule.planned_share, set(map(kind_of, problem.mixers))
    if kinds == {"cache"} and share <= _CACHE_SHARE:
        evidence = "at 6%, SmolLM2-135M gave 58% of its teacher's replies, where it gave 78% at 12%"
    elif (heads := goal.recurrent) is not None and heads >= min(_BY_RECURRENT_HEADS):
        evidence = _BY_RECURRENT_HEADS[min(_BY_RECURRENT_HEADS, key=lambda measured: abs(measured - heads))]
    elif "mamba" in kinds and problem.whole_layers and share <= _RECURRENT_SHARE:
        evidence = "with Mamba in half of its layers and 920,000 tokens, Granite 350M kept 50% of its GSM8K score"
    elif all(map(is_recurrent, problem.mixers)) and share <= _RECURRENT_SHARE:
        evidence = "with GDN at 52% and 180,000 tokens, Granite 350M kept 69% of its GSM8K score"
    elif problem.whole_layers and share <= _WINDOW_SHARE:
        evidence = "with windows in whole layers at 39%, SmolLM2-135M's KL on answers was 17 times the quality floor"
    else:
        return None
    return f"This aim leaves about {share:.0%} of the KV cache, and is likely to lose answers: {evidence}. {_ADVICE}"
