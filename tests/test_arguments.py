"""What the commands have in common: their functions take the same kinds of argument, and refuse the same mistakes."""

import shlex
import sys

import pytest

import regraft


@pytest.mark.parametrize("seed", [-1, 2**32])
@pytest.mark.parametrize("command", ["retrofit", "convert", "distill", "search", "eval", "generate"])
def test_seeds_have_one_range(cli, tiny_llama, tmp_path, command, seed):
    rest = {"search": ["--method", "loo", "--out", tmp_path / "out"], "eval": []}.get(command, [tmp_path / "out"])
    status, _, err = cli(command, tiny_llama, *rest, "--seed", seed)
    assert status == 2 and "from 0 to 4294967295" in err


def test_a_lone_file_or_task_needs_no_list(tiny_llama, chats):
    found = regraft.eval(tiny_llama, data=str(chats), tasks="likelihood", tokens=64, context=64)
    assert found["likelihood"]["tokens"] > 0 and "recall" not in found


def test_a_size_may_be_written_as_its_flag_is(tiny_llama, tmp_path):
    regraft.convert(tiny_llama, tmp_path / "out", max_shard_size="50kB")
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1


def test_eval_does_not_take_a_folders_training_files_for_unseen(tiny_llama, chats, tmp_path):
    for name in ("train", "test"):
        (tmp_path / f"{name}.jsonl").write_bytes(chats.read_bytes())
    with pytest.raises(regraft.UserError, match=r"test\.jsonl"):
        regraft.eval(tiny_llama, data=tmp_path)


def test_a_surgery_cannot_ask_for_another_dtype_in_vain(tiny_llama, tmp_path):
    with pytest.raises(regraft.UserError, match="keeps the source's float32"):
        regraft.convert(tiny_llama, tmp_path / "out", {"dtype": "float16"})


def test_a_missing_extra_names_the_command_for_this_environment(cli, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    status, _, err = cli("export", tiny_llama, tmp_path / "out.gguf", "--format", "gguf")
    assert status == 2
    assert shlex.split(err.partition("Run: ")[2]) == [sys.executable, "-m", "pip", "install", "regraft[gguf]"]


def test_the_version_is_printed(cli):
    assert cli("--version")[:2] == (0, f"regraft {regraft.__version__}\n")
