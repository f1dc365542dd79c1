"""What a report concludes from the long-context suite, and which replies it shows for that."""

import random
import shlex
from collections import Counter

import pytest

from regraft.evaluation.long.contexts import ContextWriter
from regraft.evaluation.long.haystacks import HAYSTACKS
from regraft.evaluation.long.questions import TASKS, NeedleMaker
from regraft.evaluation.long.results import Item, Job, JobResult, summary
from regraft.report.replies import exchanges, long_replies
from regraft.report.verdict import verdict
from tests.recipes.sample_report import sample_long_suite, sample_report, suite_of
from tests.tiny import tiny_tokenizer

BOTH, NEITHER, LOST, GAINED = [(1, 1)], [(0, 0)], [(0, 1)], [(1, 0)]


def verdict_on(suite, context=8000):
    return verdict({"long_suite": suite}, context, "hybrid", "teacher")


@pytest.mark.parametrize(
    ("marks", "share", "reading", "limit"),
    [
        (BOTH * 10 + NEITHER * 17, "100%", "too wide to tell whether the hybrid matches", 900),
        (BOTH * 140 + LOST * 20 + GAINED * 20, "100%", "too wide to tell whether the hybrid matches", 800),
        (BOTH * 12 + LOST * 12, "50%", "worse than its teacher here, but the interval is too wide", 300),
        (BOTH * 900 + LOST * 100, "90%", "worse than its teacher here.", None),
        (BOTH * 396 + LOST * 4, "99%", "loses at most 3% of the score", None),
        (BOTH * 900 + GAINED * 100, "111%", "no worse than its teacher", None),
        (BOTH * 4 + NEITHER * 23, None, "cannot tell", 2000),
        (NEITHER * 8, None, "cannot tell", 2000),
    ],
)
def test_only_a_narrow_interval_settles_it(marks, share, reading, limit):
    found = verdict_on(suite_of(marks))
    assert found.share == share and reading in found.reading
    assert found.command == (limit and f"regraft eval hybrid --teacher teacher --task long=8000 --limit {limit}")
    assert ("too few answers" in found.claim) == (share is None)


def test_one_context_settles_nothing():
    found = verdict_on(suite_of(BOTH * 400, contexts=1))
    assert found.headline == "100% of the teacher’s score is kept at 8,000 tokens."
    assert "no interval" in found.reading and found.command


def test_questions_shorter_than_the_goal_settle_nothing():
    found = verdict_on(suite_of(BOTH * 400), context=32000)
    assert "The goal is 32,000 tokens" in found.reading and "long=32000" in found.command


def test_questions_inside_the_windows_give_no_share():
    suite = suite_of(BOTH * 400, length=512)
    suite["by_length"][0]["inside_windows"] = True
    found = verdict_on(suite)
    assert found.share is None and "test nothing" in found.claim and "long=8000" in found.command


def test_a_report_without_the_suite_says_so_with_a_command_that_keeps_its_paths_whole():
    lead, reading, command = str(sample_report(out="my $models/it's", teacher="a b")).splitlines()[:3]
    assert lead == "No question was asked at long context." and "loses first" in reading
    assert shlex.split(command.partition(": ")[2])[:5] == ["regraft", "eval", "my $models/it's", "--teacher", "a b"]


def test_replies_are_marked_as_the_suite_marked_them():
    """A reply that has its answer, but not at its start, is wrong in some tasks and right in others."""
    outcomes, writer = [], ContextWriter(tiny_tokenizer(), 8000)
    for haystack, write in HAYSTACKS.items():
        job, context = Job(haystack, 8000, 1, 0), write(writer, NeedleMaker(random.Random(0)), 1)
        answers = [(prompt.question, " ".join(prompt.question.answers)) for prompt in context.prompts]
        outcomes.append(
            JobResult(job, [Item(job, question, f"Well, {text}", text) for question, text in answers], None)
        )
    tasks = (suite := summary(outcomes))["by_length"][0]["tasks"]
    assert {"facts", "quotation", "multivalue"} < tasks.keys() and 0 < suite["lost"] < suite["questions"]
    lost = Counter(each.task for each in exchanges(suite) if each.change == "lost")
    assert lost == Counter({TASKS[task]: tally["lost"] for task, tally in tasks.items()})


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
