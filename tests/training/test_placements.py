from collections import Counter

import pytest

from regraft.errors import UserError
from regraft.surgery.blueprint import open_model
from regraft.training.config import Placements
from regraft.training.placements import check_placements, draw_placement

DRAWS = 4000
STRIPED = ["gdn", "attention", "gdn", "window"]


@pytest.fixture(scope="module")
def architecture(supernet):
    return open_model(supernet).architecture.model_copy(update={"placements": {"striped": STRIPED}})


def draws(architecture, **settings):
    placements = Placements(**settings)
    return [draw_placement(placements, architecture, f"0 0 {step}") for step in range(DRAWS)]


def shares(values):
    counts = Counter(values)
    return {value: count / counts.total() for value, count in counts.items()}


def test_layers_draw_apart_by_weight(architecture):
    even, weighted = draws(architecture), draws(architecture, weights={"attention": 0, "gdn": 3})
    assert shares(each[2] for each in even) == pytest.approx(
        dict.fromkeys(["attention", "window", "gdn"], 1 / 3), abs=0.04
    )
    assert shares(each[0] == each[1] for each in even)[True] == pytest.approx(1 / 3, abs=0.04)
    assert shares(each[2] for each in weighted) == pytest.approx({"window": 0.25, "gdn": 0.75}, abs=0.04)


def test_the_supernet_s_own_weights_are_the_default(architecture):
    own = {"sampling_strategy": "weighted", "sampling_weights": {"attention": 0, "window": 0}}
    biased = architecture.with_mixers([mixer.model_copy(update=own) for mixer in architecture.mixers])
    assert {name for each in draws(biased) for name in each} == {"gdn"}
    assert len({name for each in draws(biased, strategy="uniform") for name in each}) == 3


def test_every_count_of_mixers_is_as_likely(architecture):
    drawn = draws(architecture, strategy="full_layout")
    counts = shares(tuple(sorted(each)) for each in drawn)
    assert len(counts) == 15 and list(counts.values()) == pytest.approx([1 / 15] * 15, abs=0.025)
    assert shares(each[0] for each in drawn)["attention"] == pytest.approx(1 / 3, abs=0.04)  # shuffled


def test_named_placements_take_their_share(architecture):
    drawn = shares(map(tuple, draws(architecture, named={"striped": 0.5, "window": 0.3})))
    assert (drawn[tuple(STRIPED)], drawn[("window",) * 4]) == pytest.approx((0.5, 0.3), abs=0.04) and len(drawn) > 40


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"named": {"stripped": 1}}, "Did you mean 'striped'"),
        ({"weights": {"gnd": 1}}, "Did you mean 'gdn'"),
        ({"weights": {"attention": 0, "window": 0, "gdn": 0}}, "weight of zero"),
    ],
)
def test_impossible_draws_are_refused(architecture, settings, message):
    with pytest.raises(UserError, match=message):
        check_placements(Placements(**settings), architecture)
