import pytest
import torch

from regraft.execution.weights import load_model
from regraft.perf.goal import Goal
from regraft.selection.config import SearchConfig
from regraft.selection.problem import SearchProblem
from regraft.surgery.blueprint import open_model
from regraft.surgery.placement import per_layer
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


def test_a_speedup_converts_no_more_layers_than_it_needs(deep):
    found = problem(deep, speedup=2)
    layout = found.in_order("gdn", range(12))
    one_fewer = found.menu.with_mixer("gdn", range(layout.count("gdn") - 1))
    assert found.speedup(one_fewer) < 2 <= found.speedup(layout)


def test_the_cost_counts_the_cache_that_the_model_really_holds(deep):
    found = problem(deep, "auto", context=400, speedup=1.5)
    layout = ("attention", "window 128+4", "gdn") * 4
    hybrid = deep.apply(found.menu.surgery(layout))
    ours, theirs = (
        load_model(each, dtype=torch.float32)(torch.ones(1, 400).long()).cache.nbytes for each in (hybrid, deep)
    )
    assert found.cost.cache_ratio(hybrid.architecture) == pytest.approx(ours / theirs)


def test_an_unreachable_default_is_lowered_and_said(deep):
    found = problem(deep, batch=1, context=200)
    assert 1 < found.goal.speedup < 2 and "so the aim is" in found.notes[0]


def test_a_target_limits_the_menu(deep):
    assert problem(deep, "auto", target="transformers").mixes() == [["window 256"], ["window 128"], ["gdn"]]
    assert problem(deep, "auto", target="vllm").mixes() == [["window 256+4", "window 128+4", "gdn"]]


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
