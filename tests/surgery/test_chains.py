"""Properties of random chains of surgeries."""

import tempfile
from pathlib import Path

import torch
from hypothesis import given
from hypothesis import strategies as st

from regraft.mixers.registry import BUILT_IN
from regraft.model import RegraftConfig, RegraftForCausalLM
from regraft.surgery.architecture import Architecture
from regraft.surgery.blueprint import open_model
from regraft.surgery.convert import convert
from regraft.surgery.placement import per_layer

EXAMPLES = [example for spec in BUILT_IN.values() for example in spec.examples.values()]


@st.composite
def surgeries(draw, architecture):
    """A surgery that `architecture` allows."""
    mixers = architecture.mixers
    match draw(st.sampled_from(["mixers", "mixers", "depth", "mlp", "tie", "extract"])):
        case "mixers":
            inits = st.sampled_from(["transfer", "random"])
            changes = st.none() | st.builds(
                lambda mixer, init: mixer | {"init": init}, st.sampled_from(EXAMPLES), inits
            )
            return per_layer([draw(changes) if mixer.label == "attention" else None for mixer in mixers])
        case "depth":
            whole_repeats = architecture.decoder.type == "fixed" or len(architecture.decoder.pattern) == len(mixers)
            return {"decoder": {"num_blocks": draw(st.integers(1, 5 if whole_repeats else len(mixers)))}}
        case "mlp":
            mlp = {"init": "random", "gated": draw(st.booleans()), "add_linear_biases": draw(st.booleans())}
            return {"decoder": {"block": {"mlp": mlp, "normalization": {"type": "layer_norm"}}}}
        case "tie":
            return {"tie_word_embeddings": draw(st.booleans())}
    return {"extract": [draw(st.sampled_from(list(mixer.choices))) for mixer in mixers]}


def draw_chain(data, blueprint):
    chain = []
    for _ in range(data.draw(st.integers(2, 4))):
        chain.append(data.draw(surgeries(blueprint.architecture)))
        blueprint = blueprint.apply(chain[-1])
    return chain, blueprint


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@given(data=st.data(), seed=st.integers(0, 9))
def test_a_chain_writes_the_bytes_of_its_steps_run_in_turn(tiny_llama, data, seed):
    chain, _ = draw_chain(data, open_model(tiny_llama))
    with tempfile.TemporaryDirectory() as temporary:
        convert(tiny_llama, at_once := Path(temporary, "chain"), chain, seed=seed)
        source = tiny_llama
        for step, surgery in enumerate(chain):
            convert(source, source := Path(temporary, str(step)), [surgery], seed=seed)
        assert files(at_once) == files(source)


@given(data=st.data())
def test_the_planned_shapes_are_the_models(tiny_llama, data):
    _, blueprint = draw_chain(data, open_model(tiny_llama))
    architecture = blueprint.architecture
    with torch.device("meta"):
        model = RegraftForCausalLM(RegraftConfig.from_architecture(architecture))
    planned = {name: weight.shape for name, weight in blueprint.plan.items()}
    assert planned == {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    assert Architecture.from_config(model.config.to_dict()) == architecture
