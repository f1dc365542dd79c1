"""What a report concludes from the long-context suite, and which replies it shows for that."""

import shlex

import pytest

from regraft.report.replies import long_replies
from regraft.report.verdict import opening
from tests.recipes.sample_report import sample_long_suite, sample_report, suite_of

BOTH, NEITHER, LOST, GAINED = [(1, 1)], [(0, 0)], [(0, 1)], [(1, 0)]


def opening_of(suite, context=8000, **quality):
    return opening({"long_suite": suite, **quality}, context, "hybrid", "teacher")


@pytest.mark.parametrize(
    ("marks", "reading", "limit"),
    [
        (BOTH * 10 + NEITHER * 17, "at least 72% of the teacher’s score, and are too few to show more", 900),
        (BOTH * 140 + LOST * 20 + GAINED * 20, "at least 92% of the teacher’s score, and are too few", 500),
        (BOTH * 900 + LOST * 100, "worse than its teacher: it keeps 90.0% (88.0%–91.7%)", None),
        (BOTH * 396 + LOST * 4, "at least 97% of the teacher’s score.", None),
        (BOTH * 900 + GAINED * 100, "at least 100%", None),
        (BOTH * 4 + NEITHER * 23, "finds too few answers", 300),
    ],
)
def test_it_leads_with_the_counts_and_claims_only_the_intervals_lower_end(marks, reading, limit):
    found, _, command = opening_of(suite_of(marks))
    assert f"and gains {marks.count((1, 0))} in {len(marks):,} questions" in found.headline
    assert reading in found.reading and not found.is_lost
    assert command == (limit and f"regraft eval hybrid --teacher teacher --task long=8000 --limit {limit}")


@pytest.mark.parametrize(
    ("marks", "contexts", "kl", "is_lost"),
    [
        (BOTH * 12 + LOST * 12, 4, 0.01, True),
        ((BOTH + LOST) * 30, 2, 0.01, True),  # all of one text's, which leaves the interval wide open
        (BOTH * 4 + LOST * 2, 4, 0.01, False),
        (NEITHER * 27, 4, 1.6, True),
        (BOTH * 5 + NEITHER * 22, 4, 1.6, True),
        (BOTH * 400, 4, 1.6, False),
    ],
)
def test_a_hybrid_that_has_lost_its_answers_is_called_that(marks, contexts, kl, is_lost):
    found, *_ = opening_of(suite_of(marks, contexts=contexts), likelihood={"kl": {"value": kl}})
    assert found.is_lost == is_lost == ("has lost its teacher’s answers" in found.headline)


@pytest.mark.parametrize(
    ("marks", "window", "choice"),
    [
        ([(1, 1, 1, 1)] * 200, 1000, "The 8-bit cache takes 4.0 times the hybrid’s memory, and is not shown to"),
        ([(0, 0, 0, 0)] * 2, 3000, "0.8 times the hybrid’s memory. These questions are too few to compare"),
        ([(1, 1, 1, 1)] * 200, 3000, "better choice: serve the teacher with --kv-cache-dtype int4_per_token_head."),
        (
            [(1, 1, 1, 1)] * 180 + [(1, 1, 1, 0)] * 20,
            3000,
            "0.8 times the hybrid’s memory, and keeps fewer",
        ),
        ([(1, 1, 1, 1)] * 180 + [(1, 1, 1, 0)] * 20, 5000, "--kv-cache-dtype fp8. Its cache is 50% of the teacher’s"),
        ([(1, 1, 1, 0)] * 180 + [(0, 1, 1, 0)] * 20, 1000, "--kv-cache-dtype fp8. It loses 0 answers"),
    ],
)
def test_it_says_when_a_flag_is_the_better_choice(marks, window, choice):
    found = opening_of(suite_of(marks, window=window)).verdict.choice
    assert choice in found and ("better choice" in found) == ("--kv-cache-dtype" in choice)


def test_questions_shorter_than_the_goal_settle_nothing():
    found = opening_of(suite_of(BOTH * 400), context=32000)
    assert "The goal is 32,000 tokens" in found.verdict.reading and "long=32000" in found.command


def test_questions_inside_the_windows_give_no_share():
    suite = suite_of(BOTH * 400, length=512)
    suite["by_length"][0]["inside_windows"] = True
    found = opening_of(suite)
    assert "test nothing" in found.verdict.headline and "%" not in str(found) and "long=8000" in found.command


def test_a_report_without_the_suite_says_so_with_a_command_that_keeps_its_paths_whole():
    lead, reading, command = str(sample_report(out="my $models/it's", teacher="a b")).splitlines()[:3]
    assert lead == "No question was asked at long context." and "loses first" in reading
    assert shlex.split(command.partition(": ")[2])[:5] == ["regraft", "eval", "my $models/it's", "--teacher", "a b"]


@pytest.mark.parametrize(
    ("marks", "outcomes", "method"),
    [
        (
            BOTH * 9 + GAINED * 2 + LOST * 5,
            ["lost"] * 4 + ["gained", "same"],
            "4 of the 5 that lost an answer, then 1 of the 2 that gained one, then 1 of the 9 marked alike.",
        ),
        (BOTH * 8, ["same"] * 6, "No answer was lost. Of 8 questions at all lengths, these are 6 of the 8 marked"),
    ],
)
def test_lost_answers_come_first_and_the_choice_is_told(marks, outcomes, method):
    selection = long_replies({"long_suite": suite_of(marks)})
    assert [each.change for each in selection.exchanges] == outcomes and method in selection.method


def test_replies_come_from_the_longest_contexts_and_from_different_tasks():
    suite = sample_long_suite()
    suite["replies"].reverse()
    lost, alike = (picked := long_replies({"long_suite": suite}).exchanges)[:4], picked[4:]
    assert {each.length for each in picked} == {8000}
    assert len({each.task for each in lost}) == 4 and len({each.task for each in alike}) == 2
