import json
import random

import numpy as np
import pytest
import torch

from regraft.execution.weights import load_model
from regraft.perf.goal import Goal
from regraft.selection.config import WINDOWS, SearchConfig
from regraft.selection.problem import SearchProblem
from regraft.selection.solver import DamageTable
from regraft.surgery.blueprint import open_model
from regraft.surgery.placement import per_layer
from tests.families import save_tiny_family
from tests.tiny import save_tiny_llama


@pytest.fixture
def deep(tiny_llama):
    return open_model(tiny_llama).apply({"decoder": {"num_blocks": 12}})


def problem(model, method="loo", **goal):
    return SearchProblem(model, model, Goal(**goal), SearchConfig(method=method))


def full(layout):
    return [layer for layer, name in enumerate(layout) if name == "attention"]


@pytest.mark.parametrize(
    ("layers", "kept"), [(6, [1, 3, 5, 7, 9, 11]), (9, [3, 7, 11]), (7, [1, 3, 6, 8, 11]), (12, [])]
)
def test_uniform_spaces_full_attention_evenly(deep, layers, kept):
    assert full(problem(deep, layers=layers).evenly("gdn")) == kept


def ranking(found):
    """A table in which each layer does more damage than the one before, under every mixer."""
    damage = np.outer(range(1, 13), [0] + [1] * len(found.menu.names))
    return DamageTable("", "", damage.astype(float))


def test_a_speedup_converts_no_more_layers_than_it_needs(deep):
    found = problem(deep, speedup=2)
    (layout,) = found.solutions(ranking(found))
    count = layout.count("gdn")
    assert layout == found.menu.with_mixer("gdn", range(count))
    assert found.speedup(found.menu.with_mixer("gdn", range(count - 1))) < 2 <= found.speedup(layout)


def test_the_cost_counts_the_cache_that_the_model_really_holds(deep):
    found = problem(deep, "auto", context=400, speedup=1.5)
    layout = ("attention", "window 128+4", "gdn") * 4
    hybrid = deep.apply(found.menu.surgery(layout))
    ours, theirs = (
        load_model(each, dtype=torch.float32)(torch.ones(1, 400).long()).cache.nbytes for each in (hybrid, deep)
    )
    assert found.cost.cache_ratio(hybrid.architecture) == pytest.approx(ours / theirs)


def test_trials_never_offer_the_model_as_it_is(deep):
    found = problem(deep)
    (largest,), (smallest,) = (
        found.keeping(share).solutions(ranking(found)) for share in (found.largest_share, found.smallest_share)
    )
    assert (largest.count("gdn"), smallest.count("gdn")) == (1, 12)


def test_a_stock_target_gets_one_kind_and_size_of_mixer(deep):
    found = problem(deep, "auto", target="transformers", cache=0.8)
    mixers = sorted(sorted(set(layout) - {"attention"}) for layout in found.solutions(ranking(found)))
    assert mixers == [["gdn"], ["window 128+logit"], ["window 256+logit"]]


@pytest.mark.parametrize(
    ("family", "goal", "names"),
    [
        (None, {"layers": 1}, ["window 256+4"]),
        (None, {"target": "gguf"}, ["window 512+logit", "window 256+logit", "window 1024+logit"]),
        (None, {"target": "transformers", "layers": 1}, ["window 512+logit"]),
        ("qwen3", {"target": "transformers"}, [*(f"window {size}" for size in (256, 128, 512, 1024)), "gdn"]),
        ("qwen3", {"target": "gguf"}, ["gdn"]),
    ],
)
def test_the_default_menu_follows_the_goal_by_whole_layers(tmp_path, monkeypatch, family, goal, names):
    monkeypatch.setattr("regraft.exporters.runtimes.read_vocabulary", lambda *_: None)
    folder = save_tiny_family(tmp_path, family or "llama")
    teacher = open_model(folder).apply({"embeddings": {"max_position_embeddings": 2048}})
    found = problem(teacher, "heads", **goal)
    assert found.menu.names == names and len(found.menu.present) == len(teacher.architecture.mixers)
    assert found.trained_tokens >= 8192 * len(found.menu.fitted_names) and not found.scorer_tokens


def test_a_layout_is_recovered_from_its_surgery(deep):
    config = SearchConfig(method="heads", mixers=WINDOWS)
    menu = SearchProblem(deep, deep, Goal(cache=0.9), config).menu
    for seed in range(4):
        layout = tuple(random.Random(seed).choices(["attention", *menu.names[:3]], k=len(menu.present)))
        assert menu.layout_of(json.loads(json.dumps(menu.surgery(layout)))) == layout


@pytest.mark.parametrize(
    ("windows", "context", "convertible", "offered"),
    [
        ([32768] * 4, 8000, [0, 1, 2, 3], 6),  # Ministral
        ([None, 4096, 4096, 4096], 8000, [0, 1, 2, 3], 6),
        ([512, 512, 512, None], 8000, [3], 6),  # Gemma 3
        ([512, 512, 512, None], 400, [0, 1, 2, 3], 3),
        ([300, 1024, 300, 1024], 8000, [1, 3], 4),
    ],
)
def test_a_teacher_s_long_windows_count_as_full_attention(tmp_path, windows, context, convertible, offered):
    teacher = open_model(save_tiny_llama(tmp_path, max_position_embeddings=65536))
    teacher = teacher.apply(per_layer([size and {"window_size": size} for size in windows]))
    menu = problem(teacher, "auto", context=context).menu
    assert (menu.open, len(menu.names)) == (convertible, offered)
    assert problem(teacher, layers=1, context=context).evenly("gdn").count("gdn") == 1


def test_layouts_that_the_target_refuses_come_last(tmp_path, monkeypatch):
    monkeypatch.setattr("regraft.exporters.runtimes.read_vocabulary", lambda *_: None)
    teacher = open_model(save_tiny_family(tmp_path, "qwen3")).apply({"decoder": {"num_blocks": 12}})
    found = problem(teacher, "auto", target="gguf", layers=2)
    assert [set(layout) - {"attention"} for layout in found.solutions(ranking(found))] == [{"gdn"}, {"window 256"}]
    assert found.keeping(0.001).solutions(ranking(found))
