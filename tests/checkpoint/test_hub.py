"""The real client, against a stand-in for the Hub that takes the place of its network."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.utils import _http, httpx

from regraft.errors import UserError
from regraft.exporters.inspect import inspect
from regraft.surgery.blueprint import open_model
from regraft.surgery.convert import convert
from regraft.surgery.outline import outline
from tests.surgery.test_adapters import save_adapter
from tests.surgery.test_families import edit_tensors
from tests.tiny import save_tiny_llama


class Hub:
    """Serves `root/OWNER/NAME/REVISION`. `failures` holds the next answers for the requests that match a pattern."""

    def __init__(self, root):
        self.root, self.failures, self.reachable, self.ranges = root, defaultdict(list), True, True

    def publish(self, folder, name, revision="main"):
        return shutil.copytree(folder, self.root / name / revision)

    def __call__(self, request):
        if not self.reachable:
            raise httpx.ConnectError("no route")
        for pattern, statuses in self.failures.items():
            if statuses and re.search(pattern, f"{request.method} {request.url.path}"):
                return httpx.Response(statuses.pop())
        name, action, revision, file = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)/(resolve|tree)/([^/]+)/?(.*)", request.url.path
        ).groups()
        if not (self.root / name).is_dir():
            return refusal("GatedRepo" if name == "lab/gated" else "RepoNotFound")
        commits = {digest(str(folder).encode()): folder for folder in (self.root / name).iterdir()}
        commit = next((commit for commit, folder in commits.items() if revision in (commit, folder.name)), None)
        if not commit:
            return refusal("RevisionNotFound")
        if action == "tree":
            files = commits[commit].iterdir()
            return httpx.Response(
                200, json=[{"type": "file", "path": f.name, "size": f.stat().st_size, "oid": commit} for f in files]
            )
        if not (commits[commit] / file).is_file():
            return refusal("EntryNotFound")
        data = (commits[commit] / file).read_bytes()
        if self.ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("range", ""))):
            return httpx.Response(206, content=data[int(span[1]) : int(span[2]) + 1])
        return httpx.Response(200, content=data, headers={"x-repo-commit": commit, "etag": digest(data)})


def digest(data):
    return hashlib.sha1(data).hexdigest()


def refusal(code):
    return httpx.Response(404, headers={"x-error-code": code})


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path / "hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(hub)))
    yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)


@pytest.fixture(params=[10**9, 40_000], ids=["one file", "sharded"])
def published(request, hub, tiny_llama):
    convert(tiny_llama, hub.root / "lab/tiny/main", max_shard_size=request.param)


def downloaded(tmp_path):
    return list((tmp_path / "cache").rglob("*.safetensors"))


def same_weights(first, second):
    first, second = open_model(first), open_model(second)
    return all(np.array_equal(first.read(name), second.read(name)) for name in first.names)


@pytest.mark.parametrize("ranges", [True, False])
def test_weights_are_fetched_only_to_be_written(hub, published, tiny_llama, tmp_path, ranges):
    hub.ranges = ranges
    assert inspect("lab/tiny").to_json() == inspect(tiny_llama).to_json()
    convert("lab/tiny", tmp_path / "out", dry_run=True)
    assert not downloaded(tmp_path)
    convert("lab/tiny", tmp_path / "out")
    assert same_weights(tiny_llama, tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").is_file()


@pytest.mark.parametrize("change", [0, 1])
def test_a_stored_head_is_compared_without_a_download(hub, tiny_llama, tmp_path, change):
    folder = hub.publish(tiny_llama, "lab/tiny")
    edit_tensors(folder, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] + change})
    assert open_model("lab/tiny").architecture.tie_word_embeddings == (change == 0)
    assert not downloaded(tmp_path)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("lab/none", "neither a folder nor a model"),
        ("lab/gated", "hf auth login"),
        ("lab/tiny@v9", "no branch, tag or commit 'v9'"),
    ],
)
def test_a_model_that_cannot_be_had_is_explained(hub, tiny_llama, model, message):
    hub.publish(tiny_llama, "lab/tiny")
    with pytest.raises(UserError, match=message):
        open_model(model)


@pytest.mark.parametrize(
    "asked", ["config.json", "GET .*config", "tree", "GET .*safetensors", "HEAD .*safetensors", "tokenizer.json"]
)
@pytest.mark.parametrize(
    ("status", "message"), [(403, r"refused access to lab/tiny \(403\)"), (429, "answered 429"), (502, "answered 502")]
)
def test_a_lasting_failure_is_named(hub, tiny_llama, tmp_path, asked, status, message):
    hub.publish(tiny_llama, "lab/tiny")
    hub.failures[asked] = [status] * 99
    with pytest.raises(UserError, match=message):
        convert("lab/tiny", tmp_path / "out")


@pytest.mark.parametrize("asked", ["HEAD .*config", "GET .*config", "tree", "GET .*safetensors", "HEAD .*safetensors"])
def test_a_busy_hub_is_asked_again(hub, published, tiny_llama, tmp_path, asked):
    hub.failures[asked] = [429, 503, 500]
    convert("lab/tiny", tmp_path / "out")
    assert not hub.failures[asked]
    assert same_weights(tiny_llama, tmp_path / "out")


def test_a_revision_is_pinned(hub, tiny_llama, tmp_path):
    hub.publish(save_tiny_llama(tmp_path / "newer", seed=1), "lab/tiny")
    commit = digest(str(hub.publish(tiny_llama, "lab/tiny", "v1")).encode())
    assert same_weights("lab/tiny@v1", tiny_llama)
    assert same_weights("lab/tiny", tmp_path / "newer")
    main, tag, pinned = (open_model(f"lab/tiny{revision}").fingerprint() for revision in ("", "@v1", f"@{commit}"))
    assert main != tag == pinned


def test_only_a_model_that_was_fetched_opens_offline(hub, published, tmp_path):
    open_model("lab/tiny")
    hub.reachable = False
    with pytest.raises(UserError, match="your connection"):
        open_model("lab/tiny")
    hub.reachable = True
    convert("lab/tiny", tmp_path / "out")
    hub.reachable = False
    convert("lab/tiny", tmp_path / "again")
    assert same_weights(tmp_path / "out", tmp_path / "again")
    assert open_model("lab/tiny").location.file("report.json") is None


@pytest.mark.parametrize("with_merged_weights", [False, True])
def test_an_adapter_finds_the_revision_of_its_base(hub, tiny_llama, tmp_path, with_merged_weights):
    save_adapter(tiny_llama, tmp_path / "adapter")
    hub.publish(tiny_llama, "lab/tiny", "v1")
    folder = hub.publish(tmp_path / "adapter", "lab/adapter")
    config = json.loads((folder / "adapter_config.json").read_text())
    config |= {"base_model_name_or_path": "lab/tiny", "revision": "v1"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    if with_merged_weights:
        open_model(tmp_path / "adapter").write_into(folder)
    convert("lab/adapter", tmp_path / "out")
    assert same_weights(tmp_path / "adapter", tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").is_file()


def test_an_outline_checks_headers_and_offline_takes_the_cached_config(hub, tiny_llama, tmp_path):
    published = hub.publish(tiny_llama, "lab/tiny")
    expected = outline("lab/tiny").architecture
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    hub.reachable = False
    assert outline("lab/tiny").architecture == expected
    hub.reachable = True
    edit_tensors(
        published, lambda tensors: {name: each for name, each in tensors.items() if name != "model.norm.weight"}
    )
    with pytest.raises(UserError, match="lacks tensor"):
        outline("lab/tiny")


def test_a_fresh_process_opens_a_cached_model_without_torch(hub, published, tmp_path):
    convert("lab/tiny", tmp_path / "out")
    script = "import regraft, sys; regraft.inspect('lab/tiny'); print({'torch', 'transformers'} & set(sys.modules))"
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache")}
    assert subprocess.check_output([sys.executable, "-c", script], env=offline, text=True) == "set()\n"
