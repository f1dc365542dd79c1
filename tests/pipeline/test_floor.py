"""With no aim, the quality floor decides how much is converted. A stated aim that loses answers is told first."""

import pytest
from transformers import AutoModelForCausalLM

import regraft
from regraft.selection.trials import next_share
from regraft.surgery.blueprint import open_model
from tests.events import counted, message, stopped_at, update
from tests.pipeline.test_retrofit import search_step, write_recipe
from tests.tiny import save_tiny_llama

HARMFUL = {"type": "distill", "tokens": 256, "length": 128, "batch_tokens": 128, "rate": 1, "train": ["mlps"]}
BRIEF = {"type": "align", "tokens": 128, "length": 128, "batch_tokens": 128}


@pytest.fixture(autouse=True)
def in_float32(monkeypatch, quick_timing):
    monkeypatch.setenv("REGRAFT_DTYPE", "float32")


@pytest.fixture(scope="module")
def half_idle(tmp_path_factory):
    """The attention of layers 1 and 3 adds next to nothing, so those two alone can be converted within the floor."""
    folder = save_tiny_llama(tmp_path_factory.mktemp("half_idle"))
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    for layer in (1, 3):
        model.model.layers[layer].self_attn.o_proj.weight *= 1e-3
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("deep"), num_hidden_layers=16, max_position_embeddings=8192)


def swap_step(**keys):
    step = search_step("swap", **keys)
    return step | {"search": step["search"] | {"align_tokens": 0}}


def run(teacher, folder, chats, *steps, **flags):
    recipe = write_recipe(folder / "recipe.yaml", *steps)
    return regraft.retrofit(teacher, folder / "out", recipe=recipe, data=[chats], **flags)


def test_the_floor_converts_what_it_can_and_drops_training_that_would_leave_it(half_idle, chats, tmp_path):
    report = run(half_idle, tmp_path, chats, swap_step(train=[HARMFUL]))
    (step,) = report.steps
    assert report.layers == ["attention", "gdn", "attention", "gdn"]
    assert step.search.chosen.over(step.search.floor) <= 1 < step.trained_score.over(step.search.floor)
    teacher, hybrid, name = open_model(half_idle), open_model(tmp_path / "out"), open_model(half_idle).names[0]
    assert step.discarded and (teacher.read(name) == hybrid.read(name)).all()


def test_steps_end_where_the_floor_does(half_idle, chats, tmp_path):
    steps = [swap_step(up_to=share, train=[BRIEF]) for share in (0.25, 0.5, 0.75, None)]
    report = run(half_idle, tmp_path, chats, *steps)
    assert [step.search.chosen.layers.count("gdn") for step in report.steps] == [1, 2]
    assert report.layers == ["attention", "gdn", "attention", "gdn"] and "steps end here" in " ".join(report.notes)


def test_where_nothing_meets_the_floor_the_least_is_converted_and_that_is_said_before_training(
    tiny_llama, chats, tmp_path
):
    step = swap_step(train=[BRIEF])
    with counted(update) as updates, stopped_at(message("No hybrid that was tried is within the quality floor")):
        run(tiny_llama, tmp_path, chats, step)
    assert updates.count == 0
    report = run(tiny_llama, tmp_path, chats, step)
    assert report.layers.count("gdn") == 1 and not report.steps[0].search.chosen.meets_goal


def test_a_stated_aim_that_measures_badly_is_told_before_training(tiny_llama, chats, tmp_path, capsys):
    with counted(update) as updates, stopped_at(message("The search measured")):
        run(tiny_llama, tmp_path, chats, search_step(train=[BRIEF]), layers=3)
    assert updates.count == 0 and "This aim leaves about" in capsys.readouterr().err.partition("Step 1")[0]


@pytest.mark.parametrize(
    "flags", [{"mixer": "gdn"}, {"mixer": "mamba"}, {"recipe": "apriel-h1"}, {"target": "transformers"}]
)
def test_with_no_aim_a_forecast_promises_no_large_gain(deep, flags):
    forecast = regraft.retrofit(deep, dry_run=True, device="h100", **flags)
    assert forecast.goal.speedup is None and forecast.goal.layers is None and forecast.cache_ratio > 0.7
    assert "lose answers" not in " ".join(forecast.notes)


@pytest.mark.parametrize(
    ("flags", "evidence"),
    [
        ({"mixer": "gdn", "cache": 0.5}, "69%"),
        ({"mixer": "gdn", "speedup": 2}, "69%"),
        ({"recurrent": 0.5}, "72% of its GSM8K"),
        ({"recipe": "apriel-h1", "layers": 8}, "50% of its GSM8K"),
        ({"recurrent": 0.3}, "89% of its GSM8K"),
        ({"recurrent": 0.125}, "92% of its GSM8K"),
        ({"recurrent": 0.1}, None),
        ({"mixer": "window", "layers": 14}, "17 times"),
        ({"max_kl": 0.05, "mixer": "gdn"}, "0.013"),
        ({"mixer": "gdn", "layers": 2}, None),
    ],
)
def test_the_dry_run_names_what_such_an_aim_has_lost(deep, flags, evidence):
    notes = " ".join(regraft.retrofit(deep, dry_run=True, device="h100", **flags).notes)
    assert evidence in notes if evidence else "likely to" not in notes


@pytest.mark.parametrize("power", [1, 2, 4])
@pytest.mark.parametrize("limit", [0.01, 0.07, 0.125, 0.3, 0.52, 0.9])
def test_trials_find_the_limit_or_end_at_the_largest_share(limit, power):
    excesses, share = {}, 0.125
    while share is not None:
        excesses[share] = (limit / share) ** power
        share = next_share(excesses, 0.03, 0.53, 1.08)
    found = min((share for share, excess in excesses.items() if excess <= 1), default=None)
    assert len(excesses) <= 8
    assert found <= max(limit, 0.03) * 1.08**2 if limit < 0.53 else (found, max(excesses)) == (None, 0.53)
