import json

import pytest
import torch

import regraft
from regraft.evaluation import asking
from regraft.evaluation.answering import Reply
from regraft.evaluation.asking import score_endings
from tests.data.samples import sums, write_jsonl

WINDOWS = {"decoder": {"layers": {"0..3": {"mixer": {"type": "attention", "window_size": 64}}}}}


@pytest.fixture
def capitals(tmp_path):
    rows = [{"question": f"Capital {number}?", "answer": f"city{number}"} for number in range(10)]
    return f"capitals={write_jsonl(tmp_path / 'capitals.jsonl', rows)}"


@pytest.fixture
def scripted(monkeypatch):
    """The teacher, of four layers, knows the first eight. The other knows the second to the seventh, and the last."""
    asked = []

    def reply_to(model, tokenizer, prompts, *_):
        asked.append(len(model.blocks))
        known = range(8) if len(model.blocks) == 4 else [*range(1, 7), 9]
        return [Reply(f"It is City{at}." if at in known else "No idea", True, [1], 9) for at in range(len(prompts))]

    monkeypatch.setattr(asking, "reply_to", reply_to)
    return asked


def test_choices_are_scored_as_whole_texts_would_be(teacher):
    texts = [[5, 6, 7, 8, 9], [5, 6, 7, 20], [5, 6, 7, 8, 30, 31]]
    whole = [teacher(torch.tensor([text])).logits[0].log_softmax(-1) for text in texts]
    expected = [
        sum(p[at - 1, text[at]].item() for at in range(3, len(text))) for p, text in zip(whole, texts, strict=True)
    ]
    assert score_endings(teacher, texts) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("threshold", "status", "word"), [(0.875, 0, "PASSED"), (0.99, 1, "FAILED")])
def test_the_status_follows_the_share_kept(cli, other_llama, tiny_llama, capitals, scripted, threshold, status, word):
    found, out, _ = cli("eval", other_llama, "--teacher", tiny_llama, "--task", capitals, "--fail-under", threshold)
    assert found == status and word in out
    assert "keeps 87.5%" in out and "2 lost, 1 gained" in out and "row 1: Capital 0?" in out


def test_several_models_meet_one_teacher_that_answers_once(cli, other_llama, tiny_llama, capitals, scripted):
    command = "eval", other_llama, tiny_llama, "--teacher", tiny_llama, "--task", capitals, "--fail-under", 0.99
    status, out, _ = cli(*command, "--json")
    models = json.loads(out)["models"]
    assert status == 1 and scripted == [2, 4, 4]
    assert [each["fail_under"]["kept"] for each in models] == [{"capitals": 0.875}, {"capitals": 1}]
    assert "share kept" in cli(*command)[1]


def test_each_of_several_gets_the_figures_that_it_would_alone(other_llama, tiny_llama, tmp_path):
    regraft.convert(tiny_llama, tmp_path / "windows", WINDOWS)
    options = {"tasks": ["likelihood", "recall", "long"], "tokens": 64, "limit": 2, "context": 512}
    together = regraft.eval([other_llama, tmp_path / "windows"], tiny_llama, **options)["models"][1]
    alone = regraft.eval(tmp_path / "windows", tiny_llama, **options)
    assert together | {"seconds": 0} == alone | {"seconds": 0, "model": str(tmp_path / "windows")}


@pytest.mark.parametrize(("padding", "inside"), [(0, True), (100, False)])
def test_a_task_that_fits_inside_the_windows_says_so(cli, tiny_llama, tmp_path, padding, inside):
    regraft.convert(tiny_llama, tmp_path / "windows", WINDOWS)
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": "x" * padding + "Why?", "answer": "7"}])
    status, out, _ = cli(
        "eval", tmp_path / "windows", "--teacher", tiny_llama, "--task", f"a={path}", "--answer-tokens", 2
    )
    assert status == 0 and ("tests nothing" in out) == inside


def test_likelihood_can_count_replies_only(other_llama, tiny_llama, tmp_path):
    rows = sums(3)
    data = write_jsonl(tmp_path / "sums.jsonl", rows)
    found = regraft.eval(other_llama, tiny_llama, data=[data], tasks=["likelihood"], replies_only=True, context=128)
    assert found["likelihood"]["tokens"] == sum(len(row["answer"]) + 1 for row in rows)  # bytes, and the turn's end


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"answer": "7"}, [], "line 1"),
        ({"question": "x" * 600, "answer": "7"}, [], "past the model's limit"),
        ({"question": "Why?", "answer": "7"}, ["--match", "choice"], "no 'choices'"),
        ({"question": "Why?", "choices": ["a", "b"], "answer": "z"}, [], "one of its 2 choices"),
        ({"question": "Why?", "answer": "7"}, ["--fail-under", 0.9], "Add --teacher"),
        ({"question": "Why?", "answer": "7"}, ["--fail-under", 99], "such as 0.99"),
    ],
)
def test_mistakes_are_refused_before_a_model_is_loaded(cli, tiny_llama, tmp_path, monkeypatch, row, flags, message):
    monkeypatch.setattr("regraft.execution.weights.Loader.model", None)
    status, out, err = cli("eval", tiny_llama, "--task", f"a={write_jsonl(tmp_path / 'a.jsonl', [row])}", *flags)
    assert (status, out) == (2, "") and message in err
