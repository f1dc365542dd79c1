"""A search's journal: what is worth copying, what damage is refused, and what an earlier release's entries serve."""

import json
import shutil
import struct
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from regraft.data.sources import as_sources
from regraft.errors import UserError
from regraft.execution.journal import Journal
from regraft.execution.weights import Loader
from regraft.perf.goal import Goal
from regraft.selection.config import SearchConfig
from regraft.selection.context import SearchContext
from regraft.selection.problem import SearchProblem
from regraft.selection.saved import check_saved_search
from regraft.selection.search import Search
from regraft.surgery.blueprint import open_model
from regraft.training.scorers import unfitted_scorers

ROWS = {"length": 256, "texts": 0, "probes": 1}
KEEPING = {"window_size": 16, "kept_tokens": 48}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.fixture(scope="module")
def new_search(tiny_llama, chats):
    def new(folder, method="heads", mixers=(KEEPING, {"type": "gdn"})):
        teacher, tokenizer = open_model(tiny_llama), AutoTokenizer.from_pretrained(tiny_llama)
        config = SearchConfig(method=method, mixers=mixers, sample=ROWS, check=ROWS, fit_tokens=256)
        config = config.scaled(0.05) if method == "heads" else config
        problem = SearchProblem(teacher, teacher, Goal(cache=0.4, context=256, weight_cost=1), config)
        context = SearchContext(Loader(teacher), problem, tokenizer, as_sources([chats]), (), 0, Journal(folder))
        return Search(problem, context)

    return new


@pytest.fixture(scope="module")
def finished(new_search, tmp_path_factory):
    folder = tmp_path_factory.mktemp("journal")
    search = new_search(folder)
    return folder, search.problem, search.run()


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "search")


def job(folder, kind):
    """The file of a job whose result is a score for `dict`, a table for `list`, and slopes for `float`."""
    for path in folder.glob("?" * 32 + ".json"):
        result = json.loads(path.read_text())[0]
        if isinstance(result[0] if isinstance(result, list) else result, kind):
            return path
    raise AssertionError(f"no job has a {kind}")


def test_a_finished_search_is_replayed_without_a_model(new_search, finished, folder, monkeypatch):
    monkeypatch.setattr(Loader, "model", Mock(side_effect=AssertionError))
    search = new_search(folder)
    assert search.run() == finished[2]
    assert not search.accepts(finished[2].chosen, finished[2], only_if_better=True)
    student = search.student(finished[2], fitted=True)
    assert [spec.label for spec in student.architecture.mixers] == finished[2].chosen.layers
    assert not unfitted_scorers(student)


def test_the_files_worth_copying_are_known_ones_and_serve_another_search(new_search, finished, folder, tmp_path):
    strays = ["notes.json", "chosen.json", "scorers/state.pkl", "checkpoint-1/position.json"]
    for name in strays:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("not JSON")
    files = check_saved_search(folder, finished[1])
    assert {"scorers", "outputs-1"} == {path.parts[0] for path in files if len(path.parts) > 1}
    assert not {*strays, "effort.json", "fit-1.json"} & set(map(str, files))
    for path in files:
        assert str(tmp_path.parent).encode() not in (folder / path).read_bytes()
        (tmp_path / "copy" / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / path, tmp_path / "copy" / path)
    result = new_search(tmp_path / "copy").run()
    assert result.candidates == finished[2].candidates and not result.effort.scored_tokens


def in_result(change):
    return lambda entry: [change(entry[0]), *entry[1:]]


@pytest.mark.parametrize(
    ("entry", "change"),
    [
        (dict, lambda _: {}),
        (dict, in_result(lambda _: {})),
        (dict, in_result(lambda score: score | {"kl": float("nan")})),
        (dict, in_result(lambda score: score | {"kl": -1.0})),
        (dict, lambda entry: entry[:2]),
        (list, in_result(lambda table: table[:1])),
        (list, in_result(lambda table: [part[1:] for part in table])),
        (list, in_result(lambda table: [[row * 2 for row in part] for part in table])),
        (list, in_result(lambda table: [table[0], table[1][1:]])),
        (list, in_result(lambda table: [[[float("nan")] for _ in part] for part in table])),
        (float, in_result(lambda slopes: slopes[1:])),
        (float, in_result(lambda slopes: [float("nan")] * len(slopes))),
        ("margin-weight.json", lambda entry: entry | {"steps": []}),
        ("margin-weight.json", lambda entry: entry | {"steps": [9]}),
        ("scorer-tokens.json", lambda _: None),
        ("scorers.json", lambda _: "../../model.safetensors"),
    ],
)
def test_a_damaged_entry_is_named(new_search, finished, folder, entry, change):
    path = folder / entry if isinstance(entry, str) else job(folder, entry)
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    with pytest.raises(UserError, match=path.name):
        check_saved_search(folder, finished[1])
    with pytest.raises(UserError, match=path.name):
        new_search(folder)


@pytest.mark.parametrize("pattern", ["scorers/*", "outputs-1/head-outputs/*", "scorers.json"])
@pytest.mark.parametrize(
    "change",
    [
        lambda _: b"",
        lambda _: POINTER,
        lambda content: content[:-9],
        lambda content: content[:-9] + bytes(9),
        lambda content: content[:-4] + struct.pack("<f", float("nan")),
    ],
)
def test_a_damaged_file_is_named(folder, pattern, change):
    (path,) = folder.glob(pattern)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=path.name):
        check_saved_search(folder)


@pytest.mark.parametrize("change", [lambda tensors: tensors.popitem(), lambda tensors: tensors.update(a=torch.ones(1))])
def test_scorers_of_another_shape_are_refused(finished, folder, change):
    (path,) = folder.glob("scorers/*")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)
    with pytest.raises(UserError, match=path.name):
        check_saved_search(folder, finished[1])


def test_a_damaged_effort_is_named(new_search, folder):
    (folder / "effort.json").write_text("[1]")
    with pytest.raises(UserError, match=r"effort\.json"):
        new_search(folder)


@pytest.mark.parametrize(("stored", "is_used"), [(4, True), (3, False)])
def test_an_earlier_releases_sweep_on_other_rows_is_used_only_whole(new_search, tmp_path, stored, is_used):
    search, journal = new_search(tmp_path, "window", [{"window_size": 16}]), Journal(tmp_path)
    for layer in range(stored):
        layout = search.menu.with_mixer("window 16", [layer])
        journal.write(f"score {layout}", [{"kl": 1000.0 + layer, "recall_kl": 0.0}, 0, 0])
    journal.write(f"measure {search.problem.baseline()}", [{"kl": 1000.0, "recall_kl": 0.0}, 0, 0])
    result = search.run()
    assert [score >= 1000 for score in result.layer_scores] == [is_used] * 4
    assert all(candidate.kl < 1000 for candidate in result.candidates)
