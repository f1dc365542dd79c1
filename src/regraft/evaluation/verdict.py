"""What every display says first: whether the answers are kept, how sure that is, and whether a flag does better."""

import math
from typing import NamedTuple

from regraft.evaluation.comparison import Comparison
from regraft.evaluation.metrics import Figures, Reading, counted, fits_windows, nats, percent
from regraft.evaluation.scoreboard import Tally, tallies
from regraft.plan.cache_flags import FLAGS, CacheFlag

# A model has lost its answers if it keeps less than the first share, and surely less than the second on these texts.
_LOST_SHARE, _SURELY_BELOW = 0.75, 0.9
_LOST_KL = 0.5  # nats a token; at this, a model no longer writes what its teacher would
_WIDEST_MARGIN = 0.05  # an interval that reaches further below its estimate leaves the matter open
_MOST_QUESTIONS = 2000
_ANSWERS_TO_CHOOSE = 20  # of the teacher's; with fewer, even a flag that loses a quarter would not be shown worse


class Verdict(NamedTuple):
    headline: str
    reading: str
    """What may be concluded, and from what."""
    choice: str = ""
    """Between the model and the flags."""
    is_lost: bool = False
    questions_needed: int | None = None
    """If more would settle the matter, about how many in all."""


def verdict(results: Figures, model: str = "hybrid") -> Verdict | None:
    """Judge a model beside its teacher, or return None if no question was asked and nothing is plainly wrong.

    It leads with the worst task, or else with the suite's longest length, since shorter texts flatter a hybrid.
    """
    found, kl = tallies(results), _highest_kl(results)
    lost = [tally for tally in found if _has_lost_answers(tally.figures)]
    lead = min(lost, key=_kept) if lost else _lead(found)
    is_cleared = lead is not None and _kept(lead, "low") >= _LOST_SHARE and not fits_windows(lead.figures)
    if lost or (kl > _LOST_KL and not is_cleared):
        evidence = [] if lead is None else [_changes(lead, "it")]
        if kl > _LOST_KL:
            evidence.append(f"Its KL from the teacher reaches {nats(kl)} nats a token, where a sound one is near 0.")
        choice = "" if lead is None else _choice(lead, model, is_lost=True)
        return Verdict(f"The {model} has lost its teacher’s answers. Do not ship it.", " ".join(evidence), choice, True)
    if lead is None:
        return None
    if fits_windows(lead.figures):
        reading = f"Their texts fit inside what the {model} sees exactly. Ask about longer ones."
        return Verdict(f"{lead.where} the questions test nothing of the {model}’s cache.", reading)
    reading, needed = _conclusion(lead.figures)
    return Verdict(_changes(lead, f"the {model}"), reading, _choice(lead, model, is_lost=False), False, needed)


def _lead(found: list[Tally]) -> Tally | None:
    tested = [tally for tally in found if not fits_windows(tally.figures)] or found
    tasks = [tally for tally in tested if tally.score == "accuracy" and tally.figures["kept"]]
    return min(tasks, key=_kept) if tasks else next(iter(tested), None)


def _kept(tally: Tally, key: str = "value") -> float:
    return tally.figures["kept"][key] if tally.figures["kept"] else 0.0


def _has_lost_answers(figures: Figures) -> bool:
    """Judge by these very texts. However few they are, a model that fails on them is no good."""
    if "beyond_windows" in figures and _has_lost_answers(figures["beyond_windows"]):
        return True
    comparison = Comparison(**figures["pairs"]).on_these_texts
    return comparison.fails(_SURELY_BELOW) and figures["kept"]["value"] < _LOST_SHARE


def _highest_kl(results: Figures) -> float:
    groups = [results.get("likelihood", {}), results.get("long_context", {})]
    groups += results.get("long_suite", {}).get("by_length", [])
    return max((group["kl"]["value"] for group in groups if "kl" in group), default=0.0)


def _changes(tally: Tally, subject: str) -> str:
    figures = tally.figures
    same = f"{figures['same']['value']:.0%} of its replies are the teacher’s own"
    if tally.score not in figures:
        parted = f"parts from the teacher on {figures['lost']:,} of {counted(figures['questions'], 'prompt')}"
        return f"{tally.where} {subject} {parted}, near ties aside, and {same}."
    changes = f"loses {counted(figures['lost'], 'answer')} and gains {figures['gained']:,}"
    return f"{tally.where} {subject} {changes} in {counted(figures['pairs']['questions'], 'question')}, and {same}."


def _conclusion(figures: Figures) -> tuple[str, int | None]:
    """Return what may be concluded, and the questions that would settle it if these do not."""
    beyond, which = figures.get("beyond_windows"), "These questions"
    if beyond and beyond["questions"]:
        figures, which = beyond, f"The {counted(beyond['questions'], 'question')} whose texts outgrow its windows"
    kept, asked = figures["kept"], figures["questions"]
    if not kept:
        return f"{which} give no share of the score, since the teacher finds too few answers.", _hundreds(8 * asked)
    margin = kept["value"] - kept["low"]
    needed = _hundreds(asked * (margin / _WIDEST_MARGIN) ** 2) if margin > _WIDEST_MARGIN else None
    if kept["high"] < 1 and Comparison(**figures["pairs"]).differs:
        share = Reading.of(kept, "{:.1%}".format)
        return f"{which} show that it is worse than its teacher: it keeps {share} of the score.", needed
    shown = f"{which} show that it keeps at least {min(math.floor(100 * kept['low']), 100)}% of the teacher’s score"
    return f"{shown}, and are too few to show more." if needed else f"{shown}.", needed


def _hundreds(questions: float) -> int:
    return 100 * math.ceil(min(questions, _MOST_QUESTIONS) / 100)


def _choice(tally: Tally, model: str, is_lost: bool) -> str:
    """Say which to serve. A flag needs no conversion, so it wins wherever the model shows no advantage."""
    ours = tally.figures
    flags = {flag: ours["flags"][flag.name] for flag in reversed(FLAGS) if flag.name in ours["flags"]}  # smallest first
    if not is_lost and Comparison(**ours["pairs"]).teacher_total < _ANSWERS_TO_CHOOSE:
        takes = [f"The {flag.title} takes {_size(figures, ours, model)}." for flag, figures in reversed(flags.items())]
        return " ".join([*takes, "These questions are too few to compare their answers."]) if flags else ""
    sound = {flag: figures for flag, figures in flags.items() if not _is_behind(figures)}
    for flag, figures in sound.items():
        better = f"The flag is the better choice: serve the teacher with {flag.option}."
        sizes = f"{percent(figures['cache_ratio'])} of the teacher’s, and the {model}’s {percent(ours['cache_ratio'])}"
        if figures["cache_ratio"] <= ours["cache_ratio"]:
            return f"{better} Its cache is {sizes}, and its answers are not shown to be worse."
        if is_lost or figures["ahead_in_score"] == "flag":
            changes = f"loses {counted(figures['lost'], 'answer')} and gains {figures['gained']:,}"
            return f"{better} It {changes}. The price is memory: its cache is {sizes}."
    return " ".join(_beside(flag, figures, ours, model) for flag, figures in reversed(flags.items()))


def _is_behind(flag: Figures) -> bool:
    """Whether a flag is no alternative, since it does worse than the model, or is ruinous in itself."""
    if _has_lost_answers(flag) or flag.get("kl", {"value": 0})["value"] > _LOST_KL:
        return True
    return flag["ahead_in_score"] == "model" or (flag["ahead_in_same"] == "model" and flag["ahead_in_score"] != "flag")


def _beside(flag: CacheFlag, figures: Figures, ours: Figures, model: str) -> str:
    if figures["ahead_in_score"] == "model":
        answers = "keeps fewer answers"
    elif figures["ahead_in_same"] != "neither":
        answers = f"gives the teacher’s own reply {'more' if figures['ahead_in_same'] == 'flag' else 'less'} often"
    elif _is_behind(figures):
        answers = "has lost the teacher’s answers"
    else:
        answers = "is not shown to answer better or worse"
    return f"The {flag.title} takes {_size(figures, ours, model)}, and {answers}."


def _size(flag: Figures, ours: Figures, model: str) -> str:
    return f"{flag['cache_ratio'] / ours['cache_ratio']:.1f} times the {model}’s memory"
