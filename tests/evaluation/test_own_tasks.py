import pytest

import regraft
from tests.data.samples import sums, write_jsonl

WINDOWS = {"decoder": {"layers": {"0..3": {"mixer": {"type": "attention", "window_size": 64}}}}}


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
