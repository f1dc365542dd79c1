"""What a surgery inherits, and what it refuses."""

import re
from pathlib import Path

import numpy as np
import pytest
import yaml

from regraft.errors import UserError
from regraft.surgery.blueprint import open_model
from regraft.surgery.placement import per_layer

EXAMPLES = Path(__file__).parents[2] / "examples/surgery"
GDN = {"type": "gdn"}


@pytest.fixture(scope="module")
def llama(tiny_llama):
    return open_model(tiny_llama)


@pytest.fixture(scope="module")
def supernet(llama):
    mixers = {"full": {}, "local": {"window_size": 4, "init": "random"}, "gdn": GDN}
    return llama.apply(everywhere({"type": "stochastic", "mixers": mixers}))


def everywhere(mixer):
    return {"decoder": {"block": {"mixer": mixer}}}


def labels(blueprint):
    return [mixer.label for mixer in blueprint.architecture.mixers]


def block(blueprint, layer, name):
    return blueprint.read(f"model.decoder.blocks.{layer}.{name}")


def assert_same_model(one, other):
    assert one.architecture.decoder.layers == other.architecture.decoder.layers
    np.testing.assert_equal(*({name: model.read(name) for name in model.names} for model in (one, other)))


def test_both_published_spellings_mean_the_same(llama, shared):
    mixers = {
        "attention": {"type": "attention"},
        "sliding_window": {"type": "attention", "window_size": 4096},
        "gated_delta_net": {"type": "gdn", "convolution_layer": {"kernel_size": 4}},
    }
    current = llama.apply(everywhere({"type": "stochastic", "mixers": mixers}))
    assert_same_model(llama.apply(shared / "golden/draft_supernet.yaml"), current)
    draft = {"type": "gated_delta_net", "num_key_heads": 2, "conv_kernel_size": 3}
    current = {"type": "gdn", "key_heads": 2, "convolution_layer": {"kernel_size": 3}}
    assert_same_model(llama.apply(everywhere(draft)), llama.apply(everywhere(current)))


def test_the_examples_do_what_they_say(llama):
    deep = llama.apply({"decoder": {"num_blocks": 50}})
    assert labels(deep.apply(EXAMPLES / "apriel_h1.yaml")).count("mamba") == 30
    assert labels(deep.apply(EXAMPLES / "all_mixers.yaml"))[:5] == ["attention", "gdn", "window 256+4", "kda", "mamba"]
    assert labels(llama.apply(EXAMPLES / "supernet.yaml").apply(EXAMPLES / "extract.yaml")) == ["window 256+4"] * 4


def test_the_manuals_surgeries_apply(llama):
    surgeries = re.findall(r"```yaml\n(.*?)```", (EXAMPLES.parents[1] / "docs/surgery.md").read_text(), re.DOTALL)
    deep = llama.apply({"decoder": {"num_blocks": 30}})
    assert surgeries
    for surgery in surgeries:
        assert deep.apply(yaml.safe_load(surgery)).architecture.mixers != deep.architecture.mixers


def test_weights_make_sampling_weighted(llama):
    mixer = {"type": "stochastic", "mixers": {"full": {}, "gdn": GDN}, "sampling_weights": {"gdn": 3}}
    assert llama.apply(everywhere(mixer)).architecture.mixers[0].probabilities == {"full": 0.25, "gdn": 0.75}


def test_depth_is_cut_or_grown_by_repeating_layers(llama):
    assert labels(llama.apply({"decoder": {"num_blocks": 2}})) == ["attention"] * 2
    grown = llama.apply({"decoder": {"num_blocks": 6}})
    np.testing.assert_array_equal(block(grown, 5, "mlp.up_proj.weight"), block(llama, 1, "mlp.up_proj.weight"))


def test_named_blocks_inherit_by_name_and_the_rest_remain(llama):
    blocks = {"a": {"mixer": {"window_size": 4}}, "b": {"mixer": GDN}}
    hybrid = llama.apply({"decoder": {"pattern": ["a", "b"], "blocks": blocks}})
    assert labels(hybrid.apply({"decoder": {"blocks": {"a": {"mixer": {"sink_tokens": 2}}}}}))[:2] == [
        "window 4+2",
        "gdn",
    ]
    changed = hybrid.apply({"decoder": {"block": {"normalization": {"epsilon": 0.5}}}})
    assert labels(changed) == labels(hybrid)
    assert {layer.normalization.epsilon for layer in changed.architecture.decoder.layers} == {0.5}


def test_numbered_layers_inherit_from_their_own_layer(llama):
    first = llama.apply(per_layer([None, GDN, {"window_size": 4, "sink_tokens": 1}, {"window_size": 8}]))
    second = first.apply(per_layer([{"type": "kda"}, None, {"window_size": None}, {"sink_tokens": 2}]))
    assert labels(second) == ["kda", "gdn", "attention", "window 8+2"]
    all_but_ends = {"block": {"mixer": GDN}, "layers": {"0, 3": {"mixer": {"type": "attention"}}}}
    assert labels(llama.apply({"decoder": all_but_ends})) == ["attention", "gdn", "gdn", "attention"]


def test_mixers_are_added_removed_or_replaced(supernet):
    edited = supernet.apply(everywhere({"mixers": {"gdn": None, "kda": {"type": "kda"}, "local": {"window_size": 9}}}))
    assert labels(edited)[0] == "attention* | window 9 | kda"
    assert not any("gdn" in name for name in edited.names)
    for mixer, origin in {"local": "local", "kda": "full"}.items():
        actual = block(edited, 2, f"mixer.mixers.{mixer}.q_proj.weight")
        np.testing.assert_array_equal(actual, block(supernet, 2, f"mixer.mixers.{origin}.q_proj.weight"))
    replaced = supernet.apply(everywhere({"type": "stochastic", "mixers": {"gdn": {}, "local": {}}}))
    assert labels(replaced)[0] == "gdn* | window 4"


def test_extraction_equals_apriel2s_two_step_pruning(supernet):
    names, types = ["local", "gdn", "full", "gdn"], {"local": "attention", "gdn": "gdn", "full": "attention"}
    choose = {"pattern": names, "blocks": {name: {"mixer": {"main_mixer_name": name}} for name in types}}
    unwrap = {"blocks": {name: {"mixer": {"type": kind}} for name, kind in types.items()}}
    pruned = supernet.apply({"decoder": choose}).apply({"decoder": unwrap})
    assert labels(pruned) == ["window 4", "gdn", "attention", "gdn"]
    assert_same_model(supernet.apply({"extract": supernet.architecture.placement(names)}), pruned)
    assert_same_model(supernet.apply({"placements": {"fast": names}}).apply({"extract": "fast"}), pruned)


def test_a_placement_lasts_while_it_fits(supernet):
    named = supernet.apply({"placements": {"fast": ["gdn"] * 4, "near": ["local"] * 4}})
    assert list(named.apply(everywhere({"mixers": {"gdn": None}})).architecture.placements) == ["near"]


def test_random_touches_only_its_part(llama):
    changed = llama.apply({"decoder": {"layers": {"1": {"mlp": {"init": "random", "intermediate_size": 8}}}}})
    different = [name for name in llama.names if not np.array_equal(llama.read(name), changed.read(name))]
    assert different == [f"model.decoder.blocks.1.mlp.{name}_proj.weight" for name in ("gate", "up", "down")]


def test_an_untied_head_starts_as_the_embedding(llama):
    untied = llama.apply({"tie_word_embeddings": False})
    np.testing.assert_array_equal(untied.read("lm_head.weight"), llama.read("model.embed_tokens.weight"))


def test_a_change_of_rotary_type_keeps_only_theta(llama):
    scaled = llama.apply(everywhere({"rotary": {"type": "llama3", "theta": 50.0}}))
    rotary = scaled.apply(everywhere({"rotary": {"type": "yarn"}})).architecture.mixers[0].rotary
    assert (rotary.type, rotary.theta) == ("yarn", 50.0)


def test_the_vision_tower_stays_unless_it_is_removed(shared):
    llava = open_model(shared / "golden/llava_source")
    assert llava.apply(everywhere(GDN)).architecture.vision_encoder == llava.architecture.vision_encoder
    assert not any("vision" in name for name in llava.apply({"vision_encoder": None}).names)


def test_a_whole_config_is_a_surgery(llama):
    hybrid = llama.apply(per_layer([None, GDN, {"type": "kda"}, {"type": "mamba"}]))
    assert_same_model(llama.apply(hybrid.architecture.to_config()), hybrid)


@pytest.mark.parametrize(
    ("mixer", "message"),
    [
        ("type: gnd", "5: decoder.block.mixer.type: unknown mixer 'gnd'. Did you mean 'gdn'?"),
        ("windowsize: 4", "5: decoder.block.mixer.windowsize: unknown key. Did you mean 'window_size'?"),
        ("init: tranfser", "5: decoder.block.mixer.init: unknown value 'tranfser'. Did you mean 'transfer'?"),
        ("inti: random", "5: decoder.block.mixer.inti: unknown key. Did you mean 'init'?"),
        ("window_size: -4", "5: decoder.block.mixer.window_size: should be greater than 0, not -4."),
        ("sliding_window: -4", "5: decoder.block.mixer.sliding_window: should be greater than 0"),
        ("window_size: 4;sliding_window: 8", "6: decoder.block.mixer.sliding_window: disagrees with window_size"),
        ("type: sliding_window", "4: decoder.block.mixer.window_size: this key is required"),
        ("sink_tokens: 4", "5: decoder.block.mixer.sink_tokens: needs a window_size"),
        ("head_groups: 3", "5: decoder.block.mixer.head_groups: 3 does not divide heads (4). The nearest"),
        ("heads: 8", "4: decoder.block.mixer: q_proj.weight would have shape [64, 32], but the source's is [32, 32]"),
        ("type: gdn;key_heads: 3", "6: decoder.block.mixer.key_heads: 3 does not divide value_heads (4)"),
        ("type: gdn;value_heads: 8", "6: decoder.block.mixer.value_heads: value_heads × value_head_dim is 64"),
        ("type: gdn;key_head_dim: 16", "6: decoder.block.mixer.key_head_dim: 4 heads of 16 exceed"),
        ("type: mamba;init: apriel2", "4: decoder.block.mixer.state_size: 16 does not divide d_xb (8)"),
        ("type: mamba;d_inner: 64", "6: decoder.block.mixer.d_inner: d_inner is 64, but"),
        ("type: stochastic", "4: decoder.block.mixer.mixers: needs at least one mixer."),
        (
            "type: stochastic;mixers: {full: {}};main_mixer_name: ful",
            "7: decoder.block.mixer.main_mixer_name: there is no mixer 'ful'. Did you mean 'full'?",
        ),
        ("type: stochastic;mixers: {a.b: {}}", "6: decoder.block.mixer.mixers.a.b: cannot name a mixer"),
        ("type: stochastic;mixers: {a: {type: stochastic}}", "6: decoder.block.mixer.mixers.a.type: a stochastic"),
        ("type: stochastic;mixers: {a: {}};sampling_weights: {b: 1}", "7: decoder.block.mixer.sampling_weights.b"),
    ],
)
def test_a_bad_mixer_gives_file_line_key_and_fix(llama, tmp_path, mixer, message):
    lines = "".join(f"      {line}\n" for line in mixer.split(";"))
    (tmp_path / "bad.yaml").write_text(f"# A mistake.\ndecoder:\n  block:\n    mixer:\n{lines}")
    with pytest.raises(UserError) as error:
        llama.apply(tmp_path / "bad.yaml")
    assert f"bad.yaml, line {message}" in str(error.value)


@pytest.mark.parametrize(
    ("surgery", "message"),
    [
        ("decodre: {}", "decodre: unknown key. Did you mean 'decoder'"),
        ("vocab_size: 7", "vocab_size: a surgery cannot change this"),
        ("decoder: {pattern: [ful], blocks: {full: {}}}", "there is no block 'ful'. Did you mean 'full'"),
        ("decoder: {pattern: [a], blocks: {a: {}, b: {}}}", "blocks.b: the pattern does not use this block"),
        ("decoder: {layers: {2-4: {}}}", "there is no layer 4"),
        ("decoder: {layers: {0..2: {}, 2-3: {}}}", "layer 2 is also under '0..2'"),
        ("decoder: {block: {mlp: {intermediate_size: 9}}}", "add 'init: random'"),
        ("placements: {fast: [gdn, gdn, gdn, gdn]}", "layer 0 has no mixer 'gdn'"),
        ("extract: [attention]", "names 1 mixers for 4 layers"),
    ],
)
def test_a_bad_surgery_is_refused(llama, surgery, message):
    with pytest.raises(UserError, match=message):
        llama.apply(yaml.safe_load(surgery))


def test_only_attention_can_be_transferred_from(llama):
    gdn = llama.apply(everywhere(GDN))
    with pytest.raises(UserError, match="kda cannot start from the weights of gdn"):
        gdn.apply(everywhere({"type": "kda"}))
    assert labels(gdn.apply(everywhere({"type": "kda", "init": "random"}))) == ["kda"] * 4
