"""Against a stand-in for huggingface_hub's three calls, which serves one folder and records what is fetched."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import errors

from regraft.checkpoint.side_files import copy_side_files
from regraft.errors import UserError
from regraft.exporters.inspect import inspect
from regraft.surgery.blueprint import open_model
from regraft.surgery.convert import convert


def failure(kind):
    return kind.__new__(kind)  # the constructors want an HTTP response


@pytest.fixture(params=[10**9, 40_000], ids=["one file", "sharded"])
def snapshot(request, tiny_llama, tmp_path, monkeypatch):
    remote, snapshot = tmp_path / "remote", tmp_path / "snapshot"
    convert(tiny_llama, remote, max_shard_size=request.param)
    snapshot.mkdir()

    def served(model, name):
        if model != "lab/tiny":
            raise failure(errors.GatedRepoError if model == "lab/gated" else errors.RepositoryNotFoundError)
        if not (remote / name).exists():
            raise failure(errors.RemoteEntryNotFoundError)
        return remote / name

    def header(model, name, revision):
        data = served(model, name).read_bytes()
        tensors = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        return SimpleNamespace(
            tensors={name: SimpleNamespace(**fields) for name, fields in tensors.items() if "shape" in fields}
        )

    def download(model, name, revision=None):
        return shutil.copy(served(model, name), snapshot)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", header)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: copy_side_files(remote, snapshot))
    return snapshot


def test_weights_are_fetched_only_to_be_written(snapshot, tiny_llama, tmp_path):
    assert inspect("lab/tiny").to_json() == inspect(tiny_llama).to_json()
    convert("lab/tiny", tmp_path / "out", dry_run=True)
    assert not list(snapshot.glob("*.safetensors"))
    convert("lab/tiny", tmp_path / "out")
    source, result = open_model(tiny_llama), open_model(tmp_path / "out")
    assert all(np.array_equal(source.read(name), result.read(name)) for name in source.names)
    assert (tmp_path / "out/tokenizer.json").is_file()


def test_a_model_that_cannot_be_had_is_explained(snapshot):
    for model, message in {"lab/none": "neither a folder nor a model", "lab/gated": "hf auth login"}.items():
        with pytest.raises(UserError, match=message):
            open_model(model)


def test_only_a_model_that_was_fetched_opens_offline(snapshot, tmp_path, monkeypatch):
    def offline(*_, **__):
        raise huggingface_hub.utils.httpx.ConnectError("no route")

    with monkeypatch.context() as patch:
        patch.setattr(huggingface_hub, "parse_safetensors_file_metadata", offline)
        with pytest.raises(UserError, match="your connection"):
            open_model("lab/tiny")
    names = convert("lab/tiny", tmp_path / "out").names
    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", offline)
    assert open_model("lab/tiny").names == names
