"""A run survives a container, a copy and a kill, and refuses at its start whatever it can."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import regraft
from regraft.execution import journal
from regraft.training import trainer

STAGES = [{"type": "align", "tokens": 256, "length": 128, "batch_tokens": 128}] * 2
CONFIG = {"stages": STAGES, "held_out": {"tokens": 0}, "generated": {"share": 0}, "dtype": "float32"}
GDN = {"decoder": {"layers": {"1": {"mixer": {"type": "gdn"}}}}}


@pytest.fixture
def home(tiny_llama, chats, tmp_path):
    shutil.copytree(tiny_llama, (folder := tmp_path / "home") / "teacher")
    shutil.copy(chats, folder / "chats.jsonl")
    regraft.convert(folder / "teacher", folder / "student", GDN)
    return folder


def distill(home, out="out", **keys):
    inputs = {"teacher": home / "teacher", "data": [home / "chats.jsonl"], "config": CONFIG}
    regraft.distill(home / "student", home / out, **inputs, **keys)
    return (home / out / "model.safetensors").read_bytes()


def stopped(home, monkeypatch, module=trainer.TrainingContext, name="commit"):
    """Just after the first call of that function."""
    original = getattr(module, name)

    def stop(*arguments):
        original(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, name, stop)
        distill(home)


def test_a_run_resumes_after_everything_is_copied_elsewhere(home, tmp_path, monkeypatch):
    expected = distill(home, "unbroken")
    stopped(home, monkeypatch)
    copy = shutil.copytree(home, tmp_path / "copy", copy_function=shutil.copyfile)
    shutil.rmtree(home)
    assert distill(copy) == expected


def edit_template(home):
    for model in ("teacher", "student"):
        path = home / model / "chat_template.jinja"
        path.write_text(f"Note: {path.read_text()}")


def edit_a_weight(home):
    """Its size and its time stay."""
    before = (path := home / "teacher/model.safetensors").stat()
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(("edit", "message"), [(edit_template, "chat template has"), (edit_a_weight, "teacher has")])
def test_a_change_that_shapes_the_result_is_refused(home, monkeypatch, edit, message):
    stopped(home, monkeypatch)
    edit(home)
    with pytest.raises(regraft.UserError, match=f"{message} changed"):
        distill(home)


def test_a_kill_just_after_out_appears_is_tidied_up(home, monkeypatch):
    stopped(home, monkeypatch, journal.Journal, "write_output")
    (home / "out/notes.txt").write_text("Mine")
    distill(home)
    assert not (home / "out.training").exists() and (home / "out/notes.txt").exists()


@pytest.fixture
def volume(home, monkeypatch):
    (out := home / "out" / "lost+found").mkdir(parents=True)
    monkeypatch.setattr("pathlib.Path.is_mount", lambda path: path == out.parent)
    return out.parent


def test_a_volume_holds_the_work_and_then_the_model(home, volume, monkeypatch):
    expected, identity = distill(home, "unbroken"), volume.stat().st_ino
    before = set(home.iterdir())
    stopped(home, monkeypatch)
    assert set(home.iterdir()) == before and (volume / ".regraft-training").is_dir()
    assert distill(home) == expected and volume.stat().st_ino == identity and not any(volume.glob(".regraft-*"))
    with pytest.raises(regraft.UserError, match="already exists"):
        distill(home)
    assert distill(home, overwrite=True, seed=1) != expected


def test_a_kill_while_files_move_into_a_volume_is_made_good(home, volume, monkeypatch):
    expected = distill(home, "unbroken")

    def rename(path, target):
        if target == volume / "config.json":
            raise KeyboardInterrupt
        path.replace(target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("pathlib.Path.rename", rename)
        distill(home)
    assert not (volume / "config.json").exists()
    assert distill(home) == expected and (volume / "config.json").exists()


def test_kernels_run_where_nothing_can_be_written():
    code = (
        "import numba.core.caching as caching; caching.CacheImpl._locator_classes = []\n"
        "import torch; from regraft.kernels.cpu import pointwise\n"
        "print(pointwise.swiglu(torch.zeros(2, 4), torch.ones(2, 4)).sum().item())"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "0.0\n" and "NUMBA_CACHE_DIR" in done.stderr


def break_template(home):
    (home / "teacher/chat_template.jinja").write_text("{% for message in %}")


def reject_chats(home):
    path = home / "teacher/chat_template.jinja"
    path.write_text("{{ raise_exception('no') if 'Are' in messages[0].content }}" + path.read_text())


def spoil_weights(home):
    tensors = load_file(path := home / "teacher/model.safetensors")
    save_file({name: torch.full_like(each, torch.nan) for name, each in tensors.items()}, path)


def cut_tokenizer(home):
    (path := home / "teacher/tokenizer.json").write_bytes(path.read_bytes()[:100])


def empty_float(home):
    (home / "recipe.yaml").write_text('layer_share: !!float ""')


@pytest.mark.parametrize(
    ("damage", "command", "message"),
    [
        (break_template, "retrofit teacher out", "template is broken at line 1"),
        (break_template, "generate teacher Hi", "chat template"),
        (reject_chats, "retrofit teacher out --data chats.jsonl", "nothing to supervise"),
        (spoil_weights, "retrofit teacher out --tokens 1500", "not finite"),
        (spoil_weights, "generate teacher Hi", "not finite"),
        (cut_tokenizer, "retrofit teacher out", "tokenizer.json"),
        (empty_float, "retrofit teacher out --recipe recipe.yaml", "cannot read this value"),
        (None, "retrofit teacher out\udcff", "is not UTF-8"),
        (None, "retrofit teacher out --data caf\udce9.jsonl", "is not UTF-8"),
        (None, "retrofit teacher out --template-option enable_thinking=false", "has no option"),
        (None, "bench teacher --context 513", "past the model's limit"),
    ],
)
def test_bad_input_is_a_message_and_leaves_nothing(cli, home, monkeypatch, damage, command, message):
    monkeypatch.chdir(home)
    if damage:
        damage(home)
    before = set(home.iterdir())
    status, _, err = cli(*command.split())
    assert status == 2 and message in err and set(home.iterdir()) == before


@pytest.mark.parametrize("content", ['{"stage": ', json.dumps({"stage": "first"})])
def test_a_damaged_position_is_named(home, monkeypatch, content):
    stopped(home, monkeypatch)
    (home / "out.training/position.json").write_text(content)
    with pytest.raises(regraft.UserError, match=r"position\.json"):
        distill(home)


@pytest.mark.parametrize("mixer", ["auto", "gdn"])
def test_the_smallest_budget_finishes_or_is_refused_before_any_work(cli, home, monkeypatch, mixer):
    monkeypatch.setattr("regraft.perf.bench._DECODE_SECONDS", 0)
    status, _, err = cli("retrofit", home / "teacher", home / "out", "--tokens", 64, "--mixer", mixer)
    assert status == 0 or len(err.splitlines()) == 1, err
