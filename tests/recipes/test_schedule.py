import pytest
import yaml

import regraft
from regraft import UserError
from regraft.perf.goal import Goal
from regraft.recipes.recipe import SHIPPED, load_recipe
from regraft.recipes.schedule import retrofit_schedule
from regraft.surgery.blueprint import open_model


@pytest.fixture(scope="module")
def fifty(tiny_llama):
    return open_model(tiny_llama).apply({"decoder": {"num_blocks": 50}})


def counts(schedule):
    added = [each.problem.goal.layers for each in schedule.steps if each.problem]
    return [sum(added[: end + 1]) for end in range(len(added))]


@pytest.mark.parametrize(("layers", "expected"), [(40, [25, 27, 30, 34, 37, 40]), (31, [25, 27, 30, 31]), (9, [9])])
def test_apriel_h1_takes_the_published_steps_as_far_as_asked(fifty, layers, expected):
    assert counts(retrofit_schedule(fifty, Goal(layers=layers), None, "apriel-h1", None)) == expected


@pytest.mark.parametrize(
    ("recipe", "rows"),
    [("auto", 32), ("recurrent", 32), ("supernet", 32), ("apriel-h1-published", 32), ("apriel-h1", 30)],
)
def test_a_large_budget_is_spent_in_larger_steps(fifty, recipe, rows):
    schedule = retrofit_schedule(fifty, Goal(layers=40), None, recipe, 10**9)
    stages = [stage for each in schedule.steps for stage in each.step.train]
    spent = sum(stage.tokens for stage in stages) + schedule.search_tokens
    assert spent == pytest.approx(10**9, rel=1e-6) and min(stage.rows for stage in stages) >= rows


@pytest.mark.parametrize("recipe", SHIPPED)
def test_no_shipped_recipe_fixes_the_learning_rate_of_a_matrix(recipe):
    """Granite's weights are a tenth the size of SmolLM2's."""
    stages = [stage for step in load_recipe(recipe).steps for stage in step.train]
    assert stages and all(stage.relative_rate for stage in stages if getattr(stage, "mixer_rate", None))


def test_out_may_lie_in_a_folder_named_like_the_recipe(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "supernet").mkdir()
    assert regraft.retrofit(tiny_llama, "supernet/first", recipe="supernet", dry_run=True).recipe == "supernet"


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"search": {"method": "auto", "mixers": [{"window_size": "1k"}]}}, r"line \d+: .*window_size"),
        ({"search": {"method": "loo"}, "train": [{"type": "align", "layers": [9]}]}, "layer 9"),
        ({"search": {"method": "loo"}, "train": [{"type": "align", "data": ["absent.txt"]}]}, "absent.txt"),
    ],
)
def test_a_recipes_mistakes_are_told_before_it_starts(tiny_llama, tmp_path, step, message):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump({"steps": [step]}))
    with pytest.raises(UserError, match=message):
        regraft.retrofit(tiny_llama, tmp_path / "out", recipe=tmp_path / "recipe.yaml", layers=2)


@pytest.mark.parametrize(
    ("given", "tokens", "share"), [({}, 32768, 0.4), ({"tokens": 99}, 99, 0.4), ({"share": 0}, 32768, 0)]
)
def test_a_recipe_has_its_own_defaults_for_generated_data(tiny_llama, tmp_path, given, tokens, share):
    (tmp_path / "recipe.yaml").write_text(str({"steps": [{"search": {"method": "loo"}}], "generated": given}))
    generated = retrofit_schedule(open_model(tiny_llama), Goal(), None, tmp_path / "recipe.yaml", None).recipe.generated
    assert (generated.tokens, generated.share) == (tokens, share)


@pytest.mark.parametrize(
    ("goal", "mixer", "recipe", "method"),
    [
        ({}, None, "auto", "heads"),
        ({"cache": 0.5}, None, "auto", "heads"),
        ({"target": "vllm"}, None, "auto", "heads"),
        ({"layers": 2}, None, "auto", "auto"),
        ({"layers": 2, "target": "gguf"}, None, "auto", "auto"),
        ({"cache": 0.5}, "window", "auto", "auto"),
        ({"cache": 0.5}, "gdn", "recurrent", "heads"),
        ({}, "gdn", "recurrent", "heads"),
        ({"speedup": 1.5}, "gdn", "recurrent", "swap"),
        ({"cache": 0.5, "target": "transformers"}, "gdn", "recurrent", "swap"),
    ],
)
def test_the_flags_choose_the_recipe_and_its_method(tiny_llama, goal, mixer, recipe, method):
    schedule = retrofit_schedule(open_model(tiny_llama), Goal(**goal), mixer, None, None)
    assert (schedule.name, schedule.problem.config.method) == (recipe, method)
    assert schedule.problem.whole_layers == (method != "heads")


@pytest.mark.parametrize(
    ("goal", "tokens", "trains"),
    [({}, None, False), ({}, 18_432, False), ({}, 50_000, True), ({"layers": 2}, None, True)],
)
def test_a_compressed_cache_is_trained_only_on_a_large_budget(tiny_llama, goal, tokens, trains):
    schedule = retrofit_schedule(open_model(tiny_llama), Goal(**goal), None, None, tokens)
    assert bool(schedule.recipe.stage_tokens) == bool(schedule.generated_tokens) == trains
