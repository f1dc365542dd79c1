"""What can follow a finished run: another point on its frontier, a bound on the KL, and more training."""

import json
import shlex

import pytest

import regraft
from regraft.surgery.blueprint import open_model

SMALL = ["--tokens", 1500]


@pytest.fixture(scope="module", autouse=True)
def untimed():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("regraft.perf.bench._DECODE_SECONDS", 0)
        patch.setenv("REGRAFT_DTYPE", "float32")
        yield


@pytest.fixture(scope="module")
def finished(tiny_llama, tmp_path_factory, untimed):
    regraft.retrofit(tiny_llama, out := tmp_path_factory.mktemp("finished") / "out", cache=0.4, tokens=1500)
    return out


@pytest.fixture
def no_scoring(monkeypatch):
    monkeypatch.setattr("regraft.selection.methods.estimates.sensitivities", None)


def report_of(out):
    return json.loads((out / "report.json").read_text())


def test_the_report_s_command_builds_another_point_with_no_new_search(cli, finished, no_scoring):
    _, *command = shlex.split(report_of(finished)["reuse_command"])
    status, _, err = cli(*command)
    assert status == 0, err
    share = float(command[command.index("--cache") + 1])
    assert 0.6 < report_of(finished.with_name(f"out-{share}"))["cache_ratio"] <= share


def test_max_kl_gives_the_fastest_hybrid_that_was_measured_within_it(cli, tiny_llama, finished, tmp_path, no_scoring):
    command = "retrofit", tiny_llama, tmp_path / "out", *SMALL, "--reuse", finished, "--max-kl"
    status, _, err = cli(*command, 1e-9)
    assert status == 2 and "No hybrid has a KL within" in err and not (tmp_path / "out").exists()

    (earlier,) = (each for each in report_of(finished)["steps"][0]["search"]["candidates"] if each["chosen"])
    status, _, err = cli(*command, bound := earlier["kl"] / 2)
    assert status == 0, err
    candidates = report_of(tmp_path / "out")["steps"][0]["search"]["candidates"]
    (chosen,) = (each for each in candidates if each["chosen"])
    faster = [each["kl"] for each in candidates if each["predicted_speedup"] > chosen["predicted_speedup"]]
    assert chosen["kl"] <= bound < min(faster) and chosen["cache_ratio"] > earlier["cache_ratio"]


@pytest.mark.parametrize(("flags", "message"), [(["--context", 256], "context was 512"), (["--seed", 1], "seed was 0")])
def test_a_search_is_not_reused_for_other_settings(cli, tiny_llama, finished, tmp_path, flags, message):
    status, _, err = cli("retrofit", tiny_llama, tmp_path / "out", *SMALL, "--cache", 0.5, "--reuse", finished, *flags)
    assert status == 2 and message in err and not any(tmp_path.iterdir())


def test_distill_goes_on_from_a_finished_hybrid_and_reports(cli, tiny_llama, finished, tmp_path):
    status, out, err = cli("distill", finished, tmp_path / "more", "--tokens", 2048)
    assert status == 0 and str(tiny_llama) in err and "report.html" in out
    report = report_of(tmp_path / "more")
    training = report["steps"][-1]["training"]
    assert [stage["type"] for stage in training["stages"]] == ["distill"]
    assert training["kept"]["kl"] <= training["before"]["kl"]
    assert report["steps"][0] == report_of(finished)["steps"][0] and len(report["command"].splitlines()) == 2


def test_distill_keeps_the_student_s_own_weights_if_they_are_the_best(finished, tmp_path):
    harmful = {"type": "distill", "tokens": 512, "length": 256, "batch_tokens": 256, "mixer_rate": 1}
    summary = regraft.distill(finished, tmp_path / "more", config={"stages": [harmful]})
    before, after = open_model(finished), open_model(tmp_path / "more")
    assert summary.kept_after == 0 and summary.stages[0].held_out.kl > summary.before.kl
    assert all((before.read(name) == after.read(name)).all() for name in before.names)
