"""The rule by which --keep chooses, on made-up tasks whose true losses are known."""

import math

import numpy as np
import pytest

from regraft.evaluation.requests import Reply
from regraft.selection.keeping import KeptShare, step_kls
from regraft.selection.losses import Changes, estimated_loss
from regraft.selection.trials import next_share


def trial(kl, lost=(), gained=(), right=300):
    return Changes(questions=right, teacher_score=right, lost=lost, gained=gained, kl=kl)


def test_a_lucky_count_does_not_pass_beside_a_larger_cache_that_lost_answers():
    lucky, larger = trial(0.012), trial(0.006, lost=range(7))
    assert estimated_loss(lucky, [lucky]) < 0.01 < estimated_loss(lucky, [lucky, larger])


def test_gains_cancel_losses_but_leave_their_doubt():
    noisy = trial(0.01, lost=range(6), gained=range(6, 16))
    assert 0.01 < estimated_loss(noisy, [noisy]) < 0.02


def test_a_ruined_cache_is_not_held_against_a_sound_one():
    sound, ruined = trial(0.005), trial(1, lost=range(280))
    assert estimated_loss(sound, [sound, ruined]) == estimated_loss(sound, [sound]) < 0.01


def test_few_questions_pass_only_a_cache_that_is_very_close():
    near, far = trial(0.001, right=10), trial(0.01, right=10)
    assert estimated_loss(near, [near]) < 0.01 < estimated_loss(far, [far])


def test_the_estimate_misses_the_aim_less_often_than_the_smallest_passing_count():
    """Margins are normal, and the noise in them falls with the share. 1% of the score is lost at about 16%."""
    generator = np.random.default_rng(0)

    def changes(margins, share):
        noise = 0.16 / share
        ours = margins + noise * generator.standard_normal(len(margins)) > 0
        lost, gained = (np.flatnonzero(each).tolist() for each in (~ours & (margins > 0), ours & (margins <= 0)))
        return trial(0.005 * noise**2, lost, gained, int((margins > 0).sum()))

    def true_loss(share):
        return 1 - math.erfc(-5 / math.hypot(3, 0.16 / share) / 2**0.5) / math.erfc(-5 / 3 / 2**0.5)

    def chosen(margins, losses):
        trials, share = {}, 0.125
        while share is not None:
            trials[share] = changes(margins, share)
            excesses = {each: (loss / 0.01) ** 2 for each, loss in zip(trials, losses([*trials.values()]), strict=True)}
            share = next_share(excesses, 0.03, 0.53, KeptShare.resolution, KeptShare.most_trials)
        assert len(trials) <= 5
        return min((share for share, excess in excesses.items() if excess <= 1), default=0.53)

    def counted(trials):
        return [max(len(each.lost) - len(each.gained), 0) / each.teacher_score for each in trials]

    def estimated(trials):
        return [estimated_loss(each, trials) for each in trials]

    tasks = generator.normal(5, 3, (200, 300))
    naive, ours = ([chosen(margins, rule) for margins in tasks] for rule in (counted, estimated))
    naive_misses, misses = (np.mean([true_loss(share) > 0.01 for share in shares]) for shares in (naive, ours))
    assert misses < 0.15 and naive_misses > 0.3 and np.median(ours) < 0.35


def test_the_kl_counts_the_steps_up_to_where_two_replies_part():
    def reply(tokens, *steps):
        return Reply(tokens, [{token: math.log(odds) for token, odds in step.items()} for step in steps])

    teacher = reply([1, 2, 3], {1: 0.9, 2: 0.1}, {2: 0.6, 7: 0.4}, {3: 1})
    ours = reply([1, 7, 9], {1: 0.8, 2: 0.2}, {7: 0.7, 2: 0.3}, {9: 1})
    first, second = 0.9 * math.log(9 / 8) + 0.1 * math.log(1 / 2), 0.6 * math.log(2) + 0.4 * math.log(4 / 7)
    assert list(step_kls(ours, teacher)) == pytest.approx([first, second])
    assert list(step_kls(teacher, teacher)) == [0, 0, 0]

    # With no recorded token in common, the true KL is at least 0.9 log(0.9 / 0.01) − 0.9 + 0.01.
    (unlike,) = step_kls(reply([5], {5: 0.9, 6: 0.01}), reply([1], {1: 0.9, 2: 0.01}))
    assert 3.1 < unlike < 0.9 * math.log(90)


def test_a_low_kl_does_not_hide_lost_answers():
    ruined = trial(0, lost=range(150))
    assert estimated_loss(ruined, [ruined]) == 0.5
