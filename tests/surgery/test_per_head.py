"""Surgeries that give a layer's KV heads mixers of their own."""

import json
from typing import ClassVar, Literal

import numpy as np
import pytest
import torch

import regraft
from examples.mixers.moving_average import AverageSpec
from regraft.execution.weights import load_model
from regraft.mixers import register_mixer
from regraft.mixers.span import Span
from regraft.surgery.architecture import Architecture
from regraft.surgery.blueprint import open_model
from regraft.surgery.placement import per_layer
from tests.surgery.test_families import edit_tensors
from tests.tiny import save_tiny_llama

WINDOW, GDN = {"window_size": 4, "sink_tokens": 1}, {"type": "gdn"}
MIXER = "model.decoder.blocks.0.mixer."
IDS = torch.randint(3, 259, (2, 14), generator=torch.Generator().manual_seed(0))


def by_head(groups, **more):
    return {"type": "per_head", "kv_heads": groups, **more}


def changed(model, *mixers):
    for mixer in mixers:
        model = model.apply(per_layer([mixer]))
    return model


def label(model):
    return model.architecture.mixers[0].label


def tensors(model, group):
    prefix = f"{MIXER}groups.{group}."
    return {name.removeprefix(prefix): weight for name, weight in model.plan.items() if name.startswith(prefix)}


def assert_same_logits(one, other):
    actual, expected = (load_model(model, dtype=torch.float32)(IDS).logits for model in (one, other))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def disturbed(blueprint, folder):
    """As if it had been trained: no two tensors are alike, and no bias is zero."""
    model = load_model(blueprint, dtype=torch.float32)
    torch.manual_seed(0)
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return open_model(folder)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Two layers of four KV heads, each with two query heads, and with biases and q/k norms."""
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 8}
    stock = open_model(save_tiny_llama(tmp_path_factory.mktemp("stock"), attention_bias=True, **sizes))
    normed = stock.apply({"decoder": {"block": {"mixer": {"qk_norm": {}, "softmax_scale": 0.3}}}})
    return disturbed(normed, tmp_path_factory.mktemp("teacher"))


@pytest.fixture(scope="module")
def hybrid(teacher, tmp_path_factory):
    return disturbed(changed(teacher, by_head({"1, 3": GDN})), tmp_path_factory.mktemp("hybrid"))


@pytest.mark.parametrize("groups", [{"0,2": {}}, {3: {}, 0: {}, 2: {}}, {"1-2": {}, "3": {"type": "attention"}}])
def test_groups_of_full_attention_give_the_teachers_logits(teacher, groups):
    cut = changed(teacher, by_head(groups))
    assert len(cut.architecture.mixers[0].groups) > 1
    assert_same_logits(cut, teacher)


@pytest.mark.parametrize("mixer", [WINDOW, GDN, {"type": "kda"}, {"type": "mamba"}, {"type": "average"}])
def test_a_group_starts_as_its_heads_would_in_a_whole_layer(teacher, mixer):
    whole = load_model(changed(teacher, mixer), dtype=torch.float32).blocks[0].mixer
    group = load_model(changed(teacher, by_head({"1, 3": mixer})), dtype=torch.float32).blocks[0].mixer.members[1]
    compared = {name: cut for name, cut in whole.spec.partition(32).items() if "proj" in name}
    compared = compared or {"v_proj.weight": regraft.mixers.Split(0, (64,))}
    for name, cut in compared.items():
        if not name.startswith(("dt_", "f_", "g_", "beta_")):  # these are drawn
            shares = zip(*(cut.shares(whole.get_parameter(name), head, 4) for head in (1, 3)), strict=True)
            assert group.get_parameter(name).equal(torch.cat([each for pair in shares for each in pair], cut.axis))


def test_only_the_named_heads_lose_the_far_past(teacher):
    full, windowed, mixed = (
        load_model(changed(teacher, mixer), dtype=torch.float32).blocks[0].mixer
        for mixer in ({}, WINDOW, by_head({"0, 2": WINDOW}))
    )
    inputs = torch.randn(2, 12, 32), Span.plain(2, 12)
    is_named = torch.tensor([True, False, True, False]).repeat_interleave(16)
    expected = full.output(torch.where(is_named, windowed.features(*inputs), full.features(*inputs)))
    torch.testing.assert_close(mixed(*inputs), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("first", [{}, GDN, {"init": "random"}])
def test_one_group_has_the_output_bias(teacher, first):
    model = changed(teacher, by_head({0: first, 1: WINDOW}))
    biases = [model.read(name) for name in model.names if name.startswith(MIXER) and name.endswith("o_proj.bias")]
    np.testing.assert_array_equal(sum(biases), teacher.read(f"{MIXER}o_proj.bias"))


def test_a_spec_describes_its_groups(teacher):
    spec = changed(teacher, by_head({"3": GDN, "2,0": WINDOW})).architecture.mixers[0]
    assert spec.label == "window 4+1 [0, 2] + attention [1] + gdn [3]"
    assert [group.kv_heads for group in spec.groups] == [(0, 2), (1,), (3,)]
    assert spec.members == tuple(group.mixer for group in spec.groups)
    assert (spec.bounded, spec.reach) == (False, float("inf"))
    spec = changed(teacher, {"window_size": 9}, by_head({0: WINDOW, 1: GDN})).architecture.mixers[0]
    assert (spec.label, spec.bounded, spec.reach) == ("window 4+1 [0] + gdn [1] + window 9 [2, 3]", True, 9)


@pytest.mark.parametrize(("groups", "plain"), [({"0..3": GDN}, GDN), ({}, {})])
def test_one_group_is_a_plain_layer(teacher, groups, plain):
    one, other = changed(teacher, by_head(groups)), changed(teacher, plain)
    assert (one.architecture, one.fingerprint()) == (other.architecture, other.fingerprint())


def test_a_second_surgery_changes_what_it_names_and_keeps_the_rest(hybrid):
    narrowed = changed(hybrid, {"kv_heads": {"0, 2": WINDOW}})
    assert label(narrowed) == "window 4+1 [0, 2] + gdn [1, 3]"
    assert narrowed.plan == hybrid.plan

    cut = changed(hybrid, {"kv_heads": {2: {}}})
    assert label(cut) == "attention [0] + gdn [1, 3] + attention [2]"
    assert tensors(cut, 1) == tensors(hybrid, 1)
    assert_same_logits(cut, hybrid)


def test_a_plain_surgery_applies_to_every_group_unless_it_starts_anew(teacher, hybrid):
    assert label(changed(teacher, by_head({1: {}}), WINDOW)) == "window 4+1 [0, 2, 3] + window 4+1 [1]"
    recurrent = changed(hybrid, GDN)
    assert label(recurrent) == "gdn [0, 2] + gdn [1, 3]" and tensors(recurrent, 1) == tensors(hybrid, 1)
    assert label(changed(hybrid, GDN | {"init": "random"})) == "gdn"


def test_a_stored_config_serves_as_a_surgery(teacher, hybrid):
    made = changed(teacher, by_head({"1, 3": GDN, 2: WINDOW}))
    again = teacher.apply(made.architecture.to_config())
    assert (again.architecture, again.fingerprint()) == (made.architecture, made.fingerprint())
    assert hybrid.apply(hybrid.architecture.to_config()).plan == hybrid.plan


def test_a_supernet_may_choose_it(teacher):
    choices = {"attention": {}, "mixed": by_head({"1, 3": WINDOW})}
    supernet = changed(teacher, {"type": "stochastic", "mixers": choices})
    assert supernet.architecture.format_version == 2
    assert supernet.apply({"extract": "mixed"}).plan == changed(teacher, choices["mixed"]).plan


def test_the_order_of_a_stored_configs_keys_does_not_matter(hybrid):
    config = hybrid.architecture.to_config()
    mixer = config["decoder"]["blocks"]["per_head"]["mixer"]
    mixer["kv_heads"] = dict(reversed(mixer["kv_heads"].items()))
    assert Architecture.from_config(config).shapes() == hybrid.architecture.shapes()
    del mixer["kv_heads"]["0, 2"]
    with pytest.raises(regraft.UserError, match="at least two groups"):
        Architecture.from_config(config)


def test_only_a_model_with_groups_needs_the_new_format(tiny_llama):
    versions = [
        changed(open_model(tiny_llama), mixer).architecture.format_version for mixer in (GDN, by_head({0: GDN}))
    ]
    assert versions == [1, 2]


def test_an_optional_weight_is_made_when_the_source_lacks_it(tiny_llama, monkeypatch):
    monkeypatch.setattr("regraft.mixers.registry._registered", {})

    @register_mixer
    class Spec(AverageSpec):
        type: Literal["extended"] = "extended"
        extra: bool = False
        optional_weights: ClassVar = ("extra.weight",)

        def shapes(self, hidden):
            return super().shapes(hidden) | ({"extra.weight": (2, 3)} if self.extra else {})

    made = changed(open_model(tiny_llama), {"type": "extended"}, {"extra": True})
    assert made.read(f"{MIXER}extra.weight").any()
    assert made.apply(per_layer([{"extra": True}]), seed=1).plan == made.plan


@pytest.mark.parametrize(
    ("mixers", "message"),
    [
        ([by_head({"0..2": GDN, 2: WINDOW})], "kv_heads.2: KV head 2 is also under '0..2'"),
        ([by_head({4: GDN})], "no KV head 4. The KV heads are 0 to 3"),
        ([by_head({"first": GDN})], "should be KV head numbers"),
        ([by_head({0: None, 2: GDN})], "quote a key that has a comma"),
        ([by_head({0: "gdn"})], "kv_heads.0: should hold keys and values"),
        ([by_head([GDN])], "kv_heads: should hold keys and values"),
        ([by_head({0: {"window": 4}})], "kv_heads.0.window: unknown key"),
        ([by_head({0: {"head_size": 16}})], "kv_heads.0: q_proj.weight would have shape"),
        ([by_head({0: GDN}, window_size=4)], "mixer.window_size: unknown key"),
        ([by_head({"0, 1": by_head({0: GDN})})], "cannot hold groups"),
        ([by_head({0: {"type": "stochastic", "mixers": {"a": {}}}})], "cannot be stochastic"),
        ([GDN, by_head({0: WINDOW})], "gdn, which has no KV heads"),
        ([by_head({"1, 3": GDN}), by_head({1: {}})], r"\[1, 3\] have become one gdn, which cannot be divided"),
        ([by_head({"1, 3": GDN}), by_head({"1, 3": {"type": "kda"}})], "kda cannot start from the weights of gdn"),
        ([{"qk_norm": {"across_heads": True}, "init": "random"}, by_head({0: GDN})], "cannot be separated"),
    ],
)
def test_a_mistake_is_named(teacher, mixers, message):
    with pytest.raises(regraft.UserError, match=message):
        changed(teacher, *mixers)


def test_kept_tokens_are_labelled_as_a_plain_window_until_their_scorer_is_fitted(tiny_llama, tmp_path, cli):
    kept = {"window_size": 16, "sink_tokens": 4, "kept_tokens": 64}
    surgery = per_layer([kept, kept, {"kv_heads": {"1": kept}}, {"type": "stochastic", "mixers": {"a": {}, "b": kept}}])
    (tmp_path / "surgery.json").write_text(json.dumps(surgery))
    _, converted, _ = cli("convert", tiny_llama, out := tmp_path / "out", "-s", tmp_path / "surgery.json")
    for shown in (converted, cli("inspect", out)[1], cli("inspect", out, "--json")[1]):
        assert "window 80+4" in shown and "keeping" not in shown

    scorer = "model.decoder.blocks.1.mixer.scorer.weight"
    edit_tensors(out, lambda tensors: tensors | {scorer: tensors[scorer] + 1})
    assert json.loads(cli("inspect", out, "--json")[1])["layers"][:2] == ["window 80+4", "window 16+4 keeping 64"]
