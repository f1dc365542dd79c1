"""`generated.path` is reused only by the run's own teacher, and is never overwritten."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

import regraft
from regraft.errors import UserError
from regraft.surgery.blueprint import open_model
from tests.data.samples import sums, write_jsonl
from tests.tiny import CHAT_TEMPLATE, save_tiny_llama
from tests.training.cases import ONE_GDN, stage


def distill(teacher, folder, path, **options):
    config = {"stages": [stage("align", 1, rows=1)], "generated": {"path": str(path), "tokens": 100}}
    config |= {"held_out": {"tokens": 0}}
    return regraft.distill(
        open_model(teacher).apply(ONE_GDN), folder / "out", teacher=teacher, config=config, **options
    )


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    teacher = save_tiny_llama(folder / "teacher")
    (teacher / "chat_template.jinja").write_text("{{ 'Be brief.' if brief is true }}" + CHAT_TEMPLATE)
    distill(teacher, folder, folder / "kept.jsonl")
    return folder


@pytest.fixture
def copies(first_run, tmp_path):
    teacher = shutil.copytree(first_run / "teacher", tmp_path / "teacher")
    return teacher, shutil.copy(first_run / "kept.jsonl", tmp_path / "kept.jsonl")


def test_a_copy_of_the_teacher_reuses_a_copy_of_the_file_beside_other_answered_data(copies, tmp_path, capsys):
    teacher, kept = copies
    distill(teacher, tmp_path, kept, data=[write_jsonl(tmp_path / "sums.jsonl", sums(20))], seed=3)
    assert "Reusing the 100 generated tokens" in capsys.readouterr().err
    assert regraft.preview(teacher, [kept]).sources[0].tally.skipped == {}


@pytest.mark.parametrize("other", ["another teacher", "template option", "other prompts"])
def test_generations_of_another_origin_are_refused_and_kept(copies, tmp_path, other):
    teacher, kept = copies
    before, options = kept.read_bytes(), {}
    if other == "another teacher":
        weights = load_file(teacher / "model.safetensors")
        save_file({name: 2 * weight for name, weight in weights.items()}, teacher / "model.safetensors")
    elif other == "template option":
        options = {"template_options": ["brief=true"]}
    else:
        options = {"data": [write_jsonl(tmp_path / "asked.jsonl", [{"prompt": f"{n}?"} for n in range(9)])]}
    with pytest.raises(UserError, match=f"kept.jsonl was written .*{other}"):
        distill(teacher, tmp_path, kept, **options)
    assert kept.read_bytes() == before


def test_generations_that_name_no_teacher_are_neither_read_nor_replaced(copies, tmp_path, capsys):
    teacher, kept = copies
    before = write_jsonl(kept, [{"text": "Somebody wrote this.", "tokens": 7}]).read_bytes()
    distill(teacher, tmp_path, kept)
    assert json.loads((tmp_path / "out" / "training.json").read_text())["generated_tokens"] == 100
    assert kept.read_bytes() == before and "does not say which teacher wrote it" in capsys.readouterr().err


@pytest.mark.parametrize("content", ["", "My notes.\n", '{"tokens": ["a", "b"]}\n'])
def test_another_file_at_the_path_is_refused_and_kept(copies, tmp_path, content):
    teacher, kept = copies
    kept.write_text(content)
    with pytest.raises(UserError, match="does not hold a teacher's generations"):
        distill(teacher, tmp_path, kept)
    assert kept.read_text() == content
