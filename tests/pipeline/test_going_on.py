"""What can follow a finished run: another point on its frontier, a bound on the KL, and more training."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import regraft
from tests.events import message, stopped_at
from tests.tiny import save_tiny_llama
from tests.training.cases import weights

SMALL = ["--tokens", 1500]


@pytest.fixture(scope="module", autouse=True)
def in_float32(quick_timing):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REGRAFT_DTYPE", "float32")
        yield


@pytest.fixture(scope="module")
def finished(tiny_llama, tmp_path_factory, in_float32):
    regraft.retrofit(tiny_llama, out := tmp_path_factory.mktemp("finished") / "out", cache=0.4, tokens=1500)
    return out


def report_of(out):
    return json.loads((out / "report.json").read_text())


def search_of(out):
    return report_of(out)["steps"][0]["search"]


def test_the_card_s_command_builds_another_point_with_no_new_search(cli, tiny_llama, finished, monkeypatch):
    monkeypatch.chdir(finished)
    _, *command = shlex.split(report_of(finished)["reuse_command"])
    status, _, err = cli(*(tiny_llama if word == "TEACHER" else word for word in command))
    assert status == 0, err
    share, other = float(command[command.index("--cache") + 1]), Path(command[2])
    assert 0.15 < report_of(other)["cache_ratio"] <= share <= 0.2
    assert search_of(other)["effort"]["scored_tokens"] < search_of(finished)["effort"]["scored_tokens"] - 400


def empty_a_score(folder):
    path = max(folder.glob("*.json"), key=lambda path: path.stat().st_size * (path.name != "settings.json"))
    path.write_text("{}")
    return path


def zero_a_tail(folder):
    (path,) = folder.rglob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    return path


def leave_an_lfs_pointer(folder):
    (path,) = folder.rglob("*.safetensors")
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    return path


@pytest.mark.parametrize("dry_run", [[], ["--dry-run"]], ids=["run", "dry run"])
@pytest.mark.parametrize("damage", [empty_a_score, zero_a_tail, leave_an_lfs_pointer])
def test_a_damaged_search_is_refused_before_it_is_copied(cli, tiny_llama, finished, tmp_path, damage, dry_run):
    clone = shutil.copytree(finished, tmp_path / "clone")
    path = damage(clone / "search")
    status, _, err = cli("retrofit", tiny_llama, tmp_path / "out", *SMALL, "--cache", 0.5, "--reuse", clone, *dry_run)
    assert status == 2 and str(path) in err and list(tmp_path.iterdir()) == [clone]


def test_only_a_search_s_own_files_are_taken_from_another_folder(tiny_llama, finished, tmp_path):
    clone = shutil.copytree(finished, tmp_path / "clone")
    (clone / "search/checkpoint-1").mkdir()
    (clone / "search/checkpoint-1/.metadata").write_bytes(b"a pickle")
    with stopped_at(message("Measuring")):
        regraft.retrofit(tiny_llama, tmp_path / "out", tokens=1500, cache=0.5, reuse=clone)
    assert list((tmp_path / "out.retrofitting").rglob("*.safetensors"))
    assert not list((tmp_path / "out.retrofitting").rglob(".metadata"))


def test_max_kl_gives_the_fastest_hybrid_that_was_measured_within_it(cli, tiny_llama, finished, tmp_path):
    command = "retrofit", tiny_llama, tmp_path / "out", *SMALL, "--reuse", finished, "--max-kl"
    status, _, err = cli(*command, 1e-9)
    assert status == 2 and "No hybrid has a KL within" in err and not (tmp_path / "out").exists()

    (earlier,) = (each for each in report_of(finished)["steps"][0]["search"]["candidates"] if each["chosen"])
    status, _, err = cli(*command, bound := earlier["kl"] * 4)
    assert status == 0, err
    candidates = report_of(tmp_path / "out")["steps"][0]["search"]["candidates"]
    (chosen,) = (each for each in candidates if each["chosen"])
    faster = [each["kl"] for each in candidates if each["predicted_speedup"] > chosen["predicted_speedup"]]
    assert chosen["kl"] <= bound < min(faster) and chosen["cache_ratio"] < earlier["cache_ratio"]


@pytest.mark.parametrize("dry_run", [[], ["--dry-run"]], ids=["run", "dry run"])
@pytest.mark.parametrize(("flags", "words"), [(["--context", 256], "context was 512"), (["--seed", 1], "seed was 0")])
def test_a_search_is_not_reused_for_other_settings(cli, tiny_llama, finished, tmp_path, flags, words, dry_run):
    flags = [*flags, *dry_run]
    status, _, err = cli("retrofit", tiny_llama, tmp_path / "out", *SMALL, "--cache", 0.5, "--reuse", finished, *flags)
    assert status == 2 and words in err and not any(tmp_path.iterdir())


def test_distill_goes_on_from_a_finished_hybrid_and_reports(cli, tiny_llama, finished, tmp_path):
    with stopped_at(message("Measuring it beside its teacher")):
        regraft.distill(finished, tmp_path / "more", tokens=2048)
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
    assert summary.kept_after == 0 and summary.stages[0].held_out.kl > summary.before.kl
    torch.testing.assert_close(weights(tmp_path / "more"), weights(finished), atol=0, rtol=0)


def test_distill_takes_no_other_model_for_the_teacher(tiny_llama, finished, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    with pytest.raises(regraft.UserError, match=r"Could not find the teacher .* --teacher"):
        regraft.distill(finished, tmp_path / "more", tokens=512)

    teacher = shutil.copytree(tiny_llama, tmp_path / "base")
    regraft.distill(finished, tmp_path / "more", tokens=512, teacher=teacher)
    shutil.rmtree(teacher)
    save_tiny_llama(teacher, seed=1)
    with pytest.raises(regraft.UserError, match="base is another model than the teacher"):
        regraft.distill(tmp_path / "more", tmp_path / "still more", tokens=512)


def test_out_names_no_folder_or_file_of_the_user_s_and_keeps_its_template_options(tiny_llama, chats, tmp_path):
    (home := tmp_path / "secret-home").mkdir()
    teacher, data = shutil.copytree(tiny_llama, home / "secret-model"), shutil.copy(chats, home / "secret.jsonl")
    template = teacher / "chat_template.jinja"
    template.write_text("{{ 'Be brief.' if brief }}" + template.read_text())
    recipe = shutil.copy(Path(regraft.__file__).parent / "recipes/library/auto.yaml", home / "secret.yaml")
    (config := home / "secret-config.yaml").write_text("seed: 3")
    flags = {"recipe": recipe, "data": [data], "tokens": 1500, "template_options": ["brief=true"]}

    report = regraft.retrofit(teacher, home / "secret-first", cache=0.4, **flags)
    regraft.retrofit(teacher, home / "secret-second", cache=0.6, reuse=home / "secret-first", **flags)
    regraft.distill(home / "secret-second", home / "secret-third", data=[data], tokens=512, config=config)

    assert (report.teacher, report.out) == (str(teacher), str(home / "secret-first"))
    for out in (home / f"secret-{name}" for name in ("first", "second", "third")):
        files = {path.name: path.read_bytes() for path in out.rglob("*") if path.is_file()}
        assert not [name for name, content in files.items() if b"secret" in content or bytes(tmp_path) in content]
        chat = AutoTokenizer.from_pretrained(out).apply_chat_template(
            [{"role": "user", "content": "Hi"}], tokenize=False
        )
        assert chat.startswith("Be brief.") and "report.html" in files
