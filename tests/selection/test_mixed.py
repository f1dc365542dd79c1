"""--recurrent: a share of the KV heads is recurrent, and the same search gives the others a compressed cache."""

import pytest

import regraft
from regraft.errors import UserError
from regraft.surgery.blueprint import open_model
from regraft.surgery.heads import by_kv_head, groups_of
from regraft.surgery.parts import mixer_name

ROWS = {"length": 256, "texts": 1, "probes": 0, "long_probes": 1}
SMALL = {"sample": ROWS, "check": ROWS, "scorer_tokens": 1024, "fit_tokens": 512}


pytestmark = pytest.mark.usefixtures("untimed")


def heads_of(architecture):
    """Each of the two KV heads' mixers, by layer."""
    return [(by_kv_head(mixer) * 2)[:2] for mixer in architecture.mixers]


def test_the_head_that_recalls_keeps_a_cache_and_the_whole_meets_its_size(recaller, chats, tmp_path):
    flags = {"recurrent": 0.75, "cache": 0.13, "data": [chats]}
    result = regraft.search(recaller, tmp_path / "found", method="heads", config=SMALL, **flags)
    heads = heads_of(open_model(recaller).apply(result.surgery).architecture)
    assert sum(spec.type == "gdn" for layer in heads for spec in layer) == 6
    assert all(spec.type == "gdn" or spec.cache for layer in heads for spec in layer)
    assert heads[1][0].cache.heads[0].kept[2] > 0 and 0.11 < result.chosen.cache_ratio <= 0.13


def test_a_retrofit_trains_the_recurrent_heads_alone(recaller, chats, tmp_path):
    report = regraft.retrofit(recaller, out := tmp_path / "out", recurrent=0.375, data=[chats], tokens=12_000)
    hybrid, teacher, (step,) = open_model(out), open_model(recaller), report.steps
    assert report.recipe == "recurrent" and "--recurrent 0.375" in report.reuse_command
    assert not hybrid.unfitted_caches and report.cache_ratio < 0.3
    assert step.training.stages[-1].held_out.kl < step.training.before.kl
    card = (out / "README.md").read_text()
    assert "38% of the KV heads recurrent" in card and "whole and exact" not in card
    assert regraft.forecast(out, device="h100").cache_ratio == pytest.approx(report.cache_ratio, rel=0.02)
    assert float(report.reuse_command.rpartition("--cache ")[2]) > report.cache_ratio

    split = [layer for layer, mixer in enumerate(hybrid.architecture.mixers) if mixer.type == "per_head"]
    assert split
    for layer in split:
        ((index, head),) = (
            (index, group.kv_heads[0])
            for index, group in enumerate(groups_of(hybrid.architecture.mixers[layer]))
            if group.mixer.type == "attention"
        )
        ours = hybrid.read(f"{mixer_name(layer)}.groups.{index}.k_proj.weight")
        assert (ours == teacher.read(f"{mixer_name(layer)}.k_proj.weight")[8 * head : 8 * head + 8]).all()

    again = regraft.retrofit(recaller, tmp_path / "more", recurrent=0.5, data=[chats], tokens=12_000, reuse=out)
    assert again.steps[0].search.effort.scored_tokens < step.search.effort.scored_tokens / 2


def test_a_forecast_counts_both_savings(recaller):
    few, many = (regraft.retrofit(recaller, dry_run=True, device="h100", recurrent=share) for share in (0.25, 0.75))
    assert many.cache_ratio < few.cache_ratio < 0.35


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"recurrent": 1}, "between 0 and 1"),
        ({"recurrent": 0.01}, "is 0 of this model's 8 KV heads"),
        ({"recurrent": 0.5, "layers": 2}, "either --layers or --recurrent"),
        ({"recurrent": 0.5, "cache": 0.01}, "no hybrid with .* would keep less"),
        ({"recurrent": 0.5, "target": "gguf"}, "only whole layers"),
        ({"recurrent": 0.5, "mixer": "window"}, "needs a recurrent --mixer"),
        ({"recurrent": 0.5, "recipe": "apriel-h1"}, "For whole layers, give --layers"),
    ],
)
def test_what_cannot_be_mixed_is_refused(recaller, flags, message):
    with pytest.raises(UserError, match=message):
        regraft.retrofit(recaller, dry_run=True, device="h100", **flags)
