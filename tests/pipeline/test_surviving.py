"""A run survives a container, a copy and a kill, and refuses at its start whatever it can."""

import errno
import json
import os
import shutil
import subprocess
import sys
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

import regraft
from tests.events import counted, message, rename, stopped_at, update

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


def stopped(home):
    with stopped_at(message("2-align")):
        distill(home)


def test_a_run_resumes_after_everything_is_copied_elsewhere(home, tmp_path):
    expected = distill(home, "unbroken")
    stopped(home)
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
def test_a_change_that_shapes_the_result_is_refused(home, edit, message):
    stopped(home)
    edit(home)
    with pytest.raises(regraft.UserError, match=f"{message} changed"):
        distill(home)


ROWS = {"length": 128, "texts": 1, "probes": 0}
SEARCH = {"mixers": [{"type": "attention", "window_size": 8}], "sample": ROWS, "check": ROWS}
COMMANDS = {
    "search": lambda out: regraft.search("teacher", out, method="uniform", layers=1, data="chats.jsonl", config=SEARCH),
    "distill": lambda out: regraft.distill("student", out, teacher="teacher", data="chats.jsonl", config=CONFIG),
}


def written(folder):
    timed = {"scores.json", "training.json", "metrics.jsonl", ".regraft.json"}
    return {path.name: path.name in timed or path.read_bytes() for path in folder.iterdir()}


@pytest.mark.usefixtures("quick_timing")
@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_a_command_that_is_stopped_at_any_save_is_finished_by_the_same_command(home, monkeypatch, command):
    monkeypatch.chdir(home)
    command("warm-up")  # which may save compiled kernels too
    with counted(rename()) as saves:
        command("unbroken")
    before = set(home.iterdir())
    for number in range(1, saves.count + 1):
        with stopped_at(rename(), number):
            command("out")
        command("out")
        assert written(home / "out") == written(home / "unbroken"), number
        shutil.rmtree(home / "out")
        assert set(home.iterdir()) == before, number


def test_ctrl_c_stops_a_run_even_in_a_weakref_callback(home):
    def press(_):
        raise KeyboardInterrupt

    def drop_an_object():
        watched = {"anything"}
        reference = weakref.ref(watched, press)
        del watched
        return reference and None

    with update(drop_an_object), pytest.raises(KeyboardInterrupt):
        distill(home)
    assert not (home / "out").exists()


def test_a_full_disk_names_the_work_folder(home, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with (
        update(lambda: monkeypatch.setattr("os.fsync", fail)),
        pytest.raises(regraft.UserError, match=r"out\.training"),
    ):
        distill(home)


@pytest.fixture
def volume(home, monkeypatch):
    (out := home / "out" / "lost+found").mkdir(parents=True)
    monkeypatch.setattr("pathlib.Path.is_mount", lambda path: path == out.parent)
    return out.parent


def test_a_volume_holds_the_work_and_then_the_model(home, volume):
    expected, identity = distill(home, "unbroken"), volume.stat().st_ino
    before = set(home.iterdir())
    stopped(home)
    assert set(home.iterdir()) == before and (volume / ".regraft-training").is_dir()
    assert distill(home) == expected and volume.stat().st_ino == identity and not any(volume.glob(".regraft-*"))
    with pytest.raises(regraft.UserError, match="already exists"):
        distill(home)
    assert distill(home, overwrite=True, seed=1) != expected


def test_a_kill_while_files_move_into_a_volume_is_made_good(home, volume):
    expected = distill(home, "unbroken")

    def kill():
        raise KeyboardInterrupt

    with rename("out/config.json")(kill), pytest.raises(KeyboardInterrupt):  # each time, so no handler can finish it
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
    if command.startswith("retrofit") and damage is not spoil_weights:  # a dry run reads no tensor
        status, _, err = cli(*command.split(), "--dry-run")
        assert status == 2 and message in err


@pytest.mark.parametrize("content", ['{"stage": ', json.dumps({"stage": "first"})])
def test_a_damaged_position_is_named(home, content):
    stopped(home)
    next((home / "out.training").rglob("position.json")).write_text(content)
    with pytest.raises(regraft.UserError, match=r"position\.json"):
        distill(home)


@pytest.mark.usefixtures("quick_timing")
@pytest.mark.parametrize("mixer", ["auto", "gdn"])
def test_the_smallest_budget_gives_a_hybrid_and_its_report(home, mixer):
    report = regraft.retrofit(home / "teacher", home / "out", tokens=64, mixer=mixer)
    assert report.cache_ratio < (0.9 if mixer == "gdn" else 0.6)
    assert 0 < report.trained_tokens < 1000 and (home / "out/report.html").is_file()
