"""The contexts and questions of the long-context suite, read without a model."""

import random
import re
from collections import Counter

import pytest

from regraft.data.facts import Question
from regraft.data.long_texts import KINDS
from regraft.evaluation.long.contexts import ContextWriter
from regraft.evaluation.long.haystacks import HAYSTACKS, needle_questions
from regraft.evaluation.long.plan import plan
from regraft.evaluation.long.questions import TASKS, NeedleMaker
from regraft.evaluation.sizes import LongSuite
from regraft.perf.goal import Goal
from regraft.recipes.budget import scaled_report
from regraft.recipes.recipe import SHIPPED, load_recipe
from tests.tiny import tiny_tokenizer

LENGTH = 16_000  # bytes, to this tokenizer


def written(haystack, tokenizer, length=LENGTH, density=2, seed=0):
    writer, maker = ContextWriter(tokenizer, length), NeedleMaker(random.Random(seed))
    return HAYSTACKS[haystack](writer, maker, density, needle_questions(haystack, density) + 10)


@pytest.fixture(scope="module")
def asked(tokenizer):
    """Each question with the text of its context. A byte is a token, so questions need more room than in use."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("regraft.evaluation.long.contexts.QUESTION_ROOM", 1024)
        contexts = [written(haystack, tokenizer) for haystack in HAYSTACKS]
    return [(prompt.question, tokenizer.decode(each.tokens)) for each in contexts for prompt in each.queries]


def of_task(asked, task):
    return [(question, text) for question, text in asked if question.task == task]


def test_a_round_asks_every_task_as_often_as_is_planned(asked):
    assert {question.task for question, _ in asked} == set(TASKS)
    assert len(asked) == sum(needle_questions(haystack, 2) for haystack in HAYSTACKS) + 10 * len(KINDS)


def test_an_exact_answer_follows_the_only_place_where_its_cue_stands(asked):
    exact = [(question, text) for question, text in asked if question.is_exact]
    assert len({question.task for question, _ in exact}) == 8
    for question, text in exact:
        cue = question.opening.removeprefix("The whole passage reads:\n\n")
        assert text.count(cue) == 1 and f"{cue} {question.answers[0]}" in text


def test_no_question_gives_its_answer_away_and_every_answer_is_in_the_context(asked):
    for question, text in asked:
        assert all(answer in text and answer not in question.text + question.opening for answer in question.answers)


@pytest.mark.parametrize(
    ("task", "least", "most"),
    [("single_1", 1, 1), ("single_2", 1, 1), ("single_3", 1, 1), ("multikey_1", 4, 4), ("multikey_2", 200, 999)],
)
def test_sharing_a_context_adds_no_needles_of_a_questions_own_subject(asked, task, least, most):
    for question, text in of_task(asked, task):
        assert least <= text.count(question.opening.partition(" for ")[0]) <= most


def test_a_needle_among_needles_looks_like_the_others(asked):
    (_, text), *_ = of_task(asked, "multikey_3")
    lines = text.partition("\n\n")[2].splitlines()[:-1]
    assert all(re.fullmatch(r"The \w+ UUID for [\w-]{36} is [\w-]{36}\.", line) for line in lines)


def test_variables_are_assigned_in_order(asked):
    ((question, text),) = of_task(asked, "variable_tracking")
    names, sources = zip(*re.findall(r"VAR (\w+) = (?:VAR )?(\w+)", text), strict=True)
    assert names == question.answers and sources[1:] == names[:-1] and sources[0] in question.text


@pytest.mark.parametrize(("task", "word"), [("common_words", r"\d\. (\S+)"), ("frequent_words", r"\b[a-z]{6}\b")])
def test_counting_gives_the_answers(asked, task, word):
    ((question, text),) = of_task(asked, task)
    *top, following = Counter(re.findall(word, text)).most_common(len(question.answers) + 1)
    assert {each for each, _ in top} == set(question.answers) and following[1] < top[-1][1]


def test_needles_stand_at_every_depth(asked):
    depths = [text.index(each.answers[0]) / len(text) for each, text in asked if each.task.startswith("single")]
    assert {int(4 * depth) for depth in depths} == {0, 1, 2, 3}


@pytest.mark.parametrize("length", [300, 512, 3000])
@pytest.mark.parametrize("haystack", HAYSTACKS)
def test_a_context_leaves_room_for_any_question_and_its_reply(tokenizer, haystack, length):
    context = written(haystack, tokenizer, length)
    assert all(len(context.tokens + each.tokens) + each.max_new_tokens <= length for each in context.queries)
    assert haystack == "common_words" or len(context.tokens) == length - min(256, length // 2)
    assert context == written(haystack, tokenizer, length)


@pytest.mark.parametrize("has_template", [True, False])
def test_a_context_and_its_question_are_a_chat_as_the_template_writes_it(has_template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template if has_template else None
    context = written("manual", tokenizer, 4000)
    prompt = next(each for each in context.queries if each.question.task == "single_2")
    text = tokenizer.decode(context.tokens + prompt.tokens)
    user, reply = (
        ("<|start|>user\n", "<|end|>\n<|start|>assistant\n") if has_template else ("User: ", "\n\nAssistant: ")
    )
    assert text.startswith(user) and text.count(user) == text.count(reply) == 6
    assert text.endswith(f"{prompt.question.text}{reply}{prompt.question.opening}")


@pytest.mark.parametrize(
    ("reply", "found", "settled"),
    [
        (": **1,234", True, True),
        (" 12", False, False),
        (":", False, False),
        (" 13", False, True),
        ("not 1234", False, True),
    ],
)
def test_an_exact_answer_must_come_first(reply, found, settled):
    question = Question("single_1", "?", ("1234",), "It is")
    assert (question.found(reply), question.is_settled(reply)) == ([found], settled)


def test_free_answers_may_stand_anywhere():
    question = Question("facts", "?", ("Osaka", "oboe"))
    assert question.found("I think OSAKA.") == [True, False] and not question.is_settled("I think OSAKA.")
    assert question.is_settled("An oboe, in Osaka")


@pytest.mark.parametrize(("length", "questions", "contexts"), [(8000, 39, 8), (8000, 500, 20), (32_000, 250, 8)])
def test_hundreds_of_questions_take_few_prefills(length, questions, contexts):
    jobs = plan(LongSuite(lengths=(length,), questions=questions))
    assert len(jobs) == contexts and sum(job.questions for job in jobs) >= questions


@pytest.mark.parametrize("recipe", SHIPPED)
@pytest.mark.parametrize("context", [1024, 3000, 8000, 32_000])
def test_a_report_plans_300_questions_at_the_goals_length_and_a_shorter_one(recipe, context):
    jobs = plan(scaled_report(load_recipe(recipe).report, 1, Goal(context=context)).within(10**6).long_suite)
    shorter, planned = sorted({job.length for job in jobs})
    assert planned == context and all(
        sum(job.questions for job in jobs if job.length == each) >= 150 for each in (shorter, planned)
    )


def test_a_small_suite_reads_less():
    sizes = LongSuite(lengths=(8000,), questions=39, synthetic_length=2048)
    assert [job.length for job in plan(sizes)] == [8000] * len(KINDS) + [2048] * 5
    assert [job.haystack for job in plan(sizes.scaled(0.01))] == ["prose"]
