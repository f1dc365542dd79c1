import json
import math
from concurrent.futures import ThreadPoolExecutor

import pyarrow
import pyarrow.parquet
import pytest
import torch

from regraft.errors import UserError
from regraft.evaluation.asking import ask
from regraft.evaluation.respondent import Respondent
from regraft.evaluation.tasks import load_task
from regraft.evaluation.tasks.choices import ChoiceQuestion, ChoiceTask
from tests.data.samples import write_jsonl


@pytest.mark.parametrize(
    ("spec", "count"),
    [
        ("mmlu=mmlu", 1531),
        ("arc=arc_easy", 2376),
        ("PIQA=piqa", 1838),
        ("gsm8k=gsm8k", 1319),
        ("MATH-500=math500", 500),
    ],
)
def test_the_real_files_are_read_whole(shared, spec, count):
    name, folder = spec.split("=")
    assert len(load_task(f"{name}={shared / 'data' / folder}", limit=9999).questions) == count


def test_real_solutions_are_marked_right_and_their_neighbours_wrong(shared):
    for name, files in {
        "math500": [*shared.glob("data/math500/*.jsonl")],
        "gsm8k": [shared / "data/gsm8k/train.jsonl"],
    }.items():
        spec = f"{name}={files[0]}"
        asked = load_task(spec, limit=40).questions
        rows = [json.loads(line) for path in files for line in path.read_text().splitlines()]
        solutions = {
            (row.get("problem") or row["question"]).strip(): row.get("solution", row["answer"]) for row in rows
        }
        written = [solutions[one.text] for one in asked]
        assert all(one.marker(text) for text, one in zip(written, asked, strict=True))
        assert sum(one.marker(text) for text, one in zip(written[1:], asked, strict=False)) < 3


@pytest.mark.parametrize(
    ("reply", "right", "expected"),
    [
        ("So she pays $1,250.00.", "1250", True),
        ("#### 18\n\nQuestion: 7 more", "18", True),
        ("It falls from 3 to -4.", "-4", True),
        ("That leaves 10-4", "-4", False),
        (r"\boxed{3} no, \boxed{\dfrac12} of 8", "0.5", True),
        (r"\boxed{x = \left( 3, \frac{\pi}{2} \right)}", r"(3,\frac{\pi}{2})", True),
        (r"\boxed{90^\circ}", "90", True),
        (r"\boxed{12 \text{ cm}^2}", "12", True),
        (r"\boxed{2\sqrt2}", r"2\sqrt{2}", True),
        (r"\boxed{\text{(B)}}", "B", True),
        (r"\boxed{1,2}", "12", False),
        (r"\boxed{1/0}", "1", False),
        (r"\boxed{\text{east}}", r"\text{west}", False),
        (r"<think>\boxed{5}</think> It is 6.", "6", True),
        ("<think>Perhaps 5", "5", False),
        (r"\boxed{" + "9" * 5000 + "}", "9", False),
        ("No idea.", "0", False),
        ("It ends at −3 degrees.", "-3", True),
        ("It ends at −3 degrees.", "3", False),
        ("The balance is -$40.", "-40", True),
        (r"\boxed{−3}", "-3", True),
        (r"\boxed{\$1{,}250}", "1250", True),
        ("The answer is 18. That lasts 3 days.", "18", True),
        ("She has eighteen.", "18", True),
        ("It costs $2.5 million.", "2500000", True),
        (r"\boxed{1 + x}", "x + 1", True),
        (r"\boxed{x - 1}", "x + 1", False),
        (r"So it is $\frac{\sqrt{2}}{2}$.", r"\frac{1}{\sqrt2}", True),
        (r"\boxed{18 \text{ dollars}}", "18", True),
    ],
    ids=lambda value: str(value)[:20],
)
def test_final_answers(tmp_path, reply, right, expected):
    assert solver(tmp_path, right)(reply) == expected


def solver(folder, answer):
    path = write_jsonl(folder / "a.jsonl", [{"problem": "What is it?", "answer": answer}])
    return load_task(f"math500={path}").questions[0].marker


def test_an_endless_expression_is_wrong_on_any_thread_and_the_next_is_marked(tmp_path):
    replies = [r"\boxed{9^{9^{9^{9}}}}", r"\boxed{\sqrt{8}/2}"]
    with ThreadPoolExecutor(1) as pool:
        assert [*pool.map(solver(tmp_path, r"\sqrt2"), replies)] == [False, True]


def test_a_reply_is_never_run_as_code(tmp_path):
    code = f"open('{tmp_path}/ran', 'w')"
    marker = solver(tmp_path, "x + 1")
    assert not any(marker(form.replace("@", code)) for form in (r"\boxed{@}", r"$\text{@}$", "The answer is 1+@"))
    assert not (tmp_path / "ran").exists()


MMLU = ChoiceQuestion("Which, if any?\nA. w\nB. x\nC. y\nD. z\nAnswer:", ["A", "B", "C", "D"], 2, "world history")
ARC = ChoiceQuestion("Question: Why?\nAnswer:", ["one", "two", "three"], 1)
PIQA = ChoiceQuestion("Question: Open it\nAnswer:", ["push", "pull"], 1)


@pytest.mark.parametrize(
    "content",
    [
        '"Which, if any?",w,x,y,z,C\n',
        "\ufeffWhich, if any?;w;x;y;z;c\r\n;;;;;\r\n",
        'History quiz\n\nquestion,A,B,C,D,answer\n"Which, if any?",w,x,y,z,C',
    ],
)
def test_mmlu_tables_as_they_are_saved(tmp_path, content):
    (tmp_path / "world_history_val.csv").write_bytes(content.encode())
    assert load_task(f"mmlu={tmp_path}").questions == [MMLU]


@pytest.mark.parametrize(
    ("name", "row", "expected"),
    [
        ("mmlu", {"question": "Which, if any?", "choices": [*"wxyz"], "answer": 2, "subject": "world_history"}, MMLU),
        ("arc", {"question": "Why?", "choices": {"text": ARC.choices, "label": [*"123"]}, "answerKey": "2"}, ARC),
        ("arc", {"query": "Question: Why?", "choices": ARC.choices, "gold": 1}, ARC),
        ("piqa", {"goal": "Open it", "sol1": "push", "sol2": "pull", "label": 1}, PIQA),
    ],
)
def test_rows_in_the_hubs_forms(tmp_path, name, row, expected):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "test-00000.parquet")
    assert load_task(f"{name}={tmp_path}").questions == [expected]


def test_a_data_set_gives_questions_from_one_split_and_examples_from_another(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    write_jsonl(tmp_path / "a.jsonl", [{"question": "1+1?", "answer": "<<1+1=2>>Two.\n#### 2"}])
    write_jsonl(tmp_path / "b.jsonl", [{"question": f"{n}+0?", "answer": f"#### {n}"} for n in (3, 4)])
    files = [{"split": "train", "path": "a.jsonl"}, {"split": "test", "path": "b.jsonl"}]
    card = json.dumps([{"config_name": "main", "data_files": files}])
    (tmp_path / "README.md").write_text(f"---\nconfigs: {card}\n---")
    questions = load_task(f"gsm8k={tmp_path}:main", shots=1).questions
    assert {each.text: each.marker("4") for each in questions} == {"3+0?": False, "4+0?": True}
    assert [len(each.messages) for each in questions] == [3, 3]
    assert questions[0].messages[1]["content"] == "Two.\nThe answer is \\boxed{2}."
    with pytest.raises(UserError, match="2 examples from its 'train' split"):
        load_task(f"gsm8k={tmp_path}:main", shots=2)


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("mmlu", {"a.csv": "q,w,x,y,z,E\nq,w,x,y,z,A\n"}, "a.csv, line 1: its answer 'E' is neither"),
        ("mmlu", {"a.csv": "q,w,x,y,z,A\nq,w,x,A\n"}, "a.csv, line 2: expected a question, four options"),
        ("arc", {"a.jsonl": '{"query": "q", "choices": ["a", "b"], "gold": 2}'}, "line 1: its answer '2'"),
        ("piqa", {"a.jsonl": '{"goal": "g", "sol1": "a", "sol2": "b"}'}, "line 1: it has no 'answer'"),
        ("piqa", {"a.jsonl": '{"goal": "g"}', "a-labels.lst": "0\n1\n"}, "2 labels, but .* 1 questions"),
        ("gsm8k", {"a.jsonl": '{"text": "g"}'}, "line 1: it has no 'answer'"),
        ("gsm8k", {"a.jsonl": ""}, "holds no questions"),
        ("gsm9k", {}, "Did you mean 'gsm8k'"),
    ],
)
def test_bad_task_files_are_refused(tmp_path, name, files, message):
    for file, content in files.items():
        (tmp_path / file).write_text(content)
    with pytest.raises(UserError, match=message):
        load_task(f"{name}={tmp_path}")


def test_a_choice_is_made_by_likelihood_per_character_after_the_subjects_examples(teacher, tokenizer):
    choices = ["a", "a much longer one", "short"]
    context = "These are multiple-choice questions about art.\n\nFirst: b\n\nSecond:"

    def total(choice):
        ids = torch.tensor([tokenizer(f"{context} {choice}").input_ids])
        return teacher(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[len(context) - 1 :].sum().item()

    totals = [total(choice) for choice in choices]
    best = max(range(3), key=lambda index: totals[index] / len(choices[index]))
    assert best != totals.index(max(totals))
    solved = [ChoiceQuestion("Other:", ["a", "b"], 0, "law"), ChoiceQuestion("First:", ["a", "b"], 1, "art")]
    task = ChoiceTask("quiz", [ChoiceQuestion("Second:", choices, right, "art") for right in range(3)], solved, 1)
    marks = ask(task, Respondent(teacher, ""), tokenizer)
    assert [mark.score for mark in marks.each] == [index == best for index in range(3)]
    assert marks.loss == pytest.approx(math.log(sum(map(math.exp, totals))) - sum(totals) / 3, rel=1e-4)
