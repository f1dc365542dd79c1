"""The paired intervals, against known values and by simulation."""

import numpy as np
import pytest

from regraft.evaluation.comparison import Comparison, answers_needed
from regraft.evaluation.estimates import mean_score, proportion


def compared(both=0, lost=0, gained=0, neither=0):
    ours, theirs = zip(*[(1, 1)] * both + [(0, 1)] * lost + [(1, 0)] * gained + [(0, 0)] * neither, strict=True)
    return Comparison.of(ours, theirs, range(len(ours)))


@pytest.mark.parametrize(("both", "lost"), [(27, 0), (90, 10), (300, 1)])
def test_where_nothing_is_gained_the_lower_end_is_wilsons(both, lost):
    """The upper end may be higher: one lost answer does not rule out a model that gains as often as it loses."""
    kept, wilson = compared(both, lost).kept, proportion(both, both + lost)
    assert (kept.value, kept.low) == pytest.approx((wilson.value, wilson.low), abs=1e-6)
    assert wilson.high - 1e-6 <= kept.high <= 1


def test_swapping_the_models_inverts_the_interval():
    one, other = compared(50, 12, 5, 40).kept, compared(50, 5, 12, 40).kept
    assert (one.low, one.high) == pytest.approx((1 / other.high, 1 / other.low))


@pytest.mark.parametrize("share", [0.5, 0.9, 0.99])
def test_agreement_shows_a_share_only_with_enough_answers(share):
    needed = answers_needed(share)
    assert compared(needed).passes(share) and not compared(needed - 1, neither=1000).passes(share)


@pytest.mark.parametrize("counts", [(1, 0, 0, 199), (50, 0, 0, 50), (80, 3, 3, 14), (90, 3, 0, 7)])
def test_that_many_more_questions_of_the_same_kind_settle_it(counts):
    times = 1 + compared(*counts).more_questions(0.98) / sum(counts)
    fewer, enough = (compared(*(count * whole for count in counts)) for whole in (int(times - 0.1), int(times) + 1))
    assert fewer.more_questions(0.98) > 0 and enough.more_questions(0.98) == 0


def test_no_number_of_questions_settles_a_tie_or_a_teacher_that_knows_nothing():
    assert compared(400).more_questions(1.0) is None and compared(neither=50).more_questions(0.9) is None


def test_a_question_with_equal_marks_is_not_lost():
    found = Comparison.of([0.2, 0.5, 1], [0.2, 0.75, 0.5], range(3))
    assert (found.lost, found.gained, found.only_theirs, found.only_ours) == (1, 1, 0.25, 0.5)


@pytest.mark.parametrize(
    ("texts", "each", "loss", "gain", "evenness"),
    [
        (400, 1, 0.01, 0, 1),
        (200, 1, 0.08, 0.08, 1),
        (4, 40, 0.1, 0.05, 2),
        (10, 40, 0.05, 0.02, 1),
        (40, 10, 0.1, 0, 0.3),
    ],
)
def test_the_intervals_hold_when_texts_differ_in_what_they_lose(texts, each, loss, gain, evenness):
    generator, groups = np.random.default_rng(0), np.arange(texts).repeat(each).tolist()
    true, too_high, too_low, missed = 1 - loss + gain * 0.3 / 0.7, [], [], []
    for _ in range(400):
        losses = generator.beta(evenness, evenness * (1 - loss) / loss, texts).repeat(each)
        theirs, luck = generator.random(len(groups)) < 0.7, generator.random(len(groups))
        ours = np.where(theirs, luck > losses, luck < gain)
        found, score = Comparison.of(ours, theirs, groups), mean_score(ours, groups)
        too_high.append(found.passes(true))
        too_low.append(found.fails(true))
        missed.append(not score.low <= 0.7 * true <= score.high)
    assert np.mean(too_high) <= 0.06 and np.mean(too_high) + np.mean(too_low) <= 0.08 and np.mean(missed) <= 0.08
