import csv
import json

import pytest

from regraft.errors import UserError
from regraft.evaluation.tasks import load_own_task
from tests.data.samples import chat, write_jsonl

FERRY, GATE = "The ferry leaves at dawn.", "The gate code is 4417."
BOTH, TITLED, CODE = f"{FERRY}\n\n{GATE}", f"Ferry\n{FERRY}\n\nGate\n{GATE}", "Gate code?"
SPANS = [{"text": "4417", "answer_start": 17}]


@pytest.fixture
def load(tmp_path, tokenizer):
    def load(*rows, mapping="", name="a.jsonl", **options):
        path = tmp_path / name
        if isinstance(rows[0], str):
            path.write_bytes(rows[0].encode())
        elif name.endswith(".csv"):
            with path.open("w", newline="") as file:
                writer = csv.DictWriter(file, list(rows[0]))
                writer.writeheader()
                writer.writerows(rows)
        else:
            write_jsonl(path, rows)
        return load_own_task("mine", f"{path}{mapping}", tokenizer, **options)

    return load


LAYOUTS = {
    "plain": ({"context": GATE, "question": CODE, "answer": 4417}, GATE),
    "article": ({"article": GATE, "prompt": CODE, "expected": "4417"}, GATE),
    "lost in the middle": (
        {
            "question": CODE,
            "answers": ["4417"],
            "ctxs": [
                {"title": "Ferry", "text": FERRY, "hasanswer": False},
                {"title": "Gate", "text": GATE, "hasanswer": True},
            ],
        },
        TITLED,
    ),
    "SQuAD": (
        {"title": "Harbour", "paragraphs": [{"context": GATE, "qas": [{"question": CODE, "answers": SPANS * 2}]}]},
        GATE,
    ),
    "SQuAD on the Hub": (
        {"context": GATE, "question": CODE, "answers": {"text": ["4417"], "answer_start": [17]}},
        GATE,
    ),
    "a passage with questions": ({"text": GATE, "questions": [{"question": CODE, "answers": ["4417"]}]}, GATE),
    "HotpotQA": (
        {
            "question": CODE,
            "answer": "4417",
            "supporting_facts": [["Gate", 0]],
            "context": [["Ferry", [FERRY]], ["Gate", ["The gate code", " is 4417."]]],
        },
        TITLED,
    ),
    "HotpotQA on the Hub": (
        {"question": CODE, "answer": "4417", "context": {"title": ["Ferry", "Gate"], "sentences": [[FERRY], [GATE]]}},
        TITLED,
    ),
    "RULER": ({"index": 0, "input": f"{GATE}\n\n{CODE}", "outputs": ["4417"], "length": 9, "pred": "1"}, GATE),
    "LongBench": (
        {"input": CODE, "context": GATE, "answers": ["4417"], "dataset": "hotpotqa", "all_classes": None},
        GATE,
    ),
    "old Ragas": ({"question": CODE, "contexts": [FERRY, GATE], "answer": "1", "ground_truth": "4417"}, BOTH),
    "older Ragas": ({"question": CODE, "contexts": [FERRY, GATE], "answer": "1", "ground_truths": ["4417"]}, BOTH),
    "Ragas": (
        {
            "user_input": CODE,
            "retrieved_contexts": [FERRY, GATE],
            "reference_contexts": ["Other"],
            "response": "1",
            "reference": "4417",
        },
        BOTH,
    ),
    "a test set of Ragas": ({"user_input": CODE, "reference_contexts": [GATE], "reference": "4417"}, GATE),
    "DeepEval": (
        {
            "input": CODE,
            "actual_output": "1",
            "expected_output": "4417",
            "context": ["Other"],
            "retrieval_context": [FERRY, GATE],
            "expected_tools": [],
        },
        BOTH,
    ),
    "DeepEval with bars": ({"input": CODE, "expected_output": "4417", "context": f"{FERRY}|{GATE}"}, BOTH),
    "OpenAI's evals": ({"input": chat(CODE), "ideal": ["4417"], "completion": "1"}, ""),
    "OpenAI's evals, asked by the system": ({"input": [{"role": "system", "content": CODE}], "ideal": "4417"}, ""),
    "OpenAI's items": ({"item": {"question": CODE, "ground_truth": "4417"}, "sample": {"output_text": "1"}}, ""),
    "a log": ({"question": CODE, "ground_truth": "4417", "tool_calls": [{"name": "look_up"}]}, ""),
    "a chat": ({"messages": chat(CODE, "<think>Hm.</think>4417")}, ""),
    "a worked answer": ({"question": CODE, "answer": "4000 + 417 = 4417\n#### 4417"}, ""),
}


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_documents_the_question_and_the_reference(load, layout, name):
    row, documents = LAYOUTS[layout]
    (question,) = load(row, name=name).questions
    assert (question.messages, question.answers) == (chat(f"{documents}\n\n{CODE}".lstrip()), ["4417"])
    assert question.marker("It is 4417.") and not question.marker("It is 1.")


def test_a_table_that_pandas_saved_keeps_its_arrays_apart(load):
    answers = (
        "{'text': array(['dawn', \"at day's start\"], dtype=object), 'answer_start': array([20, 17], dtype=int32)}"
    )
    (question,) = load(
        {"contexts": f"['{FERRY}'\n '{GATE}']", "question": "When?", "answers": answers}, name="a.csv"
    ).questions
    assert (question.messages, question.answers) == (chat(f"{BOTH}\n\nWhen?"), ["dawn", "at day's start"])


@pytest.mark.parametrize("indent", [None, 2])
def test_squad_2_tells_every_question_that_it_may_have_no_answer(load, indent):
    impossible = {"question": "Who?", "answers": [], "plausible_answers": SPANS, "is_impossible": True}
    paragraph = {"context": GATE, "qas": [{"question": CODE, "answers": SPANS, "is_impossible": False}, impossible]}
    nested = load(json.dumps({"version": "v2.0", "data": [{"paragraphs": [paragraph]}]}, indent=indent), name="a.json")
    rows = [(CODE, ["4417"]), ("Who?", [])]
    flat = load(
        *({"context": GATE, "question": text, "answers": {"text": spans, "answer_start": []}} for text, spans in rows)
    )
    for task in (nested, flat):
        assert all('"unanswerable"' in each.messages[0]["content"] for each in task.questions)
        marks = [[each.marker(reply) for each in task.questions] for reply in ("4417", "The text does not say.")]
        assert marks == [[True, False], [False, True]]


@pytest.mark.parametrize(
    ("prompt", "mapping", "one_is_enough"),
    [
        ("What are all the special magic numbers?", "", False),
        ("Answer the question based on the given documents.", "", True),
        ("What are the numbers?", "#answers=outputs", True),
    ],
)
def test_ruler_wants_every_output_but_in_its_questions_on_documents(load, prompt, mapping, one_is_enough):
    row = {"index": 0, "input": prompt, "outputs": ["123", "456"], "answer_prefix": " They are"}
    (question,) = load(row, mapping=mapping).questions
    assert question.messages == chat(f"{prompt}\n\nThey are")
    assert question.marker("456, 123") and question.marker("123") == one_is_enough


def test_longbench_rows_get_the_instruction_and_the_classes_of_their_data_set(load):
    summary = {"input": "", "context": GATE, "answers": ["A code."], "dataset": "gov_report_e", "all_classes": None}
    kind = summary | {"input": "Type:", "answers": ["City"], "dataset": "trec", "all_classes": ["City", "Capital city"]}
    summary, kind = load(summary, kind).questions
    assert summary.messages == chat(f"{GATE}\n\nWrite a one-page summary of the text above.")
    assert kind.marker("It is a city.") and not kind.marker("Capital city")


@pytest.mark.parametrize(
    "fields",
    [
        *({"choices": ["red", "blue"], "answer": answer} for answer in ("blue", "B", "(b)", 1, 2, "B. blue")),
        {"choice_A": "red", "choice_B": "blue", "answer": "B"},  # LongBench v2
        {"choices": {"text": ["blue", "red"], "label": ["1", "2"]}, "answerKey": "1"},
        {"options": "red|blue", "label": "blue"},
    ],
)
def test_a_choice_is_named_by_its_text_letter_or_index(load, fields):
    task = load({"question": "Sky?", **fields})
    assert (task.match, task.questions[0].answers, sorted(task.questions[0].choices)) == (
        "choice",
        ["blue"],
        ["blue", "red"],
    )


def test_the_examples_of_openais_evals_become_turns(load):
    examples = [{"role": "system", "name": f"example_{role}", "content": role} for role in ("user", "assistant")]
    (question,) = load({"input": [*examples, *chat(CODE)], "ideal": "4417"}).questions
    assert question.messages == chat("user", "assistant", CODE)


def test_texts_with_labels_are_asked_after_one_list_of_the_labels(load):
    task = load(
        *({"item": {"ticket_text": text, "correct_label": label}} for text, label in [("Hi", "ham"), ("Buy", "spam")])
    )
    assert [each.messages[0]["content"].partition(":")[2] for each in task.questions] == [
        "\n- ham\n- spam\n\nHi",
        "\n- ham\n- spam\n\nBuy",
    ]


@pytest.mark.parametrize(
    ("row", "mapping"),
    [
        ({"prompt": CODE}, ""),
        ({"body": {"model": "m", "messages": chat("Hi", "Hello", CODE)}}, ""),
        ({"user_input": CODE, "retrieved_contexts": [GATE], "response": "1"}, ""),
        ({"question": CODE, "answer": "1", "ground_truth": None}, ""),
        ({"input": CODE, "actual_output": "1"}, ""),
        ({"question": CODE, "answer": "1"}, "#answer=-"),
        ({"context": GATE, "question": CODE, "answers": {"text": [], "answer_start": []}}, ""),
    ],
)
def test_prompts_with_no_reference_are_a_task_without_markers(load, capsys, row, mapping):
    task = load(row, mapping=mapping)
    assert not task.has_answers and task.questions[0].messages[-1]["content"].endswith(CODE)
    assert "agreement with the teacher" in capsys.readouterr().err


@pytest.mark.parametrize(
    "mapping", ["#prompt=Subject,completion=Fix,context=Manual", "#question=subject, answer=fix,context=manual"]
)
def test_a_mapping_names_the_columns(load, mapping):
    task = load(
        f"\ufeffTickets\r\nSubject;Fix;Manual;Answer\r\n{CODE};4417;{GATE};1\r\n", name="a.csv", mapping=mapping
    )
    assert (task.questions[0].messages, task.questions[0].answers) == (chat(f"{GATE}\n\n{CODE}"), ["4417"])
    assert task.source == str(task.files[0])


def test_a_spreadsheets_headers_negatives_and_dates_are_read_as_it_means_them(load):
    rows = [f"{CODE},{GATE},1,{answer}\n" for answer in ("(40.25)", "7-", "05/03/2024", "12/25/2024")]
    task = load("".join(["Input,Retrieval Context,actualOutput,Expected Output\n", *rows]), name="a.csv")
    assert task.questions[0].messages == chat(f"{GATE}\n\n{CODE}")
    marks = [
        [each.marker(reply) for each in task.questions[:3]] for reply in ("-40.25, -7, 3 May 2024", "5 March 2024")
    ]
    assert marks == [[True] * 3, [False] * 3]


def test_a_spreadsheets_total_serial_dates_and_hard_spaces_are_not_misread_in_silence(load, capsys):
    rows = ['When is it?,"[""45415"",\N{NO-BREAK SPACE}""45416""]"', "Total,90831"]
    (question,) = load("\n".join(["question,answers", *rows]), name="a.csv").questions
    said = capsys.readouterr().err
    assert question.answers == ["45415", "45416"] and "spreadsheet's total" in said and "spreadsheet's date" in said


def test_fields_that_are_not_read_are_named(load, capsys):
    load({"question": CODE, "answer": "4417", "reference": "page 3", "manual": GATE * 20})
    said = " ".join(capsys.readouterr().err.split())
    assert "fields ignored: manual, reference" in said and "#context=manual" in said and "#answer=reference" in said


def test_a_folder_is_asked_without_its_training_file(tmp_path, tokenizer):
    for name in ("train-v1.1.jsonl", "dev-v1.1.jsonl"):
        write_jsonl(tmp_path / name, [{"question": name, "answer": "7"}])
    assert [each.text for each in load_own_task("mine", str(tmp_path), tokenizer).questions] == ["dev-v1.1.jsonl"]


@pytest.mark.parametrize(
    ("row", "mapping", "message"),
    [
        ({"q": CODE, "answer": "7"}, "", "line 1: it has no 'question'.*only: q, answer.*#question=COLUMN"),
        ({"question": "", "text": GATE, "answer": "7"}, "", "line 1: its question is empty"),
        ({"context": GATE, "qas": [{"question": CODE}, {"id": 1}]}, "", "line 1, question 2: it has no 'question'"),
        ({"question": CODE, "fix": "7"}, "#answer=fixx", "no column 'fixx'. Did you mean 'fix'"),
        ({"question": CODE, "fix": "7"}, "#anser=fix", "no part called 'anser'. Did you mean 'answer'"),
        ({"text": GATE, "label": 1}, "", "nothing tells the model what labels such as '1' mean"),
        ({"question": CODE, "tool_calls": [{"name": "f", "arguments": "{"}]}, "", "line 1: a tool call's arguments"),
    ],
)
def test_a_row_that_cannot_be_asked_is_refused_with_its_cause(load, row, mapping, message):
    with pytest.raises(UserError, match=message):
        load(row, mapping=mapping)


@pytest.mark.parametrize(("name", "count"), [("passages", 1190), ("tools", 260), ("intents", 3203)])
def test_real_files_are_read_whole_and_their_own_answers_are_right(shared, tokenizer, name, count):
    questions = load_own_task(name, str(shared / "data" / "tasks" / f"{name}.jsonl"), tokenizer).questions
    assert len(questions) == count and all(each.marker for each in questions)
    if name != "tools":
        assert all(each.marker(f"I think it is {each.answers[0]}.") for each in questions[::20])
