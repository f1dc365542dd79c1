"""The experiments still run to their tables and plots. Their figures mean nothing on a tiny random model."""

import pytest

from experiments import apriel_h1, frontier, gsm8k, heads, judge, levers, reasoning
from experiments.lab import Lab
from tests.tiny import save_tiny_llama


@pytest.fixture(scope="module")
def lab(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("experiments")
    teacher = save_tiny_llama(folder / "teacher", max_position_embeddings=1024, num_hidden_layers=3)
    flags = {"--teacher": teacher, "--data": shared / "data", "--work": folder, "--plots": folder, "--scale": 0.01}
    return Lab("", [str(word) for pair in flags.items() for word in pair])


@pytest.mark.parametrize(
    ("experiment", "tables", "plots"),
    [
        (heads, 2, []),
        (levers, 3, []),
        (apriel_h1, 4, []),
        (frontier, 1, ["frontier"]),
    ],
)
def test_an_experiment_prints_its_tables(lab, experiment, tables, plots, capsys, monkeypatch):
    monkeypatch.setattr("regraft.perf.bench._DECODE_SECONDS", 0)
    monkeypatch.setattr(
        judge, "_BEHAVIOUR", judge.Sizes(lengths=(128,), depths=1, key_rows=0, replies=1, reply_tokens=2)
    )
    experiment.main(lab)
    printed = capsys.readouterr().out
    assert printed.count("\n| --- |") == tables and "nan" not in printed
    assert all((lab.plots / f"{name}.svg").read_text().startswith("<svg") for name in plots)


def test_a_part_that_does_not_exist_is_refused(capsys):
    with pytest.raises(SystemExit):
        Lab("", ["--only", "lossses"], parts=reasoning.PARTS)
    assert "invalid choice: 'lossses'" in capsys.readouterr().err


def test_the_reasoning_experiment_prints_the_rows_asked_for(lab, capsys, monkeypatch):
    monkeypatch.setattr("regraft.perf.bench._DECODE_SECONDS", 0)
    for name in ("TEST_PROBLEMS", "HELD_OUT_PROBLEMS", "ANSWER_TOKENS"):
        monkeypatch.setattr(gsm8k, name, 8)
    monkeypatch.setattr(lab, "_only", ["losses", "further"])
    reasoning.main(lab)
    rows = [line.split(" | ")[0] for line in capsys.readouterr().out.splitlines() if "%" in line]
    assert len(rows) == 8 and rows[3] == "| teacher" and rows[-1] == "| recurrent, distilled further"
    assert (lab.plots / "gsm8k.svg").read_text().startswith("<svg")
