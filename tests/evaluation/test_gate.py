"""`--fail-under`, and what `eval` says of a user's own task beside the flags."""

import json
import re
import shutil

import pytest

import regraft
from regraft.evaluation.summary import summarise
from regraft.surgery.blueprint import open_model
from tests.data.samples import sums, write_jsonl

WINDOWS = {"decoder": {"block": {"mixer": {"window_size": 64}}}}
LONG = "x" * 60


@pytest.fixture(scope="module")
def hybrid(tiny_llama, tmp_path_factory):
    regraft.convert(tiny_llama, folder := tmp_path_factory.mktemp("gate") / "hybrid", WINDOWS)
    return folder


@pytest.fixture
def gate(cli, hybrid, tiny_llama, tmp_path, script):
    """Gate on rows of (the question's preamble, the names of those who get it wrong)."""

    def run(rows, threshold, *flags, answers=True):
        def say(who, prompt):
            number = int(re.search(r"(\d+)\?", prompt)[1])
            return "No idea<|end|>" if who.name in rows[number][1] else f"city{number}<|end|>"

        script(say)
        lines = [{"question": f"{text}{n}?"} | {"answer": f"city{n}"} for n, (text, _) in enumerate(rows)]
        path = write_jsonl(
            tmp_path / "a.jsonl", lines if answers else [{"question": each["question"]} for each in lines]
        )
        return cli("eval", hybrid, "--teacher", tiny_llama, "--task", f"a={path}", "--fail-under", threshold, *flags)[
            :2
        ]

    return run


@pytest.mark.parametrize(
    ("rows", "threshold", "status", "words"),
    [
        ([(LONG, "")] * 400, 0.99, 0, "PASSED"),
        ([(LONG, "")] * 100, 0.99, 1, "a keeps 100% [96.3%, 100%]. About 281 more questions"),
        ([(LONG, "")] + [(LONG, "model teacher")] * 199, 0.99, 1, "the teacher finds too few answers. About 75,"),
        ([(LONG, "")] * 80 + [(LONG, "model")] * 20, 0.95, 1, "does not keep 95%"),
        ([("", "")] * 400, 0.99, 1, "a tests nothing"),
        ([("", "")] * 100 + [(LONG, "")] * 6, 0.9, 1, "on the texts that outgrow the windows. About 29 more"),
        ([("", "")] * 300 + [(LONG, "model")] * 10, 0.9, 1, "has lost its teacher’s answers"),
        (
            [(f"{n}{LONG * 2}.", "model" * (n == 0)) for n in range(10) for _ in range(20)],
            0.8,
            1,
            "200 questions about 10",
        ),
        ([(LONG, "model" * (n < 20)) for n in range(200)], 0.8, 0, "PASSED"),
    ],
)
def test_only_enough_evidence_from_texts_that_test_something_passes(gate, rows, threshold, status, words):
    found, out = gate(rows, threshold, "--no-flags")
    assert found == status and words in " ".join(out.split())


def test_the_flags_stand_beside_the_model_on_the_same_questions(gate):
    rows = [(LONG, "")] * 20 + [(LONG, "model")] * 8 + [(LONG, "4-bit cache")] * 15 + [(LONG, "teacher")]
    task = json.loads(gate(rows, 0.5, "--json")[1])["tasks"]["a"]
    each = task, task["flags"]["fp8"], task["flags"]["int4_per_token_head"]
    assert [(one["lost"], one["gained"], round(44 * one["same"]["value"])) for one in each] == [
        (8, 1, 35),
        (0, 1, 43),
        (15, 1, 28),
    ]
    out = gate(rows, 0.5)[1]
    assert "The flag is the better choice: serve the teacher with --kv-cache-dtype fp8." in out
    assert f"row 21: {LONG}20?\n  answer:   city20\n  model:    No idea" in out


def test_prompts_with_no_answers_are_judged_by_the_teachers_replies(gate):
    status, out = gate([(LONG, "")] * 97 + [(LONG, "model")] * 3, 0.9, answers=False)
    assert status == 0 and "parts from the teacher on 3 of 100 prompts" in out


def test_several_models_meet_one_teacher_that_answers_once(cli, hybrid, other_llama, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    task = "--task", f"a={write_jsonl(tmp_path / 'a.jsonl', sums(3))}", "--answer-tokens", 2
    status, out, err = cli("eval", other_llama, hybrid, "--teacher", tiny_llama, *task, "--fail-under", 0.9)
    assert status == 1 and out.count("FAILED") == 2 and out.count("8-bit cache  ") == 1
    assert re.findall("a, (.*): stored", err) == ["teacher", "8-bit cache", "4-bit cache"]


def test_long_work_says_first_what_it_will_cost(cli, hybrid, tmp_path):
    task = "--task", f"a={write_jsonl(tmp_path / 'a.jsonl', sums(40))}"
    err = cli("eval", hybrid, *task, "--answer-tokens", 300)[2]
    assert re.search(r"(?s)tokens to read, and up to 12,000 to write.*That takes about.*a, model: ", err)


def test_the_length_is_what_the_hybrid_was_made_for_unless_one_is_given(hybrid, tmp_path):
    copy = shutil.copytree(hybrid, tmp_path / "copy")
    (copy / "report.json").write_text(json.dumps({"goal": {"context": 400}}))
    found = [regraft.eval(copy, tasks=["long"], limit=1, context=context)["long_suite"] for context in (None, 450)]
    assert [[at["length"] for at in each["by_length"]] for each in found] == [[400], [450]]


def test_data_that_was_trained_on_is_known_by_its_content(tiny_llama, tmp_path, capsys):
    (tmp_path / "moved").mkdir()
    trained, fresh = (
        write_jsonl(tmp_path / f"{name}.jsonl", sums(count)) for name, count in (("secret", 40), ("b", 9))
    )
    (tmp_path / "moved" / "c.jsonl").write_bytes(trained.read_bytes().replace(b"\n", b"\r\n"))
    config = {"stages": [{"type": "distill", "tokens": 64, "length": 32}]}
    regraft.distill(
        open_model(tiny_llama).apply(WINDOWS), tmp_path / "out", teacher=tiny_llama, data=[trained], config=config
    )
    for data, is_seen in ((tmp_path / "moved", True), (fresh, False)):
        capsys.readouterr()
        found = regraft.eval(tmp_path / "out", data=[data], tasks=["likelihood"], tokens=32, context=64)
        assert ("was trained or calibrated on" in capsys.readouterr().err) == is_seen
        assert ("was made from this data" in summarise(found)) == is_seen
    assert not any(b"secret" in path.read_bytes() for path in (tmp_path / "out").iterdir())
