"""The search for a compressed cache's counts and bits, on a model in which one head alone looks far back."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import regraft
from regraft.data.sources import as_sources
from regraft.errors import UserError
from regraft.execution.journal import Journal
from regraft.execution.weights import Loader, load_model
from regraft.kernels import streams
from regraft.kernels.attention import Softmax
from regraft.kernels.streams import Transforms
from regraft.mixers.span import Span
from regraft.perf.goal import Goal
from regraft.plan.cache_layout import CacheLayout, HeadLayout, mean_squared_error
from regraft.selection import problem as problems
from regraft.selection.config import SearchConfig
from regraft.selection.context import SearchContext
from regraft.selection.methods.cache_damage import squared_effects
from regraft.selection.methods.cache_estimates import sampled
from regraft.selection.problem import SearchProblem
from regraft.selection.result import Score
from regraft.selection.solver import allocate
from regraft.surgery.blueprint import open_model
from regraft.surgery.placement import per_layer
from tests.families import save_tiny_family

ROWS = {"texts": 0, "probes": 0, "long_probes": 2}
SMALL = {"sample": ROWS, "check": ROWS, "scorer_tokens": 1024}


pytestmark = pytest.mark.usefixtures("untimed")


def search(model, out, **flags):
    return regraft.search(model, out, method="heads", config=SMALL, **flags)


def caches(model, result):
    return [spec.cache for spec in open_model(model).apply(result.surgery).architecture.mixers]


def attended_along(gradient, q, k, v, scores, layout, transforms, **softmax):
    """g · output for each of the last queries and each KV head, through the real operation."""
    output = streams.attend(q[None], k[None], v[None], scores[None], layout, transforms, None, **softmax)[0]
    return (output[:, -gradient.shape[1] :] * gradient).sum(-1).unflatten(0, (len(k), -1)).sum(1).T


def random_heads(length, queries):
    generator = torch.Generator().manual_seed(0)
    shapes = (4, length, 32), (2, length, 32), (2, length, 32), (2, length), (4, queries, 32)
    identity = torch.eye(32).repeat(2, 1, 1)
    return *(torch.randn(shape, generator=generator) for shape in shapes), Transforms(
        *[identity] * 4, torch.zeros(2, 32)
    )


def everyone(queries):
    return torch.ones(queries, 2, dtype=torch.bool)


def layout_with(kept, key_bits=8, value_bits=8, last=None):
    return CacheLayout(32, (HeadLayout(kept, key_bits, value_bits),) * 2, block=8, sinks=2, lifetimes=(16, 40, last))


@pytest.mark.parametrize(
    ("kept", "last"), [((0, 0, 0), None), ((8, 3, 0), None), ((5, 5, 1), None), ((6, 4, 2), None), ((6, 6, 6), 48)]
)
def test_the_effect_of_dropping_tokens_is_that_of_the_real_cache(kept, last):
    q, k, v, scores, gradient, transforms = random_heads(101, 30)
    layouts = layout_with((8, 8, 8)), layout_with(kept, last=last)
    whole, thinned = (attended_along(gradient, q, k, v, scores, layout, transforms) for layout in layouts)
    estimate = squared_effects(q[:, -30:], k, v, gradient, scores, transforms, layouts[1], [kept], everyone(30))[..., 0]
    torch.testing.assert_close(estimate.sqrt(), (thinned - whole).abs(), atol=0.06, rtol=0.02)
    assert estimate.mean() > 1


def test_that_effect_holds_under_a_soft_cap_and_sink_logits():
    q, k, v, scores, gradient, transforms = random_heads(101, 30)
    layouts, sinks = (layout_with((8, 8, 8)), layout_with((5, 2, 1))), torch.tensor([4.0, 0.0, 5.0, 3.0])
    inputs = gradient, 3 * q, k, v, scores
    whole, thinned = (attended_along(*inputs, each, transforms, softcap=2.0, sink_logits=sinks) for each in layouts)
    fitted = scores, transforms, layouts[1], [(5, 2, 1)], everyone(30)
    estimate = squared_effects(3 * q[:, -30:], k, v, gradient, *fitted, softmax=Softmax(2.0, sinks))[..., 0]
    torch.testing.assert_close(estimate.sqrt(), (thinned - whole).abs(), atol=0.06, rtol=0.02)
    assert estimate.mean() > 0.3


@pytest.mark.parametrize(("column", "bits"), [(-2, (4, 8)), (-1, (8, 3))])
def test_the_effect_of_rounding_is_that_of_the_real_cache_on_average(column, bits):
    q, k, v, scores, gradient, transforms = random_heads(400, 300)
    fine, coarse = (
        attended_along(gradient, q, k, v, scores, layout_with((8, 8, 8), *each), transforms) for each in ((8, 8), bits)
    )
    unit = squared_effects(
        q[:, -300:], k, v, gradient, scores, transforms, layout_with((8, 8, 8)), [(8, 8, 8)], everyone(300)
    )
    # A key's error is orthogonal to it, so the estimate is somewhat high for the keys that a query matches best.
    estimate = unit[..., column].mean() * mean_squared_error(min(bits))
    assert float(estimate) == pytest.approx(float((coarse - fine).square().mean()), rel=0.35)


def test_a_sample_of_queries_stands_for_their_sum_and_always_has_the_largest():
    generator = torch.Generator().manual_seed(0)
    sizes = torch.randn(600, 200, generator=generator).mul(2).exp()
    effects, weights = sizes * torch.rand(600, 200, generator=generator), sampled(sizes, 100)
    assert float((effects * weights).sum() / effects.sum()) == pytest.approx(1, abs=0.01)
    assert ((weights > 0).sum(0) - 100).abs().max() <= 2 and (weights.gather(0, sizes.argmax(0)[None]) == 1).all()
    assert not sampled(torch.zeros(5, 2), 3).any() and sampled(torch.zeros(0, 2), 3).shape == (0, 2)


@pytest.mark.parametrize("seed", range(5))
def test_options_that_are_dearer_and_worse_never_change_the_choice(seed):
    generator = np.random.default_rng(seed)
    prices, damage = generator.integers(1, 50, (6, 8)).astype(float), generator.random((6, 8))
    padded = np.hstack([prices, prices + 1]), np.hstack([damage, damage + 0.1])
    assert allocate(*padded, budget=120) == allocate(prices, damage, budget=120)


def test_a_head_that_recalls_keeps_tokens_for_ever_and_an_idle_one_keeps_none(recaller, tmp_path):
    result = search(recaller, tmp_path / "found", cache=0.22)
    recalling, idle = caches(recaller, result)[1].heads
    assert recalling.kept[2] > 0 and idle.kept == (0, 0, 0) and 0.2 < result.chosen.cache_ratio <= 0.22
    assert result.effort.generated_tokens == 0 and result.floor is None and "these caches, fitted" in result.notes[0]


def test_a_stated_speed_up_is_followed(recaller, tmp_path):
    result = search(recaller, tmp_path / "found", speedup=4, batch=64)
    assert 4 <= result.chosen.predicted_speedup < 4.3


def test_with_no_aim_the_cache_is_about_the_smallest_within_the_floor(recaller, tmp_path, monkeypatch):
    middling = search(recaller, tmp_path / "middling", cache=0.2).chosen
    floor = Score(kl=middling.kl, recall_kl=max(middling.recall_kl, 1e-9) * 100)
    monkeypatch.setattr(problems, "QUALITY_FLOOR", floor)
    result = search(recaller, tmp_path / "found")
    assert result.floor == floor and result.chosen.over(floor) <= 1
    assert result.chosen.cache_ratio == pytest.approx(middling.cache_ratio, rel=0.1)


def test_a_floor_that_nothing_meets_gives_the_best_cache_and_a_note(recaller, tmp_path, monkeypatch):
    monkeypatch.setattr(problems, "QUALITY_FLOOR", Score(kl=1e-30, recall_kl=1e-30))
    result = search(recaller, tmp_path / "found")
    assert result.chosen.damage == min(each.damage for each in result.candidates)
    assert any("comes nearest" in note for note in result.notes)


def test_the_search_changes_no_weight_of_the_teacher(recaller, tmp_path):
    teacher, config = open_model(recaller), SearchConfig(method="heads", **SMALL)
    problem = SearchProblem(teacher, teacher, Goal(cache=0.5), config)
    context = SearchContext(
        Loader(teacher), problem, AutoTokenizer.from_pretrained(recaller), (), (), 0, Journal(tmp_path)
    )
    layout = problem.menu.with_mixer(problem.menu.names[-1], problem.menu.open)
    student = context.student(layout)
    assert all(student.plan[name] is teacher.plan[name] for name in teacher.plan) and not student.unfitted_caches
    assert problem.menu.layout_of(problem.menu.surgery(layout)) == layout


def test_a_teachers_own_windows_bound_the_lifetimes(recaller):
    teacher = open_model(recaller).apply(per_layer([{"window_size": 128}] * 4))
    menu = SearchProblem(teacher, teacher, Goal(cache=0.9), SearchConfig(method="heads")).menu
    hybrid = teacher.apply(menu.surgery(menu.with_mixer(menu.names[-1], menu.open)))
    ids = torch.randint(3, 259, (2, 400), generator=torch.Generator().manual_seed(0))
    ids[1, 256:] = ids[0, 256:]
    mixer, hidden = load_model(hybrid).blocks[0].mixer, load_model(hybrid).model.embed(ids)
    with torch.no_grad():
        last = mixer(hidden, Span.plain(2, 400))[:, 256 + 127 :]
    torch.testing.assert_close(last[0], last[1])


def test_heads_whose_norms_span_the_layer_still_choose_apart(tmp_path):
    model = save_tiny_family(tmp_path / "olmo", "olmo2")
    result = search(model, tmp_path / "found", cache=0.35)
    assert result.chosen.meets_goal and any(len(set(cache.heads)) > 1 for cache in caches(model, result))


def test_the_users_own_texts_displace_no_other_kind(recaller, chats, tmp_path):
    teacher, tokenizer = open_model(recaller), AutoTokenizer.from_pretrained(recaller)
    problem = SearchProblem(teacher, teacher, Goal(cache=0.5), SearchConfig(method="heads"))
    rows = [
        SearchContext(Loader(teacher), problem, tokenizer, data, data, 0, Journal(tmp_path)).scoring_rows
        for data in ((), as_sources([chats]))
    ]
    assert [len(each) for each in rows] == [4, 5]


def test_a_model_that_has_its_caches_already_is_refused(recaller):
    teacher, config = open_model(recaller), SearchConfig(method="heads")
    menu = SearchProblem(teacher, teacher, Goal(cache=0.5), config).menu
    hybrid = teacher.apply(menu.surgery(menu.with_mixer(menu.names[-1], menu.open)))
    with pytest.raises(UserError, match="no layer of full attention"):
        SearchProblem(hybrid, hybrid, Goal(cache=0.5), config)


def test_a_recipe_may_state_the_block_and_the_lifetimes(recaller):
    teacher, stated = open_model(recaller), {"block": 16, "lifetimes": [32, 64, 256]}
    config = SearchConfig(method="heads", mixers=[{"cache": stated}])
    menu = SearchProblem(teacher, teacher, Goal(cache=0.5), config).menu
    specs = menu.architecture(menu.with_mixer(menu.names[0], menu.open)).mixers
    assert {(spec.cache.block, spec.cache.lifetimes) for spec in specs} == {(16, (32, 64, 256))}


@pytest.mark.parametrize(
    ("flags", "config", "message"),
    [
        ({}, {"mixers": [{"cache": {}, "window_size": 8}]}, "stands alone"),
        ({}, {"mixers": [{"cache": {}}, {"window_size": 8}]}, "only one recurrent mixer"),
        ({}, {"mixers": [{"cache": {}}, {"type": "gdn"}]}, "Give its share as --recurrent"),
        ({}, {"mixers": [{"cache": {"heads": []}}]}, "heads"),
        ({}, {"mixers": [{"cache": {"block": 16, "lifetimes": [20, 64, None]}}]}, "multiples of block"),
        ({}, {"mixers": [{"cache": {}}], "whole_layers": True}, "without whole_layers"),
        ({"layers": 2}, {"mixers": [{"cache": {"block": 16}}]}, "cannot follow --layers"),
        ({"target": "gguf"}, {"mixers": [{"cache": {"block": 16}}]}, "cannot (run cache|hold)"),
    ],
)
def test_a_cache_that_cannot_be_searched_is_refused(recaller, tmp_path, flags, config, message):
    with pytest.raises(UserError, match=message):
        regraft.search(recaller, tmp_path / "found", method="heads", config=config, **flags)


@pytest.mark.parametrize("context", [512, 8000, 128_000])
def test_no_option_takes_more_than_the_teachers_cache_from_512_tokens_on(recaller, context):
    wide = open_model(recaller).apply({"embeddings": {"max_position_embeddings": 128_000}})
    wide = wide.apply(per_layer([{"head_size": 64, "init": "random"}] * 4))
    menu = SearchProblem(wide, wide, Goal(cache=0.5, context=context), SearchConfig(method="heads")).menu
    largest = menu.architecture(menu.with_mixer(menu.names[-1], menu.open))
    assert all(largest.cache_bytes(n, 2) < wide.architecture.cache_bytes(n, 2) for n in (512, 513, 640, 4096, 128_000))
