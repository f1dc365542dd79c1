"""How the user's questions are divided, and turned into calibration texts."""

import random
from itertools import combinations

import pytest

from regraft.data.chat import ChatFormat, encode
from regraft.data.prompt_texts import QUESTION_TOKENS, prompt_texts
from regraft.data.traces import Exchange
from regraft.errors import UserError
from regraft.evaluation.tasks import Question, Task
from regraft.selection.task_parts import divided, questions_for
from tests.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()


def manual(number):
    return f"Manual {number}. " + random.Random(number).randbytes(150).hex()


def task(prompts, name="task"):
    rows = enumerate(prompts, 1)
    return Task(name, [Question(row, row, text, [{"role": "user", "content": text}]) for row, text in rows], 8)


def on_manuals(sizes, form="{manual}\nWhat is item {item}?"):
    return [form.format(manual=manual(at), item=item) for at, size in enumerate(sizes) for item in range(size)]


def divide(*tasks, limit=2400):
    """For each task, the prompts of its three parts."""
    found = divided(tasks, TOKENIZER, limit, 4096)
    return [[{each.text for each in part.task.questions} for part in parts.parts] for parts in found]


def manuals_in(prompts):
    return {prompt.partition("Manual ")[2].partition(".")[0] for prompt in prompts}


@pytest.mark.parametrize(
    "form", ["{manual}\nWhat is item {item}?", "What is item {item}?\n{manual}", 100 * "Be kind. " + "{manual} {item}?"]
)
def test_no_document_is_in_two_parts_and_half_are_held_out(form):
    (parts,) = divide(task(on_manuals([5] * 12, form)))
    assert [len(part) for part in parts] == [10, 20, 30]
    assert not any(manuals_in(one) & manuals_in(other) for one, other in combinations(parts, 2))


@pytest.mark.parametrize("sizes", [[60], [30, 30], [54, 2, 2, 2]])
def test_a_document_with_most_of_the_questions_is_divided_and_that_is_said(sizes):
    (found,) = divided([task(on_manuals(sizes))], TOKENIZER, 2400, 4096)
    assert [len(part.prompts) for part in found.parts] == pytest.approx([10, 20, 30], abs=2) and found.shares_documents
    assert not divided([task(on_manuals([5] * 12))], TOKENIZER, 2400, 4096)[0].shares_documents


def test_the_order_of_the_rows_and_repeats_of_them_change_nothing():
    prompts = on_manuals([30])
    repeats = [*prompts[:9], *(prompt.upper().replace("\n", "  ") for prompt in prompts[9:20])]
    assert divide(task(prompts)) == divide(task(prompts[::-1])) == divide(task(prompts + repeats))
    assert divided([task(prompts + repeats)], TOKENIZER, 2400, 4096)[0].repeats == 20


def test_two_tasks_on_the_same_documents_hold_out_the_same_ones():
    first, second = divide(task(on_manuals([4] * 12)), task(on_manuals([2] * 12, "{manual}\nWhy {item}?"), "other"))
    assert list(map(manuals_in, first)) == list(map(manuals_in, second))


def test_a_limit_and_a_document_for_each_question_leave_most_to_the_verdict():
    (parts,) = divide(task(on_manuals([1] * 200)), limit=150)
    assert [len(part) for part in parts] == pytest.approx([16, 50, 84], abs=1)


def test_the_number_of_questions_that_is_advised_holds_out_enough():
    (parts,) = divide(task([f"Question {number}?" for number in range(questions_for(40))]))
    assert len(parts[2]) >= 40


def test_three_questions_are_the_fewest():
    assert [len(part) for part in divide(task(["A?", "B?", "C?"]))[0]] == [1, 1, 1]
    with pytest.raises(UserError, match="too few different questions"):
        divide(task(["A?", "B?", "a?"]))


@pytest.mark.parametrize("in_system", [True, False])
def test_a_calibration_text_is_a_whole_prompt_and_then_further_turns_on_its_document(in_system):
    def chat(document, question):
        if in_system:
            return [{"role": "system", "content": document}, {"role": "user", "content": question}]
        return [{"role": "user", "content": f"{document}\n\n{question}"}]

    asked = [(manual(number), f"What is item {item}?", f"It is {item}.") for item in range(20) for number in range(2)]
    exchanges = [
        Exchange(ChatFormat(TOKENIZER).prompt(chat(document, question)), encode(TOKENIZER, f"{reply}<|end|>"))
        for document, question, reply in asked
    ]
    texts = list(prompt_texts(TOKENIZER, exchanges))
    turns = [*chat(*asked[0][:2]), {"role": "assistant", "content": "It is 0."}]
    turns += [{"role": "user", "content": "What is item 1?"}, {"role": "assistant", "content": "It is 1."}]
    assert TOKENIZER.decode(texts[0].tokens).startswith(TOKENIZER.apply_chat_template(turns, tokenize=False))
    assert len(texts) == 4 and all(len(text.tokens) <= text.questions_start + QUESTION_TOKENS for text in texts)
    replies = "".join(TOKENIZER.decode([text.tokens[column + 1] for column in text.answers]) for text in texts)
    assert sorted(replies.split("<|end|>")[:-1]) == sorted(reply for *_, reply in asked)
